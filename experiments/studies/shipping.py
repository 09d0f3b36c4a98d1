"""Whether explanations are right and quick, and whether the promises hold within subgroups.

It needs the `explain` extra. The tables and their splits are those of tables.py, apart from one case that
trains on all of adult's training rows. Every fit has the default settings.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from studies.tables import ours, split

RESULTS = RESULTS_FOLDER / "shipping.json"
EXPLAINED_ROWS = 20
MAX_ERROR = 0.02
Figures = dict[str, float]


def subgroups(data: Path, all_rows: bool, seed: int) -> Figures:
    """Each sex's coverage of each class, and its automation, with and without `subgroups`."""
    x_train, x, y_train, y = split(data / "adult.csv", seed, for_trees=False)
    if all_rows:
        table = pd.read_csv(data / "adult.csv")
        labels = pd.factorize(table.pop("target"), sort=True)[0]
        x_train, x, y_train, y = train_test_split(
            table, labels, test_size=0.3, stratify=labels, random_state=seed
        )
    found = {}
    for name, columns in (("without", []), ("with", ["sex"])):
        model = ours(subgroups=columns)(x_train, y_train, seed)
        sets, answers = model.predict_set(x), model.decide(x, MAX_ERROR)
        is_accepted, is_wrong = answers["accept"].to_numpy(), answers["label"].to_numpy() != y
        for sex in ("Female", "Male"):
            rows = (x["sex"] == sex).to_numpy()
            for label in (0, 1):
                found[f"{name} {sex} coverage {label}"] = sets[rows & (y == label), label].mean()
            found[f"{name} {sex} accepted"] = is_accepted[rows].mean()
            found[f"{name} {sex} error"] = (is_wrong & is_accepted)[rows].sum() / max(
                1, is_accepted[rows].sum()
            )
        found[f"{name} set_size"] = sets.sum(1).mean()
    return found


class _OnCodes:
    """`predict_proba` for shap's explainers, which need a matrix of numbers. A category is its code."""

    def __init__(self, model: VBClassifier) -> None:
        self.model = model
        self.fields = model._predictor.schema.fields  # type: ignore[attr-defined]
        self.names = [field.name for field in self.fields]

    def codes(self, x: pd.DataFrame) -> np.ndarray:
        return self.model._rows(x).take(slice(None)).numpy().astype(float)

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        columns = {}
        for field, values in zip(self.fields, matrix.T, strict=True):
            if field.kind == "category":
                columns[field.name] = pd.Categorical.from_codes(
                    np.nan_to_num(values, nan=-1).astype(int), field.levels
                )
            else:
                columns[field.name] = values + field.offset
        return self.model.predict_proba(pd.DataFrame(columns))


def explanations(path: Path, seed: int) -> Figures:
    """`explain` beside shap's exact explainer on the same background, and beside its default explainer."""
    import shap

    x_train, x_test, y_train, _ = split(path, seed, for_trees=False)
    model = ours()(x_train, y_train, seed)
    function = _OnCodes(model)
    x = x_test[:EXPLAINED_ROWS]
    codes = function.codes(x)

    def seconds_a_row(explain: Callable[[slice], object]) -> float:
        explain(slice(0, 1))  # numba compiles shap's loops at their first use
        start = time.process_time()
        explain(slice(None))
        return (time.process_time() - start) / len(x)

    default = shap.Explainer(function, function.codes(x_train), seed=seed)
    found = {
        "seconds": seconds_a_row(lambda rows: model.explain(x[rows])),
        "shap_seconds": seconds_a_row(lambda rows: default(codes[rows], silent=True)),
    }
    why = model.explain(x)
    values = why.values[:, [why.feature_names.index(name) for name in function.names]]
    background = model._predictor.summary.background.rows.numpy().astype(float)
    exact = shap.ExactExplainer(function, background)(codes, silent=True).values
    return found | {
        "columns": len(function.names),
        "sum_gap": np.abs(why.base_values + why.values.sum(1) - model.predict_proba(x)).max(),
        "largest_gap": np.abs(values - exact).max(),
        "mean_gap": np.abs(values - exact).mean(),
        "base_gap": np.abs(why.base_values[0] - model.predict_proba(x_train).mean(0)).max(),
        # shap's default takes 100 real training rows as its background.
        "correlation": np.corrcoef(values.ravel(), default(codes, silent=True).values.ravel())[0, 1],
    }


def main(data: Path, only: tuple[str, ...] = (), splits: int = 5, results: Path = RESULTS) -> None:
    """
    Args:
        data: The folder of tables.
        only: Run just `explain` or `subgroups`.
        splits: Splits for the subgroups, with the seeds 0, 1 and so on. Explanations take one split.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    jobs = {
        f"explain/{name}/0": partial(explanations, data / f"{name}.csv", 0)
        for name in ("phoneme", "diabetes", "adult")
    }
    for name, all_rows in (("8000-rows", False), ("all-rows", True)):
        jobs |= {
            f"subgroups/{name}/{seed}": partial(subgroups, data, all_rows, seed) for seed in range(splits)
        }
    chosen = {key: job for key, job in jobs.items() if not only or key.split("/")[0] in only}
    for name, figures in means(run_missing(chosen, results)).iterrows():
        print(name, figures.dropna().round(4).to_dict())
