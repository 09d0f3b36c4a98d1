"""Runs the encoder's fixed stem over rows, and gives a label-free view of them for finding neighbours."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.encoders.stems import to_unit
from pyro_vbc.encoders.tables.ngrams import TextStem
from pyro_vbc.encoders.tables.sentences import SentenceStem
from pyro_vbc.fit.feature_cache import BackboneCache
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import CUSTOM
from pyro_vbc.utils.devices import concat_chunks, to_device

_VIEW_WIDTH = 768
"""A wider view is projected at random to this many dimensions."""
_VIEW_PIXELS = 16


def has_frozen_backbone(predictor: Predictor) -> bool:
    return hasattr(predictor.network.encoder.stem, "backbone")


def through_any_backbone(predictor: Predictor, rows: Rows) -> Rows:
    """The features of a frozen backbone, for rows that are read several times. Other rows are unchanged."""
    return through_stem(predictor, rows) if has_frozen_backbone(predictor) and not rows.prepared else rows


@torch.no_grad()
def through_stem(
    predictor: Predictor, rows: Rows, progress: bool = False, fit_scaling_to: np.ndarray | None = None
) -> Rows:
    """Runs the stem on all rows once, since it never changes.

    A frozen backbone's features are standardised. The rows at `fit_scaling_to` set that scale first.
    """
    encoder, device = predictor.network.encoder, predictor.device
    batch_rows = encoder.chunk_rows(rows.take(slice(0, 1)).shape[1:], device)
    num_batches = math.ceil(len(rows) / batch_rows)
    batches = tqdm(
        rows.batches(batch_rows), "frozen features", num_batches, disable=not progress, mininterval=2
    )
    with _unscaled_stem(predictor) as stem:
        (values,) = concat_chunks(([stem(to_device(batch, device))] for batch in batches), len(rows))
    scaling = getattr(encoder.stem, "scaling", None)
    if scaling is not None:
        scaling.cpu()
        if fit_scaling_to is not None:
            scaling.fit(values[subsample_evenly(fit_scaling_to, 20_000)])
        for chunk in values.split(4096):
            chunk.copy_(scaling(chunk))
        scaling.to(device)
    return replace(Rows.of(values.numpy(), prepared=True), source=rows)


@contextmanager
def _unscaled_stem(predictor: Predictor) -> Iterator[Callable[[Tensor], Tensor]]:
    """The stem without its last step, the scaling. A backbone that has a name goes through the cache."""
    stem: Any = predictor.network.encoder.stem
    if not has_frozen_backbone(predictor):
        yield stem
        return
    unscaled = nn.Sequential(stem.preprocessing, stem.backbone)
    if predictor.plan.encoder.startswith(CUSTOM):  # its code may change while its weights do not
        yield unscaled
        return
    steps = (getattr(stem.preprocessing, "resize", None), predictor.plan.preprocessing)
    with closing(BackboneCache(stem.backbone, steps)) as cache:
        if isinstance(stem, SentenceStem):
            backbone: Any = stem.backbone
            embed = partial(cache.through, backbone.embed_by_length)
            yield lambda batch: backbone(stem.preprocessing(batch), embed)
        else:
            yield partial(cache.through, unscaled)


@torch.no_grad()
def neighbour_view(predictor: Predictor, *parts: Rows) -> Tensor:
    """[N, D] unit vectors on the CPU for the rows of all parts. Similar rows lie close.

    They come from a backbone's features, a table's scaled columns, a text's n-grams, or coarse pixels.
    """
    chunks = ([_view_of(predictor, batch, rows.prepared)] for rows in parts for batch in rows.in_batches())
    (view,) = concat_chunks(chunks, sum(map(len, parts)))
    view -= view.mean(0)
    if not has_frozen_backbone(predictor) and not isinstance(predictor.network.encoder.stem, TextStem):
        # Among columns and pixels, distance counts and not direction.
        # A large constant coordinate turns small distances into small angles.
        view = nn.functional.pad(view, (0, 1), value=3 * float(view.norm()) / math.sqrt(len(view)))
    return view.div_(view.norm(dim=1, keepdim=True).clamp(min=1e-12))


def _view_of(predictor: Predictor, batch: Tensor, prepared: bool) -> Tensor:
    stem = predictor.network.encoder.stem
    if batch.ndim == 4 and not has_frozen_backbone(predictor):
        side = min(_VIEW_PIXELS, *batch.shape[2:])
        return _narrowed(nn.functional.adaptive_avg_pool2d(to_unit(batch), side).flatten(1))
    values = batch if prepared else stem(batch.to(predictor.device)).cpu()
    if isinstance(stem, TextStem):
        table, *texts = values.split([stem.table.shape[0], *stem.slots], 1)
        columns = stem.table.low_level(table) if stem.fields else table
        # A text then counts as much as all other columns together.
        return _narrowed(torch.cat([columns / math.sqrt(max(columns.shape[1], 1)), *map(_hashed, texts)], 1))
    return _narrowed(getattr(stem, "low_level", lambda values: values)(values))


def _hashed(slots: Tensor) -> Tensor:
    """The n-grams' codes and weights [B, 2 × length] -> their signed sums in a few buckets."""
    codes, weights = slots.chunk(2, 1)
    signs = 1 - 2 * (codes.long() // _VIEW_WIDTH % 2)
    return slots.new_zeros(len(slots), _VIEW_WIDTH).scatter_add_(
        1, codes.long() % _VIEW_WIDTH, signs * weights
    )


def _narrowed(values: Tensor) -> Tensor:
    width = values.shape[1]
    if width <= _VIEW_WIDTH:
        return values
    generator = torch.Generator().manual_seed(0)
    buckets = torch.randperm(width, generator=generator) % _VIEW_WIDTH
    signs = 1 - 2 * torch.randint(2, (width,), generator=generator)
    return values.new_zeros(len(values), _VIEW_WIDTH).index_add_(1, buckets, values * signs)
