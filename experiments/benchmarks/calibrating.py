"""The CPU time of fitting and of calibrating a set of labels on one thread, beside another checkout's."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from runner import RESULTS_FOLDER, write_runs

from benchmarks.fresh_fit import ROOT, THREAD_VARIABLES, timed_fit
from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers.sources import read_for_training

RESULTS = RESULTS_FOLDER / "calibrating.json"


def main(data: Path, against: Path | None = None, epochs: int | None = None, results: Path = RESULTS) -> None:
    """
    Args:
        data: A folder with <set>-train.arff and <set>-test.arff. Only the training part is used.
        against: Another checkout of pyro-vbc, which is timed too.
        epochs: Fewer epochs shorten the wait. They hardly change the time of calibration.
        results: A JSON file for the figures.
    """
    train, _ = read_for_training(str(data), ReadOptions())
    assert isinstance(train.inputs, Table)
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    checkouts = {"this": ROOT, "other": against} if against else {"this": ROOT}
    with TemporaryDirectory() as folder:
        pickled = Path(folder) / "data.pickle"
        pd.to_pickle((train.inputs.frame, train.labels), pickled)
        seconds = {name: timed_fit(pickled, code, environment, epochs) for name, code in checkouts.items()}
    figures = pd.DataFrame(seconds).round(2)
    write_runs(results, figures.to_dict())
    print(figures)
