"""The fitted model, with all that a run saves."""

import warnings

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.splits import Split
from pyro_vbc.errors import DataWarning, warn
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.policy import Policy
from pyro_vbc.predictor.protection import rival_floors
from pyro_vbc.predictor.record import TrainingRecord
from pyro_vbc.predictor.row_summary import RowSummary
from pyro_vbc.settings.validation import checked_max_error

_MOST_POLICIES = 64
"""A server that is asked for ever new bounds keeps no more policies than this."""


class TrainingLabels(SizedByData):
    """What a fit was told of its N labelled rows, and what it found out. Each buffer may be empty."""

    weights: Tensor
    """[N] with a mean of 1, unless all rows counted alike."""
    quality: Tensor
    """[N], the held-out probability of each row's label, or NaN."""
    true_classes: Tensor
    """[N], each row's likeliest true class, if the labels may be wrong."""
    items: Tensor
    """With raters: for each row that was read, its position among the N rows, or -1."""

    def __init__(self, **buffers: Tensor | None) -> None:
        super().__init__()
        dtypes = {"weights": torch.float32, "quality": torch.float32}
        for name in ("weights", "quality", "true_classes", "items"):
            values = buffers.get(name)
            empty = torch.zeros(0, dtype=dtypes.get(name, torch.int64))
            self.register_buffer(name, empty if values is None else values)


class Predictor(Engine):
    """A calibrated `Engine`, with what it knows of its inputs and of its training.

    weights.safetensors holds its state dict.
    """

    def __init__(
        self,
        calibrated: Engine,
        summary: RowSummary,
        labels: TrainingLabels,
        split: Split,
        record: TrainingRecord,
    ) -> None:
        network = calibrated.network
        super().__init__(
            calibrated.config, calibrated.plan, calibrated.task, network, calibrated.steps, calibrated.noise
        )
        self.schema = summary.schema
        network.schema = summary.schema
        self.summary = summary.to(self.device)
        self.labels = labels.to(self.device)
        self.split = split
        self.record = record
        self._policies: dict[tuple[float, float | None, bytes | None], Policy] = {}
        self.eval()

    @property
    def featurizer(self) -> Featurizer:
        return Featurizer(self.schema, self.network.encoder.stem, self.device)

    @property
    def has_random_labels(self) -> bool:
        """Whether any labelled row has calibrated the sets. Without one, nothing is promised or measured."""
        return bool(len(self.steps.sets.conformity))

    def floors(self, coverage: float, per_class: bool = True) -> Tensor:
        """[subgroups + 1, C], the sets' floors. It warns where the coverage may not hold."""
        floors, caveat = self.steps.sets.floors(self.task, self.schema.subgroups, coverage, per_class)
        if caveat:
            warn(caveat)
        return floors

    def sets(self, probs: np.ndarray, subgroups: np.ndarray, floors: Tensor) -> np.ndarray:
        """[N, C] booleans, the conformal sets for `probs` [N, C]. `subgroups` are the rows' codes [N]."""
        return self.steps.sets.of(torch.from_numpy(probs), floors[torch.from_numpy(subgroups).long()]).numpy()

    def policy(
        self, coverage: float, max_error: float | None = None, costs: np.ndarray | None = None
    ) -> Policy:
        """The gates on the CPU, for `costs` [true class, answer]. Without `max_error`, there is no bound."""
        floors = self.floors(coverage)
        bound = None if max_error is None else checked_max_error(max_error)
        key = (coverage, bound, None if costs is None else costs.tobytes())
        policy = self._policies.get(key)
        if policy is None:
            accept = self.steps.accept
            protecting = rival_floors(floors, self.network.likelihood.frequencies, accept, coverage)
            table = None if costs is None else torch.tensor(costs, dtype=torch.float64)
            policy = Policy(self.steps.ood.threshold.cpu(), floors, protecting, table)
            if bound is not None:
                policy = policy.with_levels(accept.levels(policy, self.task, bound))
            if len(self._policies) >= _MOST_POLICIES:
                self._policies = {}
            self._policies[key] = policy
        return policy

    def quiet_policy(self, max_error: float | None = None, costs: np.ndarray | None = None) -> Policy:
        """The policy at the default coverage. Nobody asked for its sets, so it does not warn of them."""
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return self.policy(0.9, max_error, costs)
