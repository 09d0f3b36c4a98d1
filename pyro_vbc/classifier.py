"""The fitted model. The estimator, the CSV, evaluation and ONNX all get their outputs from its `forward`."""

import copy
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.analysis.cell_limits import CellLimits
from pyro_vbc.analysis.profile import Profile
from pyro_vbc.config import Config
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.devices import gathered, to_device, without_tf32
from pyro_vbc.distributions import shared_noise
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.encoders.folding import folded
from pyro_vbc.encoders.lookup import with_lookup
from pyro_vbc.errors import InputError
from pyro_vbc.mahalanobis import SizedByData
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plan import Plan
from pyro_vbc.posthoc import STEPS
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task

BATCH_ROWS = 2048
_BATCH_VALUES = 1 << 24
"""Large images, wide tables and many classes come in batches of fewer rows."""


class NotFinite(InputError):
    """The encoder overflowed. In training that is the weights' fault, and afterwards the row's."""


class Classifier(SizedByData):
    """Its state dict is what weights.safetensors holds, beside the split."""

    noise: Tensor
    sample_weight: Tensor
    """[N] with a mean of 1, or empty."""
    label_quality: Tensor
    """[N], the held-out probability of each row's label, or NaN. Runs of format 1 have none."""
    row_hashes: Tensor
    """The sorted hashes of the rows that it was fitted on, apart from those that chance would repeat."""
    steps: Any

    def __init__(
        self, config: Config, plan: Plan, schema: Schema, task: Task, network: VariationalClassifier
    ) -> None:
        super().__init__()
        self.config, self.plan, self.schema, self.task, self.network = config, plan, schema, task, network
        self.steps = nn.ModuleDict({step.name: step(config) for step in STEPS if task.name in step.tasks})
        self.register_buffer("noise", shared_noise(plan.draws(config.num_draws), plan.dim))
        self.register_buffer("sample_weight", torch.zeros(0))
        self.register_buffer("label_quality", torch.zeros(0))
        self.register_buffer("row_hashes", torch.zeros(0, dtype=torch.int64))
        self.profile = Profile(schema)
        self.cell_limits = CellLimits(schema)
        self.split: dict[str, np.ndarray] = {}
        """The positions of the "train", "validation", "conformal" and "test" rows. Format 1 has none.

        Where members have folds, "fold" holds the member that validates each training row. Where rows come
        in groups, "leads" holds one of each. Where some of the user's rows were left out, "source" holds the
        place among them of each row that the fit had.
        """
        self.record: dict[str, Any] = {}
        """Each epoch's figures, the sizes of the split, and where the data came from."""
        self._folded: tuple[Encoder, list[Tensor], list[float], Encoder] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_folded": None}

    @property
    def device(self) -> torch.device:
        return self.noise.device

    def forward(self, batch: Tensor, prepared: bool = False, ood: bool = True, **options: Any) -> Prediction:
        """Rows as the schema encodes them -> their prediction. `options` are fields of `Prediction`.

        Without `ood`, it may lack what only the OOD score reads.
        """
        encoder, needs_early = self.fast_encoder(), ood or self.network.stretch.is_on
        with torch.no_grad(), without_tf32(batch.device):
            if needs_early and encoder.reads_dates:
                batch = batch if prepared else encoder.stem(batch)
                features, _ = encoder.encode(batch, prepared=True)
                options["undated_features"], early = encoder.encode(
                    encoder.without_dates(batch), prepared=True
                )
            else:
                features, early = encoder.encode(batch, prepared, needs_early)
        return Prediction(
            self.network, self.task, self.steps, self.noise, self.config.seed, features, early, **options
        )

    def predictions(self, rows: Rows, **options: Any) -> Iterator[tuple[slice, Prediction]]:
        """`forward` over all rows in order. An option that is a tensor has a value for each row."""
        values = max(rows.row_values, self.plan.members * len(self.task.classes))
        size = max(16, min(BATCH_ROWS, _BATCH_VALUES // values))
        for start in range(0, len(rows), size):
            where = slice(start, min(start + size, len(rows)))
            own = {
                name: v[where].to(self.device) if isinstance(v, Tensor) else v for name, v in options.items()
            }
            prediction = self(to_device(rows.take(where), self.device), rows.prepared, **own)
            if not math.isfinite(prediction.features.sum()):
                row = start + int(prediction.features.abs().sum((0, 2)).nan_to_num(torch.inf).argmax())
                raise NotFinite(f"the encoder's output for row {row} is not finite: check that row's values")
            yield where, prediction

    def outputs(self, rows: Rows, *names: str, **options: Any) -> list[np.ndarray]:
        """The named attributes of the prediction, for all rows."""
        options["ood"] = not {"probs", "decisions"}.issuperset(names)
        parts = ([attrgetter(name)(own) for name in names] for _, own in self.predictions(rows, **options))
        # It is quicker, but a tensor that another library's encoder keeps from it could never be trained on.
        quick = torch.inference_mode() if self.plan.encoder == "tabular" else nullcontext()
        with without_tf32(self.device), quick:
            return [whole.numpy() for whole in gathered(parts, len(rows))]

    def encoded(self, rows: Rows, y: Tensor | None = None, **more: Tensor) -> Prediction:
        """One prediction for all rows, which holds their features. `more` have a value for each row."""
        parts = [prediction for _, prediction in self.predictions(rows)]
        features, early = torch.cat([p.features for p in parts], 1), torch.cat([p.early for p in parts])
        own: dict[str, Any] = {
            name: v.to(self.device) for name, v in (more | {"y": y}).items() if v is not None
        }
        if parts[0].undated_features is not None:
            own["undated_features"] = torch.cat([part.undated.features for part in parts], 1)
        return replace(parts[0], features=features, early=early, **own)

    def fold(self, index: int) -> dict[str, np.ndarray]:
        """A member's "train" and "validation" rows."""
        train, fold = self.split["train"], self.split.get("fold")
        return (
            self.split
            if fold is None
            else {"train": train[fold != index], "validation": train[fold == index]}
        )

    def member(self, index: int) -> "Classifier":
        """One of several members as a classifier of its own, with its own rows."""
        own = copy.copy(self)
        own._modules = {"network": self.network.member(index), "steps": self.steps}
        own.plan, own.split = replace(self.plan, members=1), self.fold(index)
        return own

    def remember_rows(self, rows: Rows, is_common: np.ndarray) -> None:
        """Adds encoded rows to those that must never measure or calibrate it."""
        hashes = np.union1d(self.row_hashes.cpu().numpy(), rows.hashes()[~is_common])
        self.row_hashes = self.row_hashes.new_tensor(hashes)

    def describe_model(self) -> str:
        guide, prior, plan = self.config.name_of("guide"), self.config.name_of("prior"), self.plan
        return (
            f"{guide} guide, {prior} prior, {plan.encoder} encoder{' (frozen)' * plan.frozen}, k = {plan.dim}"
            + f", {plan.members} members" * (plan.members > 1)
        )

    def describe_rows(self) -> str:
        rows, folds = self.record["rows"], self.record["folds"]
        conformal = f", {rows['conformal']:,} conformal" * bool(rows["conformal"] or not folds)
        validation = f"{folds} validation folds" if folds else f"{rows['val']:,} validation"
        return f"{rows['train']:,} training, {validation}{conformal}"

    def fast_encoder(self) -> Encoder:
        """The encoder with its layers folded or tabulated. The copy is renewed after any further training."""
        encoder, cached = self.network.encoder, self._folded
        if torch.compiler.is_compiling():
            return encoder
        if self.network.training:
            self.network.eval()
        if cached is None or cached[0] is not encoder or cached[2] != _checksums(cached[1]):
            fast = with_lookup(folded(encoder))
            shared = {tensor.data_ptr() for tensor in getattr(fast, "own", ())}
            weights = () if fast is encoder else encoder.body.state_dict().values()
            sources = [tensor for tensor in weights if tensor.data_ptr() not in shared]
            cached = self._folded = encoder, sources, _checksums(sources), fast
        return cached[3]

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._folded = None  # it would stay on the old device
        return super()._apply(*arguments, **options)


def _checksums(tensors: list[Tensor]) -> list[float]:
    """They go by the values: a fused optimizer changes tensors without raising their version counters."""
    if all(tensor.is_cpu for tensor in tensors):  # torch would wake its threads, which is slow beside one row
        return [tensor.float().numpy().view(np.uint32).sum(dtype=np.uint32) for tensor in tensors]
    return torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).tolist()
