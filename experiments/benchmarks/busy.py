"""The CPU time of a small default fit while other programs keep every core busy."""

import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from joblib import cpu_count
from runner import RESULTS_FOLDER, write_runs

from benchmarks.calling import made_up_table
from benchmarks.fresh_fit import ROOT, THREAD_VARIABLES, timed_fit

RESULTS = RESULTS_FOLDER / "busy.json"


def main(table: Path | None = None, rounds: int = 3, code: Path = ROOT, results: Path = RESULTS) -> None:
    """
    Args:
        table: A CSV file with its label in `target`. By default, 1,000 rows are made up.
        rounds: Fits with each setting, each in a new process.
        code: The checkout of pyro-vbc to time.
        results: A JSON file for the medians.
    """
    x = pd.read_csv(table) if table else made_up_table(1000)
    unset = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    settings = {"one thread": unset | dict.fromkeys(THREAD_VARIABLES, "1"), "default": unset}
    seconds = {name: list[float]() for name in settings}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        data = Path(folder) / "data.pickle"
        pd.to_pickle((x.drop(columns="target"), x["target"]), data)
        for _ in range(cpu_count()):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        for _ in range(rounds):
            for name, environment in settings.items():
                seconds[name].append(timed_fit(data, code, environment)["fit"])
    medians = {name: round(statistics.median(times), 3) for name, times in seconds.items()}
    figures = medians | {"ratio": round(medians["default"] / medians["one thread"], 3)}
    write_runs(results, figures)
    print(figures)
