"""The gates that a row must pass to need no person. This is their only copy.

`decide` runs them on new rows, an ONNX export traces them, and the error bound is calibrated on the
conformal rows that pass them. The bound holds only because all three use the same gates.
The last three gates depend on the row's batch. They can only take an acceptance away.
"""

from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pyro_vbc.data.subgroups import UNSEEN
from pyro_vbc.predictor.cell_limits import NO_FAULT
from pyro_vbc.tasks.base import Task


class Gate(IntEnum):
    """What a row must pass to be accepted, in order."""

    WELL_FORMED = 0
    FAMILIAR = 1
    USUAL_CELLS = 2
    KNOWN_SUBGROUP = 3
    ONE_ANSWER = 4
    HAS_BOUND = 5
    CONFIDENT = 6
    CHEAPEST = 7
    UNCROWDED = 8
    BOUND_IN_BATCH = 9
    OUTSIDE_CAPACITY = 10


ACCEPTED = -1
REASONS = {
    Gate.WELL_FORMED: "malformed",
    Gate.FAMILIAR: "unfamiliar: the row is unlike the training rows",
    Gate.USUAL_CELLS: "a cell holds what its column never did in training",
    Gate.KNOWN_SUBGROUP: "its subgroup was never seen, so nothing is promised for it",
    Gate.ONE_ANSWER: "ambiguous: another answer cannot be ruled out",
    Gate.HAS_BOUND: "the calibration rows cannot show so low an error rate",
    Gate.CONFIDENT: "its confidence is too low for this error rate",
    Gate.CHEAPEST: "the cheapest label is not the likeliest",
    Gate.UNCROWDED: "crowded: the batch has many such rows and training had few, so they may be a new kind",
    Gate.BOUND_IN_BATCH: "the batch has changed, and the error rate cannot be kept with this row",
    Gate.OUTSIDE_CAPACITY: "its expected cost is among the highest of the batch",
}
NO_RIVAL = -1.0
"""In place of a rival's probability, for a class that was chosen or that must not count."""


class Evidence(NamedTuple):
    """What the gates read, for B rows. A field that is None stops no row."""

    ood_score: Tensor
    subgroup: Tensor
    """[B] codes, which index the policy's tables."""
    expected_loss: Tensor
    rivals: Tensor
    rival_probs: Tensor
    """[B, R] each: classes that were not chosen, and their probabilities."""
    has_likeliest: Tensor | None = None
    """[B] booleans: whether the decision holds the row's likeliest class. A set of labels may lack it."""
    cell_fault: Tensor | None = None
    """[B], the codes of `CellLimits`."""
    is_well_formed: Tensor | None = None
    is_cheapest: Tensor | None = None
    """[B] booleans: whether the decision also has the lowest expected cost."""

    @classmethod
    def of(cls, task: Task, probs: Tensor, decisions: Tensor, ood_score: Tensor, subgroup: Tensor) -> Self:
        """What a prediction shows. Every class that was not chosen is a rival."""
        is_chosen = task.indicators(decisions)
        return cls(
            ood_score,
            subgroup.long(),
            task.expected_loss(probs, decisions),
            rivals=torch.arange(probs.shape[1], device=probs.device).expand_as(probs),
            rival_probs=probs.masked_fill(is_chosen, NO_RIVAL),
            has_likeliest=is_chosen.gather(1, probs.argmax(1, keepdim=True))[:, 0],
        )


class Policy(nn.Module):
    """A calibration's thresholds at one coverage, one error bound and one table of costs.

    Each table has a row for each subgroup, and a last row for a subgroup that was never seen.
    """

    ood_threshold: Tensor
    floors: Tensor
    """[subgroups + 1, C], the least probability that puts each class in a row's set."""
    rival_floors: Tensor
    """[subgroups + 1, C], the least probability with which each class stops a row with another answer."""
    levels: Tensor
    """[subgroups + 1], the expected loss below which a row is accepted. With -inf, none is."""
    costs: Tensor | None
    """[true class, answer]."""

    def __init__(
        self,
        ood_threshold: Tensor,
        floors: Tensor,
        rival_floors: Tensor,
        costs: Tensor | None = None,
        levels: Tensor | None = None,
    ) -> None:
        """Without `levels`, every row passes the gates of the error bound."""
        super().__init__()
        self.register_buffer("ood_threshold", ood_threshold)
        self.register_buffer("floors", floors)
        self.register_buffer("rival_floors", rival_floors)
        self.register_buffer("costs", costs)
        self.register_buffer(
            "levels", floors.new_full((len(floors),), torch.inf) if levels is None else levels
        )

    def with_levels(self, levels: Tensor | None) -> "Policy":
        return Policy(self.ood_threshold, self.floors, self.rival_floors, self.costs, levels)

    def answers(self, probs: Tensor, likeliest: Tensor) -> Tensor:
        """[B], each row's cheapest class. Without costs, the `likeliest` decisions as they are."""
        return likeliest if self.costs is None else (probs.double() @ self.costs).argmin(1)

    def is_cheapest(self, probs: Tensor, likeliest: Tensor) -> Tensor | None:
        """The field of `Evidence`."""
        return None if self.costs is None else self.answers(probs, likeliest) == likeliest

    def forward(self, evidence: Evidence) -> Tensor:
        """[B], the first `Gate` that each row fails, or ACCEPTED."""
        level = self.levels[evidence.subgroup]
        has_one_answer = self.rivals_in_set(evidence).sum(1) == 0
        if evidence.has_likeliest is not None:
            has_one_answer = has_one_answer & evidence.has_likeliest
        # Each test says who passes, so that a NaN fails.
        passes = {
            Gate.WELL_FORMED: evidence.is_well_formed,
            Gate.FAMILIAR: evidence.ood_score <= self.ood_threshold,
            Gate.USUAL_CELLS: None if evidence.cell_fault is None else evidence.cell_fault == NO_FAULT,
            Gate.KNOWN_SUBGROUP: evidence.subgroup != UNSEEN,
            Gate.ONE_ANSWER: has_one_answer,
            Gate.HAS_BOUND: level > -torch.inf,
            Gate.CONFIDENT: evidence.expected_loss < level,
            # The bound is calibrated for the likeliest label.
            Gate.CHEAPEST: evidence.is_cheapest,
        }
        failed_gate = torch.full_like(evidence.subgroup, ACCEPTED)
        for gate, has_passed in reversed(passes.items()):  # the first gate that a row fails is written last
            if has_passed is not None:
                failed_gate = failed_gate.where(has_passed, int(gate))
        return failed_gate

    def rivals_in_set(self, evidence: Evidence) -> Tensor:
        """[B, R] booleans."""
        return evidence.rival_probs >= self.floors_of_rivals(evidence)

    def floors_of_rivals(self, evidence: Evidence) -> Tensor:
        return self.rival_floors[evidence.subgroup[:, None], evidence.rivals]
