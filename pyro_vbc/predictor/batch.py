"""Decides a batch of new rows. The estimator, the command line and the MLflow model all do it here."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.malformed import encode_despite_faults
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, warn_of_missing_cells
from pyro_vbc.errors import warn
from pyro_vbc.predictor.batch_gates import within_bound, within_capacity
from pyro_vbc.predictor.drift_check import LEAST_ROWS, DriftCheck
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.shortfall import warn_if_nothing_can_be_accepted
from pyro_vbc.predictor.terms import Terms
from pyro_vbc.predictor.verdicts import Outcomes, Verdicts, judge
from pyro_vbc.tasks.base import Task


class Batch:
    """Rows that are decided on the same terms. They may come in several windows, each checked on its own."""

    def __init__(self, predictor: Predictor, terms: Terms) -> None:
        self.predictor = predictor
        self.terms = terms
        self.policy = predictor.policy(terms.coverage, terms.max_error, terms.costs)
        self.missing = Missing()
        self.problems: list[str] = []
        """What is wrong with each malformed row."""
        self.drifted_rows = 0
        self.drift_reasons: list[str] = []
        """What has moved in the first window that drifted."""
        self.withdrawn = 0
        """How many rows lost their acceptance to drift."""
        if terms.max_error is not None:
            warn_if_nothing_can_be_accepted(predictor, self.policy, terms.max_error)

    def decide(self, pieces: Sequence[Inputs], groups: np.ndarray | None = None) -> tuple[Rows, Verdicts]:
        """The encoded rows and the verdicts of one window, which is all the pieces in order."""
        predictor, terms = self.predictor, self.terms
        encoded = [self._encoded(inputs) for inputs in pieces]
        rows = Rows.joined(encoded)
        subgroups = np.concatenate([predictor.schema.subgroups_of(piece) for piece in encoded])
        is_checked = terms.check_batch and len(rows) >= LEAST_ROWS
        outcomes = Outcomes.joined([Outcomes.predicted(predictor, piece, is_checked) for piece in encoded])
        self.problems += filter(None, outcomes.problems)
        verdicts = judge(predictor, self.policy, outcomes, subgroups)
        if terms.capacity is not None:
            verdicts = within_capacity(verdicts, outcomes.has_usual_cells, terms.capacity)
        if is_checked:
            verdicts = self._checked(DriftCheck(predictor, rows, outcomes, groups), verdicts)
        return rows, verdicts

    def finish(self) -> None:
        """Warns of malformed rows, of missing cells and of drift."""
        if self.problems:
            counted = "1 row is" if len(self.problems) == 1 else f"{len(self.problems):,} rows are"
            warn(f"{counted} malformed, and not accepted; the first, because {self.problems[0]}")
        warn_of_missing_cells(self.missing)
        if self.drifted_rows:
            effect = f". So {self.withdrawn:,} more rows go to people" if self.withdrawn else ""
            warn(
                f"these {self.drifted_rows:,} rows have drifted, so the error bound and the sets may not "
                f"hold for them: {'; '.join(self.drift_reasons)}{effect}"
            )

    def _encoded(self, inputs: Inputs) -> Rows:
        # If no output says which rows are accepted, a malformed row is an error.
        if self.terms.accepts_rows:
            return encode_despite_faults(self.predictor.schema, inputs, self.missing)
        return self.predictor.schema.encode(inputs, self.missing)

    def _checked(self, check: DriftCheck, verdicts: Verdicts) -> Verdicts:
        finding = check.run()
        if finding.reasons:
            self.drifted_rows += len(check.rows)
            self.drift_reasons = self.drift_reasons or finding.reasons
        if self.terms.max_error is None:
            return verdicts
        checked = within_bound(self.predictor, self.policy, self.terms.max_error, verdicts, finding)
        self.withdrawn += int(verdicts.accept.sum() - checked.accept.sum())
        return checked


def decide_all(
    predictor: Predictor, inputs: Inputs, index: pd.Index, terms: Terms
) -> tuple[pd.DataFrame, np.ndarray]:
    """The table of `VBClassifier.decide` on this index, and the probabilities [N, C]."""
    batch = Batch(predictor, terms)
    _, verdicts = batch.decide([inputs])
    batch.finish()
    columns = {
        "label": predictor.task.values(verdicts.decisions),
        "confidence": verdicts.confidence,
        "set": predictor.task.listed(verdicts.sets),
        "ood_score": verdicts.ood_score,
        "ood": verdicts.ood,
        "accept": verdicts.accept,
        "reason": verdicts.reason,
        "expected_cost": verdicts.expected_cost,
    }
    return pd.DataFrame(columns, index), verdicts.probs


def probability_columns(task: Task) -> list[str]:
    """The headers under which a table of answers gives each class's probability."""
    return [f"p_{name}" for name in task.names]
