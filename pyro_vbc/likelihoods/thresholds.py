"""From label probabilities to decisions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn


class Scored(NamedTuple):
    """A network's answers on some rows, with their labels."""

    probs: Tensor
    embedding: Tensor
    y: Tensor


@dataclass(frozen=True)
class Rule:
    """A label is on where its probability exceeds level · relative frequency^power · the row's factor."""

    kind: str
    level: float
    power: float = 0.0


class Thresholds(nn.Module):
    per_label: Tensor
    slope: Tensor
    intercept: Tensor

    def __init__(self, dim: int, num_labels: int) -> None:
        super().__init__()
        self.register_buffer("per_label", torch.full((num_labels,), 0.5))
        self.register_buffer("slope", torch.zeros(dim))
        self.register_buffer("intercept", torch.ones(()))

    def forward(self, probs: Tensor, embedding: Tensor) -> Tensor:
        row = (embedding @ self.slope + self.intercept).clamp(min=0.01)
        return probs > (row.unsqueeze(-1) * self.per_label).clamp(max=0.99)

    def regress(self, train: Scored) -> None:
        """ADIOS's rule: ridge regression of each training row's best threshold on its features."""
        features = train.embedding.double().numpy()
        ridge = RidgeCV(alphas=(1.0, 10.0, 100.0, 1e3, 1e4)).fit(
            features, best_row_thresholds(train.probs, train.y)
        )
        self.slope.copy_(torch.as_tensor(ridge.coef_))
        self.intercept.fill_(float(ridge.intercept_))

    def adopt(self, rule: Rule, frequencies: Tensor) -> None:
        typical = frequencies.square().sum() / frequencies.sum()
        self.per_label.copy_(rule.level * (frequencies / typical) ** rule.power)
        if rule.kind != "regressed":
            self.slope.zero_()
            self.intercept.fill_(1.0)


def best_row_thresholds(probs: Tensor, y: Tensor) -> Tensor:
    """For each row, the cut between two of its probabilities that gives it the best F1."""
    ranked, order = probs.masked_fill(y.isnan(), 0).sort(1, descending=True)
    hits = y.nan_to_num().gather(1, order).cumsum(1)
    f1 = 2 * hits / (torch.arange(1, y.shape[1] + 1) + hits[:, -1:])
    taken = torch.where(hits[:, -1] > 0, f1.argmax(1) + 1, 0).unsqueeze(1)
    edges = nn.functional.pad(nn.functional.pad(ranked, (1, 0), value=1.0), (0, 1))
    return ((edges.gather(1, taken) + edges.gather(1, taken + 1)) / 2).squeeze(1)


def candidate_rules(kind: str) -> Iterator[Rule]:
    """Per-label thresholds follow the label's frequency: a free one for each would overfit rare labels."""
    levels = [step / 100 for step in range(60, 3, -2)]
    if kind in ("auto", "regressed"):
        yield from (Rule("regressed", step / 20) for step in range(24, 9, -1))
    if kind in ("auto", "global"):
        yield from (Rule("global", level) for level in levels)
    if kind in ("auto", "per-label"):
        yield from (Rule("per-label", level, power) for power in (0.1, 0.2, 0.3) for level in levels)
