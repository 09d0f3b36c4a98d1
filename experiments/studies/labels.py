"""The ordinal likelihood, beside the categorical one. CatBoost needs the `peers` extra."""

from functools import partial
from pathlib import Path

import numpy as np
from runner import RESULTS_FOLDER, means, run_missing

from pyro_vbc import VBClassifier
from pyro_vbc.stats.metrics import ordinal_metrics
from studies.tables import catboost, split

RESULTS = RESULTS_FOLDER / "labels.json"
ORDERS = {"wine_quality": None, "eucalyptus": ["none", "low", "average", "good", "best"]}


def ordered(method: str, path: Path, seed: int) -> dict[str, float]:
    """The splits are those of the table study, which numbers the classes in sorted order."""
    x_train, x_test, y_train, y_test = split(path, seed, method == "catboost")
    names = ORDERS[path.stem]
    ranks = [names.index(name) for name in sorted(names)] if names else list(range(y_train.max() + 1))
    if method == "catboost":
        model = catboost(x_train, y_train, seed)
    else:
        model = VBClassifier(likelihood=method, order=np.argsort(ranks), random_state=seed, device="cpu")
        model.fit(x_train, y_train)
    return ordinal_metrics(model.predict_proba(x_test), y_test, ranks)


def main(data: Path, seeds: int = 3, only: tuple[str, ...] = (), results: Path = RESULTS) -> None:
    """
    Args:
        data: The folder that holds tables/.
        seeds: Runs of each method, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    jobs = {}
    for seed in range(seeds):
        for name in ORDERS:
            for method in ("ordinal", "categorical", "catboost"):
                jobs[f"{name}/{method}/{seed}"] = partial(
                    ordered, method, data / "tables" / f"{name}.csv", seed
                )
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())
