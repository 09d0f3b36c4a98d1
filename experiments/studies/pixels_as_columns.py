"""Default settings beside logistic regression and scikit-learn's MLP, on tables."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from runner import RESULTS_FOLDER, means, run_missing
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyro_vbc import VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.store.provenance import short_name

RESULTS = RESULTS_FOLDER / "columns.json"


def accuracy(model: Any, x: np.ndarray, y: np.ndarray, splits: Any) -> dict[str, float]:
    return {"accuracy": cross_val_score(model, x, y, cv=splits).mean()}


def main(images: str | None = None, results: Path = RESULTS) -> None:
    """
    Args:
        images: An image set with a test part, to be read as one column a pixel. Without it,
            scikit-learn's digits and breast cancer sets, by 5-fold cross-validation.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    sets = {
        name: (*getattr(datasets, f"load_{name}")(return_X_y=True), folds)
        for name in ("digits", "breast_cancer")
    }
    if images:
        train, test = read_for_training(images, ReadOptions())
        assert test is not None
        x = np.concatenate([np.asarray(part.inputs) for part in (train, test)]).astype(np.float32)
        y = np.concatenate([np.asarray(part.labels) for part in (train, test)])
        sets = {short_name(images): (x.reshape(len(x), -1), y, [np.split(np.arange(len(x)), [len(train)])])}
    methods = {
        "pyro-vbc": VBClassifier(),
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
        "MLPClassifier": make_pipeline(StandardScaler(), MLPClassifier(random_state=0)),
    }
    jobs = {
        f"{name}/{method}": partial(accuracy, model, *own)
        for name, own in sets.items()
        for method, model in methods.items()
    }
    print(means(run_missing(jobs, results)).round(4))
