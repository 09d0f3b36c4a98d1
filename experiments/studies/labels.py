"""The ordinal and the noisy likelihoods, beside the categorical one. CatBoost needs the `peers` extra."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from pyro_vbc.stats.metrics import ordinal_metrics
from studies.tables import catboost, split

RESULTS = RESULTS_FOLDER / "labels.json"
NOISE_RATE = 0.35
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


def digits(likelihood: str, noise: str, seed: int) -> dict[str, float]:
    """A wrong label is the next digit, or any other digit. The test labels are all right."""
    x_train, x_test, truth, y_test = train_test_split(*load_digits(return_X_y=True), random_state=seed)
    rng = np.random.default_rng(seed)
    shifts: Any = {"clean": 0, "next": 1, "any": rng.integers(1, 10, len(truth))}[noise]
    given = (truth + shifts * (rng.random(len(truth)) < NOISE_RATE)) % 10
    model = VBClassifier(likelihood=likelihood, random_state=seed, device="cpu").fit(x_train, given)
    found = {"accuracy": model.score(x_test, y_test), "true_rate": np.mean(given != truth)}
    if likelihood == "noisy":
        found["rate"] = 1 - np.diag(model.rater_confusion_["all"]).mean()
        found["inferred"] = np.mean(model.inferred_labels_ == truth)
    return found


def music(likelihood: str, folder: Path, seed: int) -> dict[str, float]:
    """Under the categorical likelihood, each song gets its majority vote."""
    answers = pd.read_csv(folder / "answers.csv").merge(pd.read_csv(folder / "songs.csv"), on="song")
    test = pd.read_csv(folder / "test.csv")
    features = [name for name in test if name.startswith("feature")]
    model = VBClassifier(likelihood=likelihood, random_state=seed, device="cpu")
    model.fit(answers[features], answers["genre"], raters=answers["rater"], groups=answers["song"])
    found = {"accuracy": model.score(test[features], test.iloc[:, -1])}
    if likelihood == "noisy":
        is_right = pd.Series(model.inferred_labels_ == answers["true_genre"])
        found["inferred"] = is_right.groupby(answers["song"]).mean().mean()
    return found


def main(data: Path, seeds: int = 3, only: tuple[str, ...] = (), results: Path = RESULTS) -> None:
    """
    Args:
        data: The folder that holds tables/ and music_raters/.
        seeds: Runs of each method, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    jobs = {}
    for seed in range(seeds):
        for likelihood in ("noisy", "categorical"):
            jobs[f"music/{likelihood}/{seed}"] = partial(music, likelihood, data / "music_raters", seed)
            for noise in ("next", "any", "clean"):
                jobs[f"digits {noise}/{likelihood}/{seed}"] = partial(digits, likelihood, noise, seed)
        for name in ORDERS:
            for method in ("ordinal", "categorical", "catboost"):
                jobs[f"{name}/{method}/{seed}"] = partial(
                    ordered, method, data / "tables" / f"{name}.csv", seed
                )
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())
