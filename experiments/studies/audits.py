"""How often a release of `Triage` breaks its bound, in quick simulations with a stand-in model."""

import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from runner import RESULTS_FOLDER, run_missing

from pyro_vbc import DataWarning, Triage, VBClassifier
from pyro_vbc.triage.learner import Guesses, Lesson
from studies.triage import MAX_ERROR, release_errors

RESULTS = RESULTS_FOLDER / "audits.json"
CLASSES = ("a", "b", "c")
BATCH_ROWS = 1000
BATCHES = 2


class World(NamedTuple):
    """What the stand-in model and the people do with each row."""

    guesses: np.ndarray
    doubts: np.ndarray
    truth: np.ndarray
    """What people would say. An empty label means that they skip the row."""


def world(case: str, rng: np.random.Generator) -> World:
    rows = BATCHES * BATCH_ROWS
    guesses = rng.integers(len(CLASSES), size=rows)
    doubts = rng.beta(0.15, 4, rows).clip(max=0.5)
    is_wrong = rng.random(rows) < doubts
    if case in ("confidently wrong", "just over the bound", "people skip hard rows"):
        # Each batch has exactly this share of errors, and nothing shows which rows they are.
        share = 0.08 if case == "confidently wrong" else MAX_ERROR + 0.003
        places = np.concatenate([rng.permutation(BATCH_ROWS) for _ in range(BATCHES)])
        doubts, is_wrong = np.full(rows, 0.002), places < round(share * BATCH_ROWS)
    if case == "labels change meaning":
        is_wrong |= (np.arange(rows) >= rows // 2) & (guesses == 0) & (rng.random(rows) < 0.2)
    if case == "random labels":
        is_wrong = rng.random(rows) < 2 / 3
    names = np.array(CLASSES, object)
    truth = names[(guesses + is_wrong) % len(CLASSES)]
    if case == "people skip hard rows":
        truth[is_wrong] = ""
    return World(names[guesses], doubts, truth)


class StandIn:
    """Takes the place of the `Learner`. It learns nothing, and sees all rows as alike."""

    predictor = None

    def __init__(self, world: World, config: Any) -> None:
        self.world = world
        self.config = config

    def guesses(self, lesson: Lesson, ids: np.ndarray) -> Guesses:
        return Guesses(self.world.guesses[ids], self.world.doubts[ids])

    def view(self, inputs: Any) -> Any:
        return lambda ids: torch.ones(len(ids), 1)


def simulated(case: str, seed: int) -> dict[str, float]:
    """People leave a hard row empty at first, and set it aside when it comes again."""
    given = world(case, np.random.default_rng(seed))
    times_asked = np.zeros(len(given.truth), int)
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=DataWarning):
        work = Triage(folder, VBClassifier(classes=CLASSES, random_state=seed), MAX_ERROR)
        stand_in: Any = StandIn(given, work._learner.config)
        work._learner = stand_in
        for batch in np.split(np.arange(len(given.truth)), BATCHES):
            work.add(batch[:, None])
            while len(todo := work.ask(300)):
                labels = given.truth[todo.index]
                labels[(labels == "") & (times_asked[todo.index] > 0)] = "?"
                times_asked[todo.index] += 1
                work.tell(pd.Series(labels, todo.index))
        errors, sources = release_errors(work, given.truth), work.answers()["source"]
    return {
        "released": len(errors),
        "broken": (errors > MAX_ERROR).sum(),
        "people": (sources == "person").mean(),
    }


def many(case: str, seeds: range) -> dict[str, float]:
    """The means over some simulations."""
    return pd.DataFrame([simulated(case, seed) for seed in seeds]).mean().to_dict()


CASES = (
    "an honest model",
    "confidently wrong",
    "labels change meaning",
    "just over the bound",
    "people skip hard rows",
    "random labels",
)


def main(simulations: int = 200, results: Path = RESULTS) -> None:
    """
    Args:
        simulations: How many of each case, with the seeds 0, 1 and so on.
        results: A JSON file that keeps each finished case. What it holds is not run again.
    """
    jobs = {f"{case}/{simulations}": partial(many, case, range(simulations)) for case in CASES}
    print(pd.DataFrame(run_missing(jobs, results)).T.to_string())
