"""Runs a network over encoded rows, a batch at a time."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import InputError
from pyro_vbc.inference.distributions import shared_noise
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.fast.cache import FastEncoder
from pyro_vbc.predictor.posthoc import STEPS
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import concat_chunks, is_exporting, to_device, without_tf32
from pyro_vbc.utils.threads import threads_for

BATCH_ROWS = 2048
_BATCH_VALUES = 1 << 24
"""Large images, wide tables and many classes come in batches of fewer rows."""
_WORK_PER_PIXEL = 1 << 15
"""About how many multiply-adds a convolution or a vision transformer spends on each pixel."""


class NotFinite(InputError):
    """The encoder overflowed. During training the weights are the cause, and after training the row is."""


class Engine(SizedByData):
    """A network with its post-hoc steps. Every output of the package comes from its `forward`."""

    noise: Tensor
    """[S, k], the standard normal draws that all rows share."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        task: Task,
        network: VariationalClassifier,
        steps: Any,
        noise: Tensor,
    ) -> None:
        super().__init__()
        self.config = config
        self.plan = plan
        self.task = task
        self.network = network
        self.steps = steps
        self.register_buffer("noise", noise)
        self._fast: FastEncoder | None = None

    @classmethod
    def untrained(cls, config: Config, plan: Plan, task: Task, network: VariationalClassifier) -> "Engine":
        """With post-hoc steps that are not fitted yet. It draws its noise from torch's global generator."""
        steps: Any = nn.ModuleDict({step.name: step(config) for step in STEPS if task.name in step.tasks})
        steps.sets.ranks = plan.ranks
        steps.ood.weigh(plan.ood_weights, plan.ood_tail)
        steps.ood.by_class = plan.ood_by_class
        noise = shared_noise(plan.draws(config.num_draws), plan.dim)
        return cls(config, plan, task, network, steps, noise)

    def member(self, index: int) -> "Engine":
        """One member of the ensemble on its own. It shares the weights, and so follows their training."""
        plan = replace(self.plan, members=1)
        return Engine(self.config, plan, self.task, self.network.member(index), self.steps, self.noise)

    def describe_model(self) -> str:
        parts = [
            f"{self.config.name_of('guide')} guide",
            f"{self.config.name_of('prior')} prior",
            f"{self.plan.encoder} encoder (frozen)" if self.plan.frozen else f"{self.plan.encoder} encoder",
            f"k = {self.plan.dim}",
        ]
        if self.config.likelihood != "categorical":
            parts.insert(2, f"{self.config.name_of('likelihood')} likelihood")
        if self.plan.members > 1:
            parts.append(f"{self.plan.members} members")
        return ", ".join(parts)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fast": None}

    @property
    def device(self) -> torch.device:
        return self.noise.device

    def forward(self, batch: Tensor, prepared: bool = False, ood: bool = True, **options: Any) -> Prediction:
        """Predicts a batch of rows as the schema encodes them. `options` are fields of `Prediction`.

        `prepared` rows have already been through the encoder's stem.
        With `ood=False`, the prediction may lack the features that only the OOD score reads.
        """
        encoder = self.fast_encoder()
        needs_low_level = ood or self.network.stretch.is_on
        with torch.no_grad(), without_tf32(batch.device):
            if needs_low_level and encoder.reads_dates:
                batch = batch if prepared else encoder.stem(batch)
                features, _ = encoder.encode(batch, prepared=True)
                undated = encoder.without_dates(batch)
                options["undated_features"], low_level = encoder.encode(undated, prepared=True)
            else:
                features, low_level = encoder.encode(batch, prepared, needs_low_level)
        return Prediction(
            self.network, self.task, self.steps, self.noise, self.config.seed, features, low_level, **options
        )

    def predictions(self, rows: Rows, **options: Any) -> Generator[tuple[slice, Prediction], None, None]:
        """`forward` over all rows in order. An option that is a tensor has a value for each row.

        The threads that a batch gets stay in force while the caller reads its outputs.
        """
        size = self.batch_rows(rows)
        for start in range(0, len(rows), size):
            where = slice(start, min(start + size, len(rows)))
            for_batch = {
                name: value[where].to(self.device) if isinstance(value, Tensor) else value
                for name, value in options.items()
            }
            batch = rows.take(where)
            with threads_for(len(batch) * self.work_per_row(batch, rows.prepared)):
                prediction = self(to_device(batch, self.device), rows.prepared, **for_batch)
                _check_finite(prediction.features, start)
                yield where, prediction

    def batch_rows(self, rows: Rows) -> int:
        values_per_row = max(rows.row_values, self.plan.members * len(self.task.classes))
        return max(16, min(BATCH_ROWS, _BATCH_VALUES // values_per_row))

    def work_per_row(self, batch: Tensor, prepared: bool = False) -> int:
        """Roughly how many multiply-adds the network spends on one row of this batch."""
        if batch.ndim == 4:
            shape = getattr(self.network.encoder.preprocessing, "shape", batch.shape[1:])
            return self.plan.members * _WORK_PER_PIXEL * math.prod(shape[1:])
        stem_weights, all_weights = self._weight_counts
        return all_weights - stem_weights if prepared else all_weights

    @cached_property
    def _weight_counts(self) -> tuple[int, int]:
        """Of the stem and of the whole network. Counting takes as long as predicting a row."""
        stem_weights = sum(weight.numel() for weight in self.network.encoder.stem.parameters())
        return stem_weights, sum(weight.numel() for weight in self.network.parameters())

    def outputs(
        self, rows: Rows, read: Callable[[Prediction], Sequence[Tensor]], **options: Any
    ) -> list[np.ndarray]:
        """The tensors that `read` takes from each batch's prediction, joined for all rows."""
        batches = self.predictions(rows, **options)
        parts = (read(batch) for _, batch in batches)
        # Inference mode is faster. But an encoder from another library may keep a tensor that was made in
        # that mode, and could then never be trained again.
        mode = torch.inference_mode() if self.plan.encoder == "tabular" else nullcontext()
        with without_tf32(self.device), mode, closing(batches):
            return [whole.numpy() for whole in concat_chunks(parts, len(rows))]

    def probs(self, rows: Rows, known: Tensor | None = None) -> np.ndarray:
        """[N, C], without the work that only the OOD score needs."""
        return self.outputs(rows, lambda batch: [batch.probs], known=known, ood=False)[0]

    def decisions(self, rows: Rows, known: Tensor | None = None) -> np.ndarray:
        """The likeliest class [N], or the chosen labels [N, C]."""
        return self.outputs(rows, lambda batch: [batch.decisions], known=known, ood=False)[0]

    def encoded(self, rows: Rows, y: Tensor | None = None) -> Prediction:
        """One `Prediction` for all rows. It holds their features, and no output is computed yet."""
        parts = [prediction for _, prediction in self.predictions(rows)]
        fields: dict[str, Any] = {"y": None if y is None else y.to(self.device)}
        fields["features"] = torch.cat([part.features for part in parts], 1)
        fields["low_level_features"] = torch.cat([part.low_level_features for part in parts])
        if parts[0].undated_features is not None:
            fields["undated_features"] = torch.cat([part.undated.features for part in parts], 1)
        return replace(parts[0], **fields)

    def fast_encoder(self) -> Encoder:
        """The encoder in its fastest form. That form is built again after any further training."""
        if is_exporting():
            return self.network.encoder
        if self.network.training:
            self.network.eval()
        fast = self._fast
        if fast is None or not fast.is_current(self.network.encoder):
            fast = FastEncoder(self.network.encoder)
            self._fast = fast
        return fast.encoder

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._fast = None  # The fast encoder would stay on the old device
        return super()._apply(*arguments, **options)


def _check_finite(features: Tensor, first_row: int) -> None:
    if not math.isfinite(features.sum()):
        row = first_row + int(features.abs().sum((0, 2)).nan_to_num(torch.inf).argmax())
        raise NotFinite(f"the encoder's output for row {row} is not finite: check that row's values")
