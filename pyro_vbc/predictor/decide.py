"""The one place that decides which rows need no person, and says why the others do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress

import numpy as np
import pandas as pd
import torch

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.subgroups import UNSEEN
from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.cell_limits import NO_FAULT
from pyro_vbc.predictor.fast import few_rows
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.promises import prediction_sets, subgroup_levels, subgroups_of
from pyro_vbc.stats.risk_control import rows_without_mistake
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import without_tf32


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


ACCEPTED = -1
REASONS = {
    Gate.WELL_FORMED: "malformed",
    Gate.FAMILIAR: "unfamiliar: the row is unlike the training rows",
    Gate.USUAL_CELLS: "a cell holds what its column never did in training",
    Gate.KNOWN_SUBGROUP: "its subgroup was never seen, so nothing is promised for it",
    Gate.ONE_ANSWER: "ambiguous: its set holds another answer",
    Gate.HAS_BOUND: "the calibration rows cannot show so low an error rate",
    Gate.CONFIDENT: "its confidence is too low for this error rate",
    Gate.CHEAPEST: "the cheapest label is not the likeliest",
}
_REASON_OF_GATE = np.array([*(REASONS[gate] for gate in Gate), ""], object)
"""ACCEPTED is -1, so it picks the empty text at the end."""


@dataclass(frozen=True)
class Evidence:
    """What the gates read, for B rows."""

    probs: np.ndarray
    """[B, C]."""
    decisions: np.ndarray
    """The likeliest class [B], or the chosen labels [B, C]."""
    sets: np.ndarray
    """[B, C] booleans, the conformal sets at `coverage`."""
    coverage: float
    ood_score: np.ndarray
    ood: np.ndarray
    cell_faults: np.ndarray
    """[B], the codes of `CellLimits`."""
    subgroups: np.ndarray | None = None
    """[B], the code of each row's subgroup, if the run has subgroups."""
    malformed: np.ndarray | None = None
    """[B], as in `Rows`."""


@dataclass(frozen=True)
class Verdicts:
    """The answer for each of B rows."""

    decisions: np.ndarray
    """As in `Evidence`. With costs, the cheapest class [B]."""
    confidence: np.ndarray
    failed_gate: np.ndarray
    """[B], the first `Gate` that the row fails, or ACCEPTED."""
    reason: np.ndarray
    """[B] texts, which are empty for accepted rows."""

    @property
    def accept(self) -> np.ndarray:
        return self.failed_gate == ACCEPTED


def gather_evidence(predictor: Predictor, rows: Rows, coverage: float) -> Iterator[tuple[slice, Evidence]]:
    """The evidence for all rows, a batch at a time. Each row passes the encoder once."""
    faults = predictor.cell_limits.faults(rows)
    all_subgroups = subgroups_of(predictor, rows)
    for where, prediction in predictor.predictions(rows):
        subgroups = None if all_subgroups is None else all_subgroups[where]
        malformed = None if rows.malformed is None else rows.malformed[where]
        with without_tf32(predictor.device):
            probs = prediction.probs.cpu().numpy()
            sets = prediction_sets(predictor, probs, subgroups, coverage)
            if malformed is not None:
                sets[malformed != ""] = True  # Nothing is known of such a row, so no class is ruled out.
            scores = few_rows.ood_score(prediction)
            evidence = Evidence(
                probs=probs,
                decisions=prediction.decisions.cpu().numpy(),
                sets=sets,
                coverage=coverage,
                ood_score=scores,
                ood=scores > predictor.steps.ood.threshold.item(),
                cell_faults=faults[where],
                subgroups=subgroups,
                malformed=malformed,
            )
        yield where, evidence


