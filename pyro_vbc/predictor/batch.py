"""Decides a batch of new rows. The estimator, the command line and the MLflow model all do it here."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
import torch

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.malformed import encode_despite_faults
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, warn_of_missing_cells
from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.drift_check import LEAST_ROWS_TO_WARN, DriftCheck
from pyro_vbc.predictor.policy import ACCEPTED, REASONS, Evidence, Gate, Policy
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.validation import checked_max_error
from pyro_vbc.stats.risk_control import rows_without_mistake
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import without_tf32

_REASON_OF_GATE = np.array([*(REASONS[gate] for gate in Gate), ""], object)
"""ACCEPTED is -1, so it picks the empty text at the end."""


@dataclass(frozen=True)
class Verdicts:
    """The answer for each of B rows."""

    probs: np.ndarray
    """[B, C]."""
    decisions: np.ndarray
    """The likeliest class [B], or the chosen labels [B, C]. With costs, the cheapest class [B]."""
    confidence: np.ndarray
    sets: np.ndarray
    """[B, C] booleans, the conformal sets."""
    ood_score: np.ndarray
    ood: np.ndarray
    failed_gate: np.ndarray
    """[B], the first `Gate` that the row fails, or ACCEPTED."""
    reason: np.ndarray
    """[B] texts, which are empty for accepted rows."""

    @property
    def accept(self) -> np.ndarray:
        return self.failed_gate == ACCEPTED


class Batch:
    """Rows that are decided together. They may come in pieces, which `finish` judges as a whole."""

    def __init__(
        self, predictor: Predictor, max_error: float | None, coverage: float, costs: np.ndarray | None = None
    ) -> None:
        """With `costs` [true class, answer], each row gets its cheapest label."""
        self.predictor = predictor
        self.policy = predictor.policy(coverage, max_error)
        self.costs = costs
        self.has_bound = max_error is not None
        self.drift_check = DriftCheck(predictor)
        self.missing = Missing()
        self.problems: list[str] = []
        """What is wrong with each malformed row."""
        if max_error is not None:
            warn_if_nothing_can_be_accepted(predictor, self.policy, max_error)

    def decide(
        self, inputs: Inputs, groups: np.ndarray | None = None
    ) -> Iterator[tuple[slice, Rows, Verdicts]]:
        """Some of the inputs at a time: their positions, their encoded rows and their verdicts."""
        predictor, schema = self.predictor, self.predictor.schema
        # Without a bound, no output says which rows are accepted. A malformed row is then an error.
        if self.has_bound:
            all_rows = encode_despite_faults(schema, inputs, self.missing)
        else:
            all_rows = schema.encode(inputs, self.missing)
        if all_rows.malformed is not None:
            self.problems += filter(None, all_rows.malformed)
        for where, prediction in predictor.predictions(all_rows):
            rows = all_rows.subset(np.arange(where.start, where.stop))
            with without_tf32(predictor.device):
                outputs = [prediction.probs, prediction.decisions, prediction.ood_score]
            probs, decisions, scores = (values.cpu().numpy() for values in outputs)
            if self.drift_check.rows + len(all_rows) >= LEAST_ROWS_TO_WARN:
                self.drift_check.add(rows, decisions, scores, None if groups is None else groups[where])
            yield where, rows, judge(predictor, self.policy, rows, probs, decisions, scores, self.costs)

    def finish(self) -> None:
        """Warns of malformed rows, of missing cells and of drift."""
        if self.problems:
            counted = "1 row is" if len(self.problems) == 1 else f"{len(self.problems):,} rows are"
            warn(f"{counted} malformed, and not accepted; the first, because {self.problems[0]}")
        warn_of_missing_cells(self.missing)
        self.drift_check.warn_if_drifted()


def judge(
    predictor: Predictor,
    policy: Policy,
    rows: Rows,
    probs: np.ndarray,
    likeliest: np.ndarray,
    ood_score: np.ndarray,
    costs: np.ndarray | None = None,
) -> Verdicts:
    """Passes encoded rows through the gates, given their probabilities, decisions and OOD scores."""
    task = predictor.task
    subgroups = predictor.schema.subgroups_of(rows)
    faults = predictor.summary.cell_limits.faults(rows)
    sets = predictor.sets(probs, subgroups, policy.floors)
    evidence = Evidence.of(task, *map(torch.from_numpy, (probs, likeliest, ood_score, subgroups)))
    evidence = evidence._replace(cell_fault=torch.from_numpy(faults))
    decisions = likeliest
    if costs is not None:
        decisions = (probs @ costs).argmin(1)
        evidence = evidence._replace(is_cheapest=torch.from_numpy(decisions == likeliest))
    if rows.malformed is not None:
        evidence = evidence._replace(is_well_formed=torch.from_numpy(rows.malformed == ""))
        sets[rows.malformed != ""] = True  # Nothing is known of such a row, so no class is ruled out.
    failed_gate = policy(evidence).numpy()
    return Verdicts(
        probs=probs,
        decisions=decisions,
        confidence=task.confidence(probs, decisions),
        sets=sets,
        ood_score=ood_score,
        ood=ood_score > policy.ood_threshold.item(),
        failed_gate=failed_gate,
        reason=_reasons(predictor, rows, faults, failed_gate),
    )


def _reasons(predictor: Predictor, rows: Rows, faults: np.ndarray, failed_gate: np.ndarray) -> np.ndarray:
    """[B] texts. Where a cell is at fault, the text names its column."""
    reasons = _REASON_OF_GATE[failed_gate]
    failed_on_cell = failed_gate == Gate.USUAL_CELLS
    for code in set(faults[failed_on_cell].tolist()):
        reasons[failed_on_cell & (faults == code)] = predictor.summary.cell_limits.describe(code)
    if rows.malformed is not None:
        is_malformed = failed_gate == Gate.WELL_FORMED
        reasons[is_malformed] += ": " + rows.malformed[is_malformed]
    return reasons


def decide_all(
    predictor: Predictor, inputs: Inputs, index: pd.Index, max_error: float, coverage: float
) -> tuple[pd.DataFrame, np.ndarray]:
    """The table of `VBClassifier.decide` on this index, and the probabilities [N, C]."""
    batch = Batch(predictor, checked_max_error(max_error), coverage)
    frames = []
    probs = []
    for where, _, verdicts in batch.decide(inputs):
        frames.append(_as_frame(predictor.task, verdicts, index[where]))
        probs.append(verdicts.probs)
    batch.finish()
    return frames[0] if len(frames) == 1 else pd.concat(frames), np.concatenate(probs)


def _as_frame(task: Task, verdicts: Verdicts, index: pd.Index) -> pd.DataFrame:
    columns = {
        "label": task.values(verdicts.decisions),
        "confidence": verdicts.confidence,
        "set": task.listed(verdicts.sets),
        "ood_score": verdicts.ood_score,
        "ood": verdicts.ood,
        "accept": verdicts.accept,
        "reason": verdicts.reason,
    }
    return pd.DataFrame(columns, index)


def probability_columns(task: Task) -> list[str]:
    """The headers under which a table of answers gives each class's probability."""
    return [f"p_{name}" for name in task.names]


def warn_if_nothing_can_be_accepted(predictor: Predictor, policy: Policy, max_error: float) -> None:
    lacks_bound = policy.levels[:-1].isneginf().tolist()
    if not any(lacks_bound):
        return
    subgroups, accept = predictor.schema.subgroups, predictor.steps.accept
    shortfall = (
        f"do not show an error rate within {max_error:g}, which takes {rows_without_mistake(max_error):,} "
        "rows even without a mistake; allow more errors, or label more rows"
    )
    if subgroups is not None:
        names = listing(compress(subgroups.names, lacks_bound), 5)
        warn(f"no row of {names} can be accepted: the conformal rows there {shortfall}")
    elif len(accept.losses):
        passing = int(accept.passing_rows(Policy(policy.ood_threshold, policy.floors)).sum())
        warn(f"no row can be accepted: the {passing:,} conformal rows that pass the gates {shortfall}")
    else:
        warn(
            "no row can be accepted, because this run has no error bound: give it new labelled rows, "
            "with recalibrate or pyro-vbc calibrate"
        )
