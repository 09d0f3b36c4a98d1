"""What the studies and the benchmarks share: result files that keep each finished run."""

import inspect
import json
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import tyro
from threadpoolctl import threadpool_limits

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.cli import guarded
from pyro_vbc.utils.files import write_whole

RESULTS_FOLDER = Path(__file__).resolve().parent / "results"


def means(runs: dict[str, dict[str, float]]) -> pd.DataFrame:
    """A row for each method and table: the means over the splits."""
    frame = pd.DataFrame({tuple(key.split("/")): found for key, found in runs.items()}).T
    return frame.groupby(level=[0, 1], sort=False).mean()


def read_runs(study: str) -> dict[str, Any]:
    return json.loads((RESULTS_FOLDER / f"{study}.json").read_text())


def write_runs(results: Path, runs: Mapping[str, object]) -> None:
    """JSON with a line for each run."""
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    write_whole(results, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def run_missing(
    jobs: Mapping[str, Callable[[], dict[str, float]]], results: Path
) -> dict[str, dict[str, float]]:
    """Runs, on one thread, the jobs that the file does not hold yet. Returns all that it then holds."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore", DataWarning)
    # Imports are not part of a fit, so a tiny one goes first.
    VBClassifier(epochs=1, device="cpu").fit(pd.DataFrame(np.eye(20)), np.arange(20) % 2)

    def finished() -> dict[str, dict[str, float]]:
        return json.loads(results.read_text()) if results.exists() else {}

    for key, job in jobs.items():
        if key not in finished():
            runs = {key: {name: round(float(value), 5) for name, value in job().items()}} | finished()
            write_runs(results, dict(sorted(runs.items())))
    return finished()


def run_named(package: str, default: str) -> int:
    """Runs the `main` of the package's module that the first argument names, or else that of `default`."""
    modules = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
    name, arguments = default, sys.argv[1:]
    if arguments and arguments[0] in modules:
        name = arguments.pop(0)

    def run() -> None:
        module = import_module(f"{package}.{name}")
        # tyro finds the help of the arguments only below a summary, so the module's docstring serves as one.
        module.main.__doc__ = f"{module.__doc__}\n\n{inspect.getdoc(module.main) or ''}"
        tyro.cli(module.main, args=arguments)

    return guarded(run)