def decide(
    predictor: Predictor, evidence: Evidence, max_error: float | None, costs: np.ndarray | None = None
) -> Verdicts:
    """Passes each row through the gates. With `costs` [true class, answer], a row gets its cheapest label.

    Without `max_error`, every row passes the gates of the error bound.
    """
    task, steps = predictor.task, predictor.steps
    level: float | np.ndarray
    if max_error is None:
        level = math.inf
    elif evidence.subgroups is None:
        level = steps.accept.level(steps, task, max_error, evidence.coverage)
    else:
        level = subgroup_levels(predictor, max_error, evidence.coverage)[evidence.subgroups]
    probs = torch.from_numpy(evidence.probs)
    likeliest = torch.from_numpy(evidence.decisions)
    decisions = evidence.decisions if costs is None else (evidence.probs @ costs).argmin(1)
    rows = len(decisions)
    not_chosen = ~task.indicators(likeliest).numpy()
    has_rival = (evidence.sets & not_chosen).any(1)
    lacks_likeliest_label = not_chosen[np.arange(rows), evidence.probs.argmax(1)]
    fails = {
        Gate.WELL_FORMED: evidence.malformed is not None and evidence.malformed != "",
        Gate.FAMILIAR: evidence.ood,
        Gate.USUAL_CELLS: evidence.cell_faults != NO_FAULT,
        Gate.KNOWN_SUBGROUP: evidence.subgroups is not None and evidence.subgroups == UNSEEN,
        Gate.ONE_ANSWER: has_rival | lacks_likeliest_label,
        Gate.HAS_BOUND: level == -math.inf,
        Gate.CONFIDENT: task.expected_loss(probs, likeliest).numpy() >= level,
        # The bound is calibrated for the likeliest label.
        Gate.CHEAPEST: (decisions != evidence.decisions).reshape(rows, -1).any(1),
    }
    failed_gate = np.full(rows, ACCEPTED)
    for gate in reversed(Gate):  # the first gate that a row fails is written last
        failed_gate[fails[gate]] = gate
    confidence = task.confidence(evidence.probs, decisions)
    return Verdicts(decisions, confidence, failed_gate, _reasons(predictor, evidence, failed_gate))


def _reasons(predictor: Predictor, evidence: Evidence, failed_gate: np.ndarray) -> np.ndarray:
    """[B] texts. Where a cell is at fault, the text names its column."""
    reasons = _REASON_OF_GATE[failed_gate]
    failed_on_cell = failed_gate == Gate.USUAL_CELLS
    for code in set(evidence.cell_faults[failed_on_cell].tolist()):
        reasons[failed_on_cell & (evidence.cell_faults == code)] = predictor.cell_limits.describe(code)
    if evidence.malformed is not None:
        is_malformed = failed_gate == Gate.WELL_FORMED
        reasons[is_malformed] += ": " + evidence.malformed[is_malformed]
    return reasons


def as_frame(task: Task, evidence: Evidence, verdicts: Verdicts, index: pd.Index) -> pd.DataFrame:
    columns = {
        "label": task.values(verdicts.decisions),
        "confidence": verdicts.confidence,
        "set": task.listed(evidence.sets),
        "ood_score": evidence.ood_score,
        "ood": evidence.ood,
        "accept": verdicts.accept,
        "reason": verdicts.reason,
    }
    return pd.DataFrame(columns, index)


def probability_columns(task: Task) -> list[str]:
    """The headers under which a table of answers gives each class's probability."""
    return [f"p_{name}" for name in task.names]


def warn_of_malformed_rows(reasons: Sequence[str]) -> None:
    """`reasons` has the problem of each row that could not be read."""
    if len(reasons):
        counted = "1 row is" if len(reasons) == 1 else f"{len(reasons):,} rows are"
        warn(f"{counted} malformed, and not accepted; the first, because {reasons[0]}")


def warn_if_nothing_can_be_accepted(predictor: Predictor, max_error: float, coverage: float) -> None:
    task, steps = predictor.task, predictor.steps
    if predictor.schema.subgroups is not None:
        levels = subgroup_levels(predictor, max_error, coverage)
        unbounded = list(compress(predictor.schema.subgroups.names, levels == -math.inf))
        if unbounded:
            warn(
                f"no row of {listing(unbounded, 5)} can be accepted: the conformal rows there do not show an "
                f"error rate within {max_error:g}, which takes {rows_without_mistake(max_error):,} rows even "
                "without a mistake; allow more errors, or label more rows"
            )
        return
    if steps.accept.level(steps, task, max_error, coverage) > -math.inf:
        return
    if not len(steps.accept.losses):
        warn(
            "no row can be accepted, because this run has no error bound: give it new labelled rows, "
            "with recalibrate or pyro-vbc calibrate"
        )
        return
    passing = int(steps.accept.passing_rows(steps, task, coverage).sum())
    warn(
        f"no row can be accepted: the {passing:,} conformal rows that pass the gates do not show an error "
        f"rate within {max_error:g}, which takes {rows_without_mistake(max_error):,} rows even without a "
        "mistake; allow more errors, or label more rows"
    )
