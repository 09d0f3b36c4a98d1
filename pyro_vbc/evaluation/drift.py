"""The figures of `VBClassifier.drift`, for a batch of unlabelled rows."""

from typing import Any

import numpy as np

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import warn
from pyro_vbc.predictor.drift_check import DriftCheck
from pyro_vbc.predictor.predictor import Predictor

SHOWN_COLUMNS = 5


def drift(predictor: Predictor, rows: Rows, groups: np.ndarray | None = None) -> dict[str, Any]:
    """Compares the rows with the familiar rows, and returns the figures that docs/decisions.md lists.

    Rows that share a value of `groups` [N] count as one observation.
    """
    decisions, scores, flags, expected_error = predictor.outputs(
        rows,
        lambda batch: [batch.decisions, batch.ood_score, batch.ood, batch.expected_error],
        predictive=True,
    )
    check = DriftCheck(predictor)
    check.add(rows.source or rows, decisions, scores, groups)
    if not predictor.steps.drift.counts.numel():
        warn("this run holds no reference rows, so only its OOD score is checked: recalibrate it")
    reasons = check.reasons()
    return {
        "drifted": bool(reasons),
        "flagged": float(flags.mean()),
        "expected_accuracy": 1 - _expected_error(predictor, expected_error),
        "class_shares": dict(zip(predictor.task.classes, check.class_shares.tolist(), strict=True)),
        "columns": dict(list(check.column_effects()[0].items())[:SHOWN_COLUMNS]),
        "reasons": reasons,
        "rows": len(rows),
    }


def _expected_error(predictor: Predictor, expected_error: np.ndarray) -> float:
    """The mean of the rows' expected errors [N].

    If the probabilities are skewed by weights or uncalibrated, the expected errors are first mapped to the
    error rates that the conformal rows had.
    """
    config = predictor.config
    familiar = predictor.steps.drift
    skewed = config.class_weight is not None or len(predictor.labels.weights) or not config.calibrate
    if skewed and len(familiar.errors):
        from sklearn.isotonic import IsotonicRegression  # slow to import, and `predict` never needs it

        isotonic = IsotonicRegression(out_of_bounds="clip").fit(
            familiar.expected_errors.cpu(), familiar.errors.cpu()
        )
        expected_error = isotonic.predict(expected_error)
    return float(expected_error.mean(dtype=float))
