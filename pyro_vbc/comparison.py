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
    *("accuracy", "p_at_1", "micro_f1", "macro_f1", "nll", "joint_nll"),
    *("ece", "raw_ece", "brier", "coverage_90", "set_size_90", "temperature"),
)


@in_float32()
def compare(fits: Mapping[Any, VBClassifier], X: Any, y: Any = None, ood: Any = None) -> pd.DataFrame:
    """One row of figures for each named classifier on the held-out X and y. `ood` is unfamiliar inputs."""
    if not isinstance(fits, Mapping) or not all(isinstance(fit, VBClassifier) for fit in fits.values()):
        raise InputError("fits must be a dict from a name to a fitted VBClassifier")
    for fit in fits.values():
        check_is_fitted(fit)
    # All are measured on the same rows, which none of them was trained on.
    predictors = [fit._predictor for fit in fits.values()]
    table = {}
    for name, fit in fits.items():
        found = measure.evaluate(fit._predictor, fresh_rows(predictors, fit._examples(X, y)))
        table[name] = {column: found.figures[column] for column in _COLUMNS if column in found.figures}
        if ood is not None:
            unfamiliar = measure.predict(fit._predictor, fit._rows(ood))
            figures = measure.detection_figures(found.prediction, unfamiliar)
            table[name] |= {"ood_auroc": figures["auroc"], "ood_flagged": figures["flagged"]}
    return pd.DataFrame.from_dict(table, orient="index")
