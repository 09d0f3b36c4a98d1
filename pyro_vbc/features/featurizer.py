"""The fixed first half of a classifier: the schema of its inputs, and the stem of its encoder."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.backbone_stem import BackboneStem
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.utils.devices import concat_chunks, to_device, without_tf32

_SCALING_ROWS = 20_000


@dataclass(frozen=True)
class Featurizer:
    """The schema encodes inputs as rows, and the stem turns rows into features. Neither ever trains."""

    schema: Schema
    stem: nn.Module
    """The preprocessing, and any frozen backbone."""
    device: torch.device

    @property
    def has_backbone(self) -> bool:
        return isinstance(self.stem, BackboneStem)

    def backbone_features(self, rows: Rows) -> Rows:
        """`features` for rows that are read several times, if a backbone makes that costly."""
        return self.features(rows) if self.has_backbone and not rows.prepared else rows

    @torch.no_grad()
    def features(self, rows: Rows, progress: bool = False, fit_scaling_to: np.ndarray | None = None) -> Rows:
        """The stem's output for all encoded rows. Only a backbone is slow enough to show `progress`.

        A backbone's features are standardised. The rows at `fit_scaling_to` set that scale first.
        """
        row_shape = rows.take(slice(0, 1)).shape[1:]
        batch_rows = Encoder(self.stem, nn.Identity()).chunk_rows(row_shape, self.device)
        batches = tqdm(
            rows.batches(batch_rows),
            "frozen features",
            math.ceil(len(rows) / batch_rows),
            disable=not (progress and self.has_backbone),
            mininterval=2,
        )
        stem = self.stem
        unscaled = partial(stem.unscaled, remember=True) if isinstance(stem, BackboneStem) else stem
        outputs = ([unscaled(to_device(batch, self.device))] for batch in batches)
        with without_tf32(self.device):
            (values,) = concat_chunks(outputs, len(rows))
        scaling = getattr(self.stem, "scaling", None)
        if scaling is not None:
            scaling.cpu()
            if fit_scaling_to is not None:
                scaling.fit(values[subsample_evenly(fit_scaling_to, _SCALING_ROWS)])
            for chunk in values.split(4096):
                chunk.copy_(scaling(chunk))
            scaling.to(self.device)
        return replace(Rows.of(values.numpy(), prepared=True), source=rows)
