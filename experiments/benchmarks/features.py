"""Every feature and interface beside its peer, on tables, in CPU time on one thread.

It needs the extras `peers`, `explain`, `onnx` and `mlflow`, and Unix. Each table has its label in `target`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
from runner import RESULTS_FOLDER, run_missing

from benchmarks import interfaces, methods
from benchmarks.contest import Contest, Pair
from benchmarks.timing import cpu_seconds

RESULTS = RESULTS_FOLDER / "features.json"
_BUDGET = 2.5
"""CPU seconds for the rounds of one timing."""
WHOLE = (0,)
"""The sizes of a feature that takes the table's own rows, or none."""


class Feature(NamedTuple):
    title: str
    peer: str
    jobs: Callable[[Contest, int], Pair]
    sizes: tuple[int, ...] = (1, 100_000)
    """The rows of a small and of a large call."""


FEATURES = [
    Feature("`fit`", "CatBoost", methods.fit, WHOLE),
    Feature("`swap` of the guide", "CatBoost's fit", methods.swap, WHOLE),
    Feature("`recalibrate`", "crepes around CatBoost", methods.recalibrate, WHOLE),
    Feature("`predict_proba`", "CatBoost", methods.predict_proba),
    Feature("`decide`", "CatBoost's `predict_proba`", methods.decide),
    Feature("`predict_set`", "crepes around CatBoost", methods.predict_set, (1, 20_000)),
    Feature("`uncertainty`", "CatBoost's virtual ensembles", methods.uncertainty, (1, 20_000)),
    Feature("`ood_score`", "An isolation forest", methods.ood_score, (1, 20_000)),
    Feature("`drift`", "Kolmogorov–Smirnov tests", methods.drift, (500, 20_000)),
    Feature("`explain`", "CatBoost's TreeSHAP", methods.explain, (1, 100)),
    Feature("`suggest`", "CatBoost's margins, and k-means", methods.suggest, (1000, 20_000)),
    Feature("`discover`", "An isolation forest, and HDBSCAN", methods.discover, (1000, 20_000)),
    Feature("A `Triage` round", "CatBoost's fit and prediction", methods.triage_round, (1000, 20_000)),
    Feature("`report`", "CatBoost's fit", methods.report, WHOLE),
    Feature("`load`", "CatBoost", methods.load, WHOLE),
    Feature("Start-up", "Importing CatBoost", interfaces.start_up, WHOLE),
    Feature("`pyro-vbc train`", "A script with CatBoost", interfaces.train_command, WHOLE),
    Feature("`pyro-vbc predict`", "A script with CatBoost", interfaces.predict_command, (100, 100_000)),
    Feature("ONNX, with the gates", "CatBoost's ONNX file", interfaces.onnx, (1, 10_000)),
    Feature("An MLflow request", "CatBoost's MLflow model", interfaces.mlflow_request, (1, 10_000)),
]


def _measured(feature: Feature, contest: Contest, rows: int) -> dict[str, float]:
    jobs = dict(zip(("ms", "peer ms"), feature.jobs(contest, rows), strict=True))
    seconds = cpu_seconds(jobs, rounds=1)
    if sum(seconds.values()) < _BUDGET:  # then that round was the warm-up
        seconds = cpu_seconds(jobs, rounds=31, budget=_BUDGET)
    return {name: 1000 * value for name, value in seconds.items()}


def main(tables: tuple[Path, ...], only: tuple[str, ...] = (), results: Path = RESULTS) -> None:
    """
    Args:
        tables: CSV files.
        only: Time only these features, such as decide or onnx.
        results: A JSON file that keeps each finished timing. What it holds is not run again.
    """
    for table in tables:
        with TemporaryDirectory() as folder:
            contest = Contest(table, Path(folder))
            jobs = {
                f"{feature.jobs.__name__}/{rows}/{table.stem}": partial(_measured, feature, contest, rows)
                for feature in FEATURES
                for rows in feature.sizes
                if not only or feature.jobs.__name__ in only
            }
            found = pd.DataFrame(run_missing(jobs, results)).T.loc[list(jobs)]
        print(found.assign(ratio=found["ms"] / found["peer ms"]).to_string())
