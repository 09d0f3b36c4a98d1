"""The figures of `VBClassifier.drift`, for a batch of unlabelled rows."""

from typing import Any

import numpy as np
import torch

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import warn
from pyro_vbc.predictor.drift_check import DriftCheck
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.verdicts import Outcomes

SHOWN_COLUMNS = 5


def drift(predictor: Predictor, rows: Rows, groups: np.ndarray | None = None) -> dict[str, Any]:
    """Compares the rows with the familiar rows, and returns the figures that docs/decisions.md lists.

    Rows that share a value of `groups` [N] count as one observation.
    """
    task = predictor.task
    outcomes = Outcomes.predicted(predictor, rows)
    finding = DriftCheck(predictor, rows.source or rows, outcomes, groups).run()
    if not predictor.steps.drift.counts.numel():
        warn("this run holds no reference rows, so only its OOD score is checked: recalibrate it")
    probs, decisions = torch.from_numpy(outcomes.probs), torch.from_numpy(outcomes.likeliest)
    expected_error = task.expected_error(probs, decisions).mean(1).numpy()
    class_shares = task.indicators(decisions).numpy().mean(0)
    return {
        "drifted": bool(finding.reasons),
        "flagged": float((outcomes.ood_score > float(predictor.steps.ood.threshold)).mean()),
        "expected_accuracy": 1 - _expected_error(predictor, expected_error),
        "class_shares": dict(zip(task.classes, class_shares.tolist(), strict=True)),
        "columns": dict(list(finding.column_effects.items())[:SHOWN_COLUMNS]),
        "reasons": finding.reasons,
        "rows": len(rows),
        "new_share": finding.new_share,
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
