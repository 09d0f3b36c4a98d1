"""Several fitted classifiers in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from pyro_vbc.calibration.fresh_rows import fresh_rows
from pyro_vbc.errors import InputError
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.evaluation import measure
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import in_float32

_COLUMNS = (
    "accuracy",
    "p_at_1",
    "micro_f1",
    "macro_f1",
    "nll",
    "joint_nll",
    "ece",
    "raw_ece",
    "brier",
    "coverage_90",
    "set_size_90",
    "temperature",
    "ranked_probability_score",
)


@in_float32()
def compare(fits: Mapping[Any, VBClassifier], X: Any, y: Any = None, ood: Any = None) -> pd.DataFrame:
    """Measure several fitted classifiers on the same held-out rows.

    Parameters
    ----------
    fits : dict
        From a name to a fitted `VBClassifier`.
    X : table, array, texts or images
        Held-out rows. A row that any of the classifiers was trained on is left out, with a warning.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        The true labels. A Dataset of (input, label) pairs needs no y.
    ood : table, array, texts or images, default=None
        Unfamiliar inputs, which the OOD score should tell apart from X.

    Returns
    -------
    DataFrame
        A row for each name in `fits`, with those of these columns that suit the task:

        - `accuracy`, `p_at_1` (precision at 1), `micro_f1` and `macro_f1`.
        - `nll`, `joint_nll` (of whole label sets) and `brier`.
        - `ece` and `raw_ece`: the expected calibration error after and before calibration.
        - `coverage_90` and `set_size_90`: of the prediction sets at a coverage of 90%.
        - `temperature`.
        - `ranked_probability_score`, if the classes have an order.
        - `accuracy_diff` and `nll_diff`, or `joint_nll_diff`: the difference from the first classifier. Each
          has a column such as `nll_diff_se` with its standard error, from the differences of single rows.
        - With `ood`: `ood_auroc`, and `ood_flagged`, the share of the unfamiliar inputs that are flagged.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import train_test_split
    >>> from pyro_vbc import VBClassifier, compare
    >>> X_train, X_test, y_train, y_test = train_test_split(*load_iris(return_X_y=True), random_state=0)
    >>> lvvc = VBClassifier(epochs=5, members=2).fit(X_train, y_train)
    >>> fvvc = lvvc.swap(X_train, y_train, guide="fvvc", epochs=2)
    >>> table = compare({"lvvc": lvvc, "fvvc": fvvc}, X_test, y_test, ood=10 * X_test)
    >>> list(table.index)
    ['lvvc', 'fvvc']
    >>> table[["accuracy", "ece", "ood_auroc"]].shape
    (2, 3)
    """
    if not isinstance(fits, Mapping) or not all(isinstance(fit, VBClassifier) for fit in fits.values()):
        raise InputError("fits must be a dict from a name to a fitted VBClassifier")
    for classifier in fits.values():
        check_is_fitted(classifier)
    predictors = [classifier._predictor for classifier in fits.values()]
    table = {}
    baseline: dict[str, np.ndarray] = {}
    for name, classifier in fits.items():
        # All classifiers are measured on the same rows, which none of them was trained on.
        examples = fresh_rows(predictors, classifier._examples(X, y))
        evaluation = measure.evaluate(classifier._predictor, examples)
        figures = {column: evaluation.figures[column] for column in _COLUMNS if column in evaluation.figures}
        if ood is not None:
            unfamiliar = measure.predict(classifier._predictor, classifier._rows(ood))
            detection = measure.detection_figures(evaluation.prediction, unfamiliar)
            figures["ood_auroc"] = detection["auroc"]
            figures["ood_flagged"] = detection["flagged"]
        by_row = _by_row(classifier._predictor.task, evaluation)
        baseline = baseline or by_row
        table[name] = figures | _paired_differences(by_row, baseline)
    return pd.DataFrame.from_dict(table, orient="index")


def _by_row(task: Task, evaluation: measure.Evaluation) -> dict[str, np.ndarray]:
    """The values [N] whose means are the accuracy and the NLL."""
    assert evaluation.prediction.log_likelihood is not None
    accuracy = {"accuracy": 1 - evaluation.loss} if task.is_multiclass else {}
    return accuracy | {task.nll: -evaluation.prediction.log_likelihood.astype(float)}


def _paired_differences(by_row: dict[str, np.ndarray], baseline: dict[str, np.ndarray]) -> dict[str, float]:
    figures = {}
    for name, values in by_row.items():
        differences = pd.Series(values - baseline[name])
        figures[f"{name}_diff"] = differences.mean()
        figures[f"{name}_diff_se"] = differences.sem()
    return figures
