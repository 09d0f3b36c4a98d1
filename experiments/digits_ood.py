"""The default OOD score on scikit-learn's digits as a table: unseen classes, the wrong unit, and noise."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from pyro_vbc.analysis.metrics import detection_metrics


def main() -> None:
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

    def auroc(model: VBClassifier, familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
        return detection_metrics(model.ood_score(familiar), model.ood_score(unfamiliar))["auroc"]

    found = []
    for unseen in ((0, 1, 2), (3, 4, 5), (7, 8, 9)):
        kept, new = ~np.isin(y_train, unseen), np.isin(y_test, unseen)
        found.append(auroc(VBClassifier().fit(x_train[kept], y_train[kept]), x_test[~new], x_test[new]))
        print(f"classes {unseen} held out: {found[-1]:.4f}")
    print(f"mean: {np.mean(found):.4f}")
    model = VBClassifier().fit(x_train, y_train)
    print(f"inputs times 10: {auroc(model, x_test, x_test * 10):.4f}")
    print(f"uniform noise: {auroc(model, x_test, np.random.default_rng(0).uniform(0, 16, x_test.shape)):.4f}")


if __name__ == "__main__":
    main()
