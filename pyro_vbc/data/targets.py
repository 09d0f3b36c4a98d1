"""What is known of the classes of some rows: their labels, their raters' answers, or only beliefs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

UNLABELLED = -1
"""In place of a class index, for a row that has no label."""
_KEPT_CLASSES = 4


@dataclass(frozen=True)
class Answers:
    """The A answers that raters gave for N rows, one row after the other. A row may have any number."""

    starts: Tensor
    """[N + 1]: a row's answers lie between its own entry and the next."""
    raters: Tensor
    classes: Tensor
    """[A] each, as positions among the raters and among the classes."""

    def __getitem__(self, rows: Any) -> "Answers":
        first = self.starts[:-1][rows].flatten()
        counts = self.starts[1:][rows].flatten() - first
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        shifts = (first - starts[:-1]).repeat_interleave(counts)
        positions = shifts + torch.arange(len(shifts), device=shifts.device)
        return Answers(starts, self.raters[positions], self.classes[positions])

    def to(self, device: torch.device) -> "Answers":
        return Answers(self.starts.to(device), self.raters.to(device), self.classes.to(device))

    def followed_by_unanswered(self, num_rows: int) -> Self:
        return replace(self, starts=torch.cat([self.starts, self.starts[-1].expand(num_rows)]))

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Values [A, C] for each answer -> their sums [N, C] for each row."""
        rows = torch.repeat_interleave(self.starts.diff(), output_size=len(values))
        return values.new_zeros(len(self.starts) - 1, values.shape[1]).index_add(0, rows, values)


@dataclass(frozen=True)
class Beliefs:
    """q(y) for N rows. Only each row's likeliest classes are kept, which saves memory."""

    classes: Tensor
    probs: Tensor
    """[N, up to 4] each."""

    @classmethod
    def of(cls, probs: Tensor) -> "Beliefs":
        likeliest, classes = probs.topk(min(_KEPT_CLASSES, probs.shape[1]))
        return cls(classes, likeliest)

    @classmethod
    def joined(cls, num_labelled: int, parts: list["Beliefs"]) -> "Beliefs":
        """Beliefs for so many labelled rows, which are never read, and then for the rows of all parts."""
        shape = (num_labelled, parts[0].classes.shape[1])
        classes = [torch.zeros(shape, dtype=torch.long), *(part.classes for part in parts)]
        probs = [torch.ones(shape), *(part.probs for part in parts)]
        return cls(torch.cat(classes), torch.cat(probs))

    def __getitem__(self, rows: Any) -> "Beliefs":
        return Beliefs(self.classes[rows], self.probs[rows])

    def to(self, device: torch.device) -> "Beliefs":
        return Beliefs(self.classes.to(device), self.probs.to(device))

    def dense(self, num_classes: int) -> Tensor:
        """[..., C] probabilities that sum to 1."""
        probs = self.probs.new_zeros(*self.probs.shape[:-1], num_classes)
        probs.scatter_(-1, self.classes, self.probs)
        return probs / probs.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Targets:
    """What the model observes of a batch. In training, an ensemble's batch has a leading member axis."""

    y: Tensor
    """Class indices [..., B], which may be UNLABELLED. Or label sets [..., B, C], with NaN for unknown."""
    answers: Answers | None = None
    """The raters' answers, for the rows in the order of `y.flatten()`."""
    beliefs: Beliefs | None = None
    """q(y), if any row may be unlabelled."""
    weights: Tensor | None = None
    """[..., B], factors on each row's terms in the ELBO."""
    keeps_shares: bool = False
    """Under label noise: whether the rows' true classes are steered to the shares that the labels have."""

    def with_classes_drawn(self) -> Self:
        """The same targets, with a draw from q(y) as the label of each unlabelled row."""
        assert self.beliefs is not None
        places = torch.distributions.Categorical(self.beliefs.probs).sample()
        drawn = self.beliefs.classes.gather(-1, places[..., None])[..., 0]
        return replace(self, y=drawn.where(self.y == UNLABELLED, self.y), beliefs=None)
