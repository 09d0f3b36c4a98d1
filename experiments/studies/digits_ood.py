"""The default OOD score on scikit-learn's digits as a table: unseen classes, the wrong unit, and noise."""

from pathlib import Path

import numpy as np
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from pyro_vbc.stats.metrics import detection_metrics

RESULTS = RESULTS_FOLDER / "digits-ood.json"


def aurocs() -> dict[str, float]:
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

    def auroc(model: VBClassifier, familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
        return detection_metrics(model.ood_score(familiar), model.ood_score(unfamiliar))["auroc"]

    found = {}
    for unseen in ((0, 1, 2), (3, 4, 5), (7, 8, 9)):
        kept, new = ~np.isin(y_train, unseen), np.isin(y_test, unseen)
        model = VBClassifier().fit(x_train[kept], y_train[kept])
        found[f"Classes {unseen[0]} to {unseen[-1]} held out"] = auroc(model, x_test[~new], x_test[new])
    model, noise = VBClassifier().fit(x_train, y_train), np.random.default_rng(0).uniform(0, 16, x_test.shape)
    odd = {"Inputs times 10": x_test * 10, "Uniform noise": noise}
    return found | {name: auroc(model, x_test, rows) for name, rows in odd.items()}


def main(results: Path = RESULTS) -> None:
    """
    Args:
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    print(means(run_missing({"digits/auroc": aurocs}, results)).T.round(4))
