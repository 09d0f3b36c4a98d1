"""Several fitted classifiers in one table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from pyro_vbc.errors import InputError
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.evaluation import measure
from pyro_vbc.fit.fresh_rows import fresh_rows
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
        table[name] = figures
    return pd.DataFrame.from_dict(table, orient="index")
