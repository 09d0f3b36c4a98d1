"""The noisy likelihood beside the categorical one: on wrong labels, on raters' answers and on clean labels.

Dawid and Skene's method needs crowd-kit, from the `peers` extra.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from studies.tables import split

RESULTS = RESULTS_FOLDER / "noise.json"
NOISE_RATE = 0.35
RATERS_ERRORS = np.array([0.05, 0.1, 0.5, 0.6, 0.7, 0.7])
LIKELIHOODS = ("noisy", "categorical")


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


def six_raters(method: str, path: Path | None, seed: int) -> dict[str, float]:
    """Each row has one answer, and a wrong one names the next class. No path means the digits."""
    parts = (
        split(path, seed, False)
        if path
        else train_test_split(*load_digits(return_X_y=True), random_state=seed)
    )
    x_train, x_test, truth, y_test = parts
    rng = np.random.default_rng(seed)
    raters = rng.integers(len(RATERS_ERRORS), size=len(truth))
    is_wrong = rng.random(len(truth)) < RATERS_ERRORS[raters]
    given = truth if method == "clean" else (truth + is_wrong) % (truth.max() + 1)
    model = VBClassifier(
        likelihood="noisy" if method == "noisy" else "categorical", random_state=seed, device="cpu"
    )
    if method != "noisy":
        return {"accuracy": model.fit(x_train, given).score(x_test, y_test)}
    model.fit(x_train, given, raters=raters)
    found = [1 - np.diag(model.rater_confusion_[rater]).mean() for rater in range(len(RATERS_ERRORS))]
    gaps = np.abs(found - pd.Series(is_wrong).groupby(raters).mean())
    return {"accuracy": model.score(x_test, y_test), "mean_gap": gaps.mean(), "largest_gap": gaps.max()}


def music(method: str, folder: Path, seed: int) -> dict[str, float]:
    """Under the categorical likelihood, each song gets its majority vote, or Dawid and Skene's class."""
    answers = pd.read_csv(folder / "answers.csv").merge(pd.read_csv(folder / "songs.csv"), on="song")
    test = pd.read_csv(folder / "test.csv")
    features = [name for name in test if name.startswith("feature")]
    model = VBClassifier(
        likelihood="noisy" if method == "noisy" else "categorical", random_state=seed, device="cpu"
    )
    found = {}
    if method == "dawid-skene":
        from crowdkit.aggregation import DawidSkene

        genres = DawidSkene().fit_predict(
            answers[["song", "rater", "genre"]].set_axis(["task", "worker", "label"], axis=1)
        )
        songs = answers.drop_duplicates("song").set_index("song")
        model.fit(songs[features], genres[songs.index])
        found["inferred"] = np.mean(genres[songs.index] == songs["true_genre"])
    else:
        model.fit(answers[features], answers["genre"], raters=answers["rater"], groups=answers["song"])
    if method == "noisy":
        is_right = pd.Series(model.inferred_labels_ == answers["true_genre"])
        found["inferred"] = is_right.groupby(answers["song"]).mean().mean()
    return found | {"accuracy": model.score(test[features], test.iloc[:, -1])}


def clean(likelihood: str, path: Path, seed: int, has_more_columns: bool = False) -> dict[str, float]:
    """The splits are those of the table study. The further columns are made up, and say nothing."""
    x_train, x_test, y_train, y_test = split(path, seed, False)
    if has_more_columns:
        rng = np.random.default_rng(seed)
        hours = pd.date_range("2024-01-01", "2025-01-01", freq="h")
        x_train, x_test = (
            x.assign(minutes=rng.exponential(5, len(x)), sent=rng.choice(hours, len(x)))
            for x in (x_train, x_test)
        )
    model = VBClassifier(likelihood=likelihood, random_state=seed, device="cpu").fit(x_train, y_train)
    return {"accuracy": model.score(x_test, y_test)}


def main(data: Path, seeds: int = 3, only: tuple[str, ...] = (), results: Path = RESULTS) -> None:
    """
    Args:
        data: The folder that holds tables/, text/ and music_raters/.
        seeds: Runs of each method, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    sms = data / "text" / "sms_spam.csv"
    jobs = {}
    for seed in range(seeds):
        for method in (*LIKELIHOODS, "dawid-skene"):
            jobs[f"music/{method}/{seed}"] = partial(music, method, data / "music_raters", seed)
        for method in (*LIKELIHOODS, "clean"):
            for name, path in {"digits": None, "segment": data / "tables" / "segment.csv"}.items():
                jobs[f"six raters {name}/{method}/{seed}"] = partial(six_raters, method, path, seed)
        for likelihood in LIKELIHOODS:
            for noise in ("next", "any", "clean"):
                jobs[f"digits {noise}/{likelihood}/{seed}"] = partial(digits, likelihood, noise, seed)
            for path in (*sorted((data / "tables").glob("*.csv")), sms):
                jobs[f"clean {path.stem}/{likelihood}/{seed}"] = partial(clean, likelihood, path, seed)
            jobs[f"clean mixed/{likelihood}/{seed}"] = partial(clean, likelihood, sms, seed, True)
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())
