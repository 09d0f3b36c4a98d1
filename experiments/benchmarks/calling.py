"""Default models of one mixed table, called on the CPU as a service or a script calls them."""

import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import Jobs
from pyro_vbc import VBClassifier


def made_up_table(rows: int) -> pd.DataFrame:
    """Six numbers and eight categories, all of which bear on `target`."""
    rng = np.random.default_rng(0)
    numbers, codes = rng.normal(size=(rows, 6)), rng.integers([2, 5, 6, 7, 8, 14, 16, 41], size=(rows, 8))
    columns = {f"number{i}": own for i, own in enumerate(numbers.T)}
    columns |= {f"category{i}": np.char.add("level", own.astype(str)) for i, own in enumerate(codes.T)}
    signal = numbers.sum(1) + np.sin(codes).sum(1) + rng.logistic(size=rows)
    return pd.DataFrame(columns | {"target": signal > 0})


@cache
def fitted(table: Path | None, rows: int) -> tuple[pd.DataFrame, VBClassifier, Any]:
    """The table, our model of its first rows, and CatBoost's if that is installed."""
    x = pd.read_csv(table) if table else made_up_table(max(rows, 20_000))
    y, text = pd.factorize(x.pop("target"))[0], list(x.select_dtypes(exclude=["number", "bool"]))
    x, trees = x.fillna(dict.fromkeys(text, "(empty)")), None  # CatBoost refuses an empty category
    if find_spec("catboost"):
        from catboost import CatBoostClassifier

        trees = CatBoostClassifier(cat_features=text, verbose=0, allow_writing_files=False)
        trees.fit(x[:rows], y[:rows])
    return x, VBClassifier(device="cpu").fit(x[:rows], y[:rows]), trees


def calling_jobs(x: pd.DataFrame, model: VBClassifier, trees: Any, calls: int) -> Jobs:
    """`predict_proba` of the same rows, so many times. Text is as pandas reads it, or already categories."""
    coded = x.astype(dict.fromkeys(x.select_dtypes(exclude=["number", "bool"]), "category"))
    models = {"CatBoost": trees, "pyro-vbc": model}
    return {
        name + kind: partial(_repeat, own.predict_proba, rows, calls)
        for kind, rows in (("", x), (", category dtype", coded))
        for name, own in models.items()
        if own is not None
    }


def deciding_jobs(x: pd.DataFrame, model: VBClassifier, calls: int) -> Jobs:
    return {name: partial(_repeat, getattr(model, name), x, calls) for name in ("predict_proba", "decide")}


def _repeat(method: Callable[[pd.DataFrame], object], rows: pd.DataFrame, calls: int) -> None:
    for _ in range(calls):
        method(rows)


def command_jobs(x: pd.DataFrame, model: VBClassifier, folder: Path) -> Jobs:
    """Each is a new process."""
    model.save(run := folder / "run")
    x.to_csv(rows := folder / "rows.csv", index=False)
    commands: dict[str, list[Any]] = {
        "import torch": ["-c", "import torch"],
        "pyro-vbc predict": ["-m", "pyro_vbc", "predict", run, rows, "--device", "cpu"],
    }
    return {
        name: partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)
        for name, words in commands.items()
    }
