"""`fast-cnn` beside ResNet-20 on CIFAR-10, in accuracy and in CPU time. Each fit has one thread.

Two hardware threads of one core slow each other, so keep the machine equally busy for all cases.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
from benchmarks.timing import clock_for
from runner import RESULTS_FOLDER, means, run_missing

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.fit.fit import Monitor, fit
from pyro_vbc.settings.config import Config

RESULTS = RESULTS_FOLDER / "small-images.json"
Case = Literal["resnet20", "default", "longer", "wide"]
CASES: dict[Case, dict[str, Any]] = {
    "resnet20": {"encoder": "resnet20", "epochs": 30},
    "default": {},
    "longer": {"epochs": 25},
    "wide": {"encoder": "fast-cnn-wide"},
}
_read = cache(partial(read_for_training, reading=ReadOptions()))


def measured(data: str, config: Config) -> dict[str, float]:
    """The time is that of the whole fit, with validation and calibration."""
    train, test = _read(data)
    assert test is not None, "the data needs a test part"
    clock = clock_for(config.device)
    start = clock()
    fitted = fit(train, config, Monitor(print))
    assert fitted is not None
    seconds, figures = clock() - start, evaluate(fitted, test).figures
    return {"epochs": fitted.plan.epochs, "seconds": seconds} | {
        name: figures[name] for name in ("accuracy", "nll", "ece")
    }


def main(
    data: str = "cifar10", cases: tuple[Case, ...] = tuple(CASES), seeds: int = 1, results: Path = RESULTS
) -> None:
    """
    Args:
        data: CIFAR-10, or a local copy of it.
        cases: Which to run. Two commands may run different ones side by side.
        seeds: Runs of each case.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    torch.set_num_threads(1)
    jobs = {
        f"cifar10/{case}/{seed}": partial(measured, data, Config(device="cpu", seed=seed, **CASES[case]))
        for seed in range(seeds)
        for case in cases
    }
    print(means(run_missing(jobs, results)).round(4))
