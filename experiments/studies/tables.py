"""Default settings beside CatBoost and LightGBM, on a folder of tables. It needs the `peers` extra.

Each CSV file has its label in `target`. Classes under 10 rows are dropped, and the rest is split 70:30 by
class, with at most 8,000 training rows. Every method gets one thread, and is timed in CPU seconds.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from baselines.point import cross_entropy_settings
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from pyro_vbc.stats.metrics import detection_metrics

MOST_ROWS = 8000
RESULTS = RESULTS_FOLDER / "tables.json"


def catboost(x: pd.DataFrame, y: np.ndarray, seed: int) -> Any:
    from catboost import CatBoostClassifier

    categories = list(x.select_dtypes("category"))
    model = CatBoostClassifier(
        cat_features=categories, random_seed=seed, thread_count=1, verbose=0, allow_writing_files=False
    )
    return model.fit(x, y)


def lightgbm(x: pd.DataFrame, y: np.ndarray, seed: int) -> Any:
    """It stops early on 15% of the training rows."""
    from lightgbm import LGBMClassifier, early_stopping

    x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.15, stratify=y, random_state=seed)
    model = LGBMClassifier(n_estimators=2000, learning_rate=0.05, n_jobs=1, random_state=seed, verbose=-1)
    return model.fit(
        x_train, y_train, eval_X=x_val, eval_y=y_val, callbacks=[early_stopping(50, verbose=False)]
    )


def ours(share: float = 1.0, **settings: Any) -> Callable[[pd.DataFrame, np.ndarray, int], Any]:
    def fit(x: pd.DataFrame, y: np.ndarray, seed: int) -> Any:
        # Evenly spaced through the rows in the order of their class, so that each class keeps its share.
        rows = np.sort(y.argsort(kind="stable")[:: round(1 / share)])
        return VBClassifier(random_state=seed, device="cpu", **settings).fit(x.iloc[rows], y[rows])

    return fit


METHODS = {
    "catboost": catboost,
    "lightgbm": lightgbm,
    "ours": ours(),
    "one-member": ours(members=1),
    "no-latent": ours(**cross_entropy_settings()),
    "tenth": ours(share=0.1),
}


def split(path: Path, seed: int, for_trees: bool) -> list[Any]:
    """The trees get text as categories, with empty cells as one more."""
    table = pd.read_csv(path)
    table = table[table.groupby("target")["target"].transform("size") >= 10]
    x, y = table.drop(columns="target"), pd.factorize(table["target"], sort=True)[0]
    if for_trees:
        text = x.select_dtypes(exclude=["number", "bool"])
        x = x.assign(**{name: cells.fillna("(empty)").astype("category") for name, cells in text.items()})
        x.columns = pd.Index([f"x{i}" for i in range(x.shape[1])])
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    return [x_train[:MOST_ROWS], x_test, y_train[:MOST_ROWS], y_test]


def measure(method: str, path: Path, seed: int) -> dict[str, float]:
    x_train, x_test, y_train, y_test = split(path, seed, method in ("catboost", "lightgbm"))
    start = time.process_time()
    model = METHODS[method](x_train, y_train, seed)
    found = {"seconds": time.process_time() - start}
    if method != "tenth":
        probs = model.predict_proba(x_test).astype(float)
        found["nll"] = log_loss(y_test, probs / probs.sum(1, keepdims=True))
        found["accuracy"] = (probs.argmax(1) == y_test).mean()
    if method in ("ours", "tenth"):
        rng = np.random.default_rng(seed)
        shuffled = pd.DataFrame(
            {name: cells.array[rng.permutation(len(cells))] for name, cells in x_test.items()}
        )
        familiar, odd = model.uncertainty(x_test), model.uncertainty(shuffled)
        found["epistemic"] = familiar["epistemic"].mean()
        for part in ("epistemic", "total"):
            found[f"auroc_{part}"] = detection_metrics(familiar[part].to_numpy(), odd[part].to_numpy())[
                "auroc"
            ]
    if method == "ours":
        found["coverage_90"] = model.predict_set(x_test)[np.arange(len(y_test)), y_test].mean()
    return found


def summary(runs: dict[str, dict[str, float]]) -> pd.DataFrame:
    """The score is the geometric mean over the tables of (NLL + 0.02) / (CatBoost's NLL + 0.02).

    Without CatBoost's runs there is no score, and the mean NLL takes its place.
    """
    each = means(runs).dropna(subset="nll")
    if "catboost" not in each.index:
        return each[["nll", "accuracy", "seconds"]].groupby(level=0).mean()
    ratios = (each["nll"] + 0.02).div(each.loc["catboost", "nll"] + 0.02, level=1)
    return pd.DataFrame(
        {
            "score": ratios.map(np.log).groupby(level=0).mean().map(np.exp),
            "ahead": (ratios < 1).groupby(level=0).sum(),
            **each[["accuracy", "seconds"]].groupby(level=0).mean(),
        }
    )


def main(
    data: Path, methods: tuple[str, ...] = tuple(METHODS), splits: int = 3, results: Path = RESULTS
) -> None:
    """
    Args:
        data: A folder of CSV files.
        methods: "tenth" is "ours" on a tenth of the training rows.
        splits: Splits of each table, with the seeds 0, 1 and so on.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    jobs = {
        f"{method}/{path.stem}/{seed}": partial(measure, method, path, seed)
        for seed in range(splits)
        for path in sorted(data.glob("*.csv"))
        for method in methods
    }
    print(summary(run_missing(jobs, results)).round(4))
