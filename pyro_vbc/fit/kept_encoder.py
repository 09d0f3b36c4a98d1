"""A trained encoder that a swap keeps. It becomes a stem, whose output is computed once."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.inference.encoder import Encoder, Layers, adapter
from pyro_vbc.inference.ensemble import Members, member, stack_members
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.plan import Plan

_DIGESTED_VALUES = 50_000_000


@dataclass
class FeatureCache:
    """The kept encoder's output for the last rows that were swapped on. Swapped copies share it."""

    key: str = ""
    values: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FeatureCache, ()  # it stays out of pickles and deep copies

    def features(self, featurizer: Featurizer, rows: Rows) -> Rows:
        key = rows.digest(torch.zeros(0), _DIGESTED_VALUES)
        if self.values is None or self.key != key:
            self.values = featurizer.features(rows).take(slice(None))
            self.key = key
        return replace(Rows.of(self.values.numpy(), prepared=True), source=rows)


class KeptEncoder(nn.Module):
    """A copy of a predictor's whole encoder, without the adapter of any earlier swap.

    Its output for a row holds, in order: every member's features [k], every member's features without dates
    if the encoder reads dates, and the low-level features.
    """

    def __init__(self, old: Predictor) -> None:
        super().__init__()
        # In a tuple, the copy is no submodule. So it is neither frozen nor trained with the new network.
        self._kept = (copy.deepcopy(old),)
        if old.plan.adapted:
            for body in self._bodies:
                del body.adapter

    @property
    def encoder(self) -> Encoder:
        return self._kept[0].network.encoder

    @property
    def _bodies(self) -> list[Any]:
        body = self.encoder.body
        return list(body) if isinstance(body, Members) else [body]

    def forward(self, batch: Tensor) -> Tensor:
        prediction = self._kept[0](batch)
        undated = () if prediction.undated_features is None else prediction.undated_features
        return torch.cat([*prediction.features, *undated, prediction.low_level_features], 1)

    def with_adapter(self, trained: "AdapterOnly") -> Encoder:
        """The kept encoder, followed by the adapter that was trained on its output."""
        layer: Any = trained.body.adapter
        bodies = self._bodies
        for index, body in enumerate(bodies):
            body.adapter = layer if len(bodies) == 1 else member(layer, index)
        return self.encoder.eval()


class AdapterOnly(Encoder):
    """What a swap trains in the encoder's place: one linear layer for each member, on the kept features."""

    def __init__(self, kept: KeptEncoder, plan: Plan) -> None:
        body = Layers.of(
            own=_MemberFeatures(plan),
            adapter=stack_members(lambda: adapter(plan.adapted, plan.dim), plan.members),
        )
        super().__init__(kept, body, plan.members)
        self.width = plan.members * plan.adapted
        self.low_level_start = 2 * self.width if kept.encoder.reads_dates else self.width

    @property
    def reads_dates(self) -> bool:
        return self.low_level_start > self.width

    def without_dates(self, prepared: Tensor) -> Tensor:
        undated = prepared[:, self.width : self.low_level_start]
        return torch.cat([undated, prepared[:, self.width :]], 1)

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        return self.body(self._with_member_axis(prepared)), prepared[:, self.low_level_start :]

    def member(self, index: int) -> Encoder:
        single: Any = copy.deepcopy(self, {id(self.stem): self.stem})
        single.members = 1
        single.body.own.index = index
        single.body.adapter = member(single.body.adapter, index)
        return single


class _MemberFeatures(nn.Module):
    """Kept outputs [M, B, columns] -> [M, B, k], or [B, columns] -> [B, k] for the member `index`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.members = plan.members
        self.dim = plan.adapted
        self.index = 0

    def forward(self, rows: Tensor) -> Tensor:
        by_member = rows[..., : self.members * self.dim].unflatten(-1, (self.members, self.dim))
        if rows.ndim == 2:
            return by_member[:, self.index]
        # Each member takes its own features from its own batch.
        return by_member.diagonal(0, 0, 2).movedim(-1, 0)
