"""What the network says of each row, and what the row's own gates make of that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.predictor.cell_limits import NO_FAULT
from pyro_vbc.predictor.policy import ACCEPTED, REASONS, Evidence, Gate, Policy
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor

_REASON_OF_GATE = np.array([*(REASONS[gate] for gate in Gate), ""], object)
"""ACCEPTED is -1, so it picks the empty text at the end."""


class _PerRow:
    """A dataclass whose fields are arrays with an entry for each row."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Outcomes(_PerRow):
    """What the gates and the check of a batch read of N rows."""

    probs: np.ndarray
    """[N, C]."""
    likeliest: np.ndarray
    """The likeliest class [N], or the chosen labels [N, C]."""
    ood_score: np.ndarray
    places: np.ndarray
    """[N, D], from `Density`. D is 0 where nothing will read them."""
    cell_faults: np.ndarray
    """[N], the codes of `CellLimits`."""
    problems: np.ndarray
    """[N] texts that say why a row could not be read. They are empty for sound rows."""

    @classmethod
    def predicted(cls, predictor: Predictor, rows: Rows, with_places: bool = True) -> Self:
        def read(batch: Prediction) -> list[Tensor]:
            places = batch.steps.density(batch) if with_places else batch.probs[:, :0]
            return [batch.probs, batch.decisions, batch.ood_score, places]

        return cls.of(predictor, rows.source or rows, *predictor.outputs(rows, read))

    @classmethod
    def of(cls, predictor: Predictor, rows: Rows, *outputs: np.ndarray) -> Self:
        """From encoded rows, and the network's `outputs` for them, which are the first four fields."""
        probs, likeliest, ood_score, places = outputs
        problems = np.full(len(rows), "", object) if rows.malformed is None else rows.malformed
        return cls(probs, likeliest, ood_score, places, predictor.summary.cell_limits.faults(rows), problems)

    @property
    def has_usual_cells(self) -> np.ndarray:
        """[N] booleans. The other rows' probabilities say nothing."""
        return (self.cell_faults == NO_FAULT) & (self.problems == "")


@dataclass(frozen=True)
class Verdicts(_PerRow):
    """The answer for each of N rows."""

    probs: np.ndarray
    """[N, C]."""
    decisions: np.ndarray
    """The likeliest class [N], or the chosen labels [N, C]. With costs, the cheapest class [N]."""
    confidence: np.ndarray
    expected_loss: np.ndarray
    """[N], of the likeliest decision. The error bound ranks the rows by it."""
    expected_cost: np.ndarray
    """[N], of the decision. Without costs, it is the expected loss."""
    sets: np.ndarray
    """[N, C] booleans, the conformal sets."""
    ood_score: np.ndarray
    ood: np.ndarray
    subgroups: np.ndarray
    failed_gate: np.ndarray
    """[N], the first `Gate` that the row fails, or ACCEPTED."""
    reason: np.ndarray
    """[N] texts, which are empty for accepted rows."""

    @property
    def accept(self) -> np.ndarray:
        return self.failed_gate == ACCEPTED

    def refusing(self, rows: np.ndarray, gate: Gate) -> Self:
        """These verdicts, in which those of the marked `rows` that were accepted fail the `gate`."""
        fails = rows & self.accept
        failed_gate = np.where(fails, gate, self.failed_gate)
        return replace(self, failed_gate=failed_gate, reason=np.where(fails, REASONS[gate], self.reason))


def judge(predictor: Predictor, policy: Policy, outcomes: Outcomes, subgroups: np.ndarray) -> Verdicts:
    """Passes each row through its own gates."""
    task = predictor.task
    probs, likeliest = torch.from_numpy(outcomes.probs), torch.from_numpy(outcomes.likeliest)
    is_well_formed = outcomes.problems == ""
    evidence = Evidence.of(task, probs, likeliest, *map(torch.from_numpy, (outcomes.ood_score, subgroups)))
    evidence = evidence._replace(
        cell_fault=torch.from_numpy(outcomes.cell_faults),
        is_well_formed=torch.from_numpy(is_well_formed),
        is_cheapest=policy.is_cheapest(probs, likeliest),
    )
    failed_gate = policy(evidence).numpy()
    decisions = policy.answers(probs, likeliest).numpy()
    expected_cost = expected_loss = evidence.expected_loss.numpy()
    if policy.costs is not None:
        expected_cost = (probs.double() @ policy.costs).amin(1).float().numpy()
    sets = predictor.sets(outcomes.probs, subgroups, policy.floors)
    sets[~is_well_formed] = True  # Nothing is known of such a row, so no class is ruled out.
    return Verdicts(
        probs=outcomes.probs,
        decisions=decisions,
        confidence=task.confidence(outcomes.probs, decisions),
        expected_loss=expected_loss,
        expected_cost=expected_cost,
        sets=sets,
        ood_score=outcomes.ood_score,
        ood=outcomes.ood_score > predictor.steps.ood.threshold.item(),
        subgroups=subgroups,
        failed_gate=failed_gate,
        reason=_reasons(predictor, outcomes, failed_gate),
    )


def _reasons(predictor: Predictor, outcomes: Outcomes, failed_gate: np.ndarray) -> np.ndarray:
    """[N] texts. Where a cell is at fault, the text names its column."""
    reasons = _REASON_OF_GATE[failed_gate]
    faults = outcomes.cell_faults
    failed_on_cell = failed_gate == Gate.USUAL_CELLS
    for code in set(faults[failed_on_cell].tolist()):
        reasons[failed_on_cell & (faults == code)] = predictor.summary.cell_limits.describe(code)
    is_malformed = failed_gate == Gate.WELL_FORMED
    reasons[is_malformed] += ": " + outcomes.problems[is_malformed]
    return reasons
