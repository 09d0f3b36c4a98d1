"""Whether the promises hold on the rows that matter. It needs the `peers` extra.

The tables and their splits are those of tables.py. Every fit has the default settings.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from studies.tables import lightgbm, ours, split

RESULTS = RESULTS_FOLDER / "promises.json"
LOPSIDED = ("mammography", "page_blocks", "telco_churn")
Figures = dict[str, float]


def on_table(path: Path, seed: int) -> Figures:
    x_train, x, y_train, y = split(path, seed, for_trees=False)
    model = ours()(x_train, y_train, seed)
    sets, wrong = model.predict_set(x), model.predict(x) != y
    found = {f"coverage {c}": sets[y == c, c].mean() for c in np.flatnonzero(np.bincount(y_train) >= 40)}
    found["set_size"] = sets.sum(1).mean()
    if path.stem in LOPSIDED:
        found["crepes_set_size"] = crepes_set_size(path, seed)
    if path.stem == "telco_churn":
        new = (x["tenure"] <= 6).to_numpy()
        for name, batch in (("new", new), ("random", np.random.default_rng(seed).permutation(new))):
            drift = model.drift(x[batch])
            found |= {f"{name}_drifted": drift["drifted"], f"{name}_expected": drift["expected_accuracy"]}
            found[f"{name}_accuracy"] = 1 - wrong[batch].mean()
    return found


def crepes_set_size(path: Path, seed: int) -> float:
    """Class-conditional sets around LightGBM, which leaves a quarter of the same rows to calibrate on."""
    from crepes import WrapClassifier

    x_train, x, y_train, _ = split(path, seed, for_trees=True)
    x_fit, x_held, y_fit, y_held = train_test_split(x_train, y_train, stratify=y_train, random_state=seed)
    wrapped = WrapClassifier(lightgbm(x_fit, y_fit, seed))
    wrapped.calibrate(x_held, y_held, class_cond=True, seed=seed)
    return float(wrapped.predict_set(x, confidence=0.9, labels=False).sum(1).clip(1).mean())


def repeated_rows(data: Path, seed: int) -> Figures:
    """Each training row of `credit_g` five times. The test rows are fresh."""
    x_train, x, y_train, y = split(data / "credit_g.csv", seed, for_trees=False)
    rows = np.random.default_rng(seed).permutation(np.arange(len(y_train)).repeat(5))
    model = ours()(x_train.iloc[rows], y_train[rows], seed)
    return {
        "coverage": model.predict_set(x)[np.arange(len(y)), y].mean(),
    }


def rare_classes(seed: int, **settings: Any) -> Figures:
    """1,000 rows of 200 classes with Zipf's frequencies, each a Gaussian blob in 20 dimensions."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, 201)
    y = rng.choice(200, 6000, p=shares / shares.sum())
    x = rng.normal(size=(200, 20))[y] + rng.normal(size=(6000, 20))
    model = VBClassifier(random_state=seed, device="cpu", **settings).fit(x[:1000], y[:1000])
    known = 1000 + np.flatnonzero(np.isin(y[1000:], model.classes_))
    sets = model.predict_set(x[known])
    return {
        "coverage": sets[np.arange(len(known)), model.classes_.searchsorted(y[known])].mean(),
        "set_size": sets.sum(1).mean(),
    }


def flipped_labels(data: Path, seed: int) -> Figures:
    """A tenth of `segment`'s training labels become another class."""
    x, _, y, _ = split(data / "segment.csv", seed, for_trees=False)
    rng, classes = np.random.default_rng(seed), y.max() + 1
    flipped = rng.permutation(len(y)) < len(y) // 10
    model = ours()(x, (y + flipped * rng.integers(1, classes, len(y))) % classes, seed)
    return {"found": flipped[model.label_quality_.argsort()[: flipped.sum()]].mean()}


def main(data: Path, only: tuple[str, ...] = (), splits: int = 10, results: Path = RESULTS) -> None:
    """
    Args:
        data: The folder of tables.
        only: Run just these tables and cases, by the names in the output.
        splits: Splits of each, with the seeds 0, 1 and so on.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    cases: dict[str, Callable[[int], Figures]] = {
        "case/repeated": partial(repeated_rows, data),
        "case/zipf": rare_classes,
        "case/zipf-split": partial(rare_classes, conformal_size=0.2),
        "case/flipped": partial(flipped_labels, data),
    }
    cases |= {f"table/{path.stem}": partial(on_table, path) for path in sorted(data.glob("*.csv"))}
    chosen = {name: case for name, case in cases.items() if not only or name.split("/")[1] in only}
    jobs = {f"{name}/{seed}": partial(case, seed) for seed in range(splits) for name, case in chosen.items()}
    for name, figures in means(run_missing(jobs, results)).iterrows():
        print(name, figures.dropna().round(3).to_dict())
