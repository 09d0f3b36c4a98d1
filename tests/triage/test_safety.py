"""A kill loses no label, and two processes do not corrupt the folder."""

import contextlib
import multiprocessing
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from studies import audits

from pyro_vbc import Triage, VBClassifier

WORLD = audits.world("an honest model", np.random.default_rng(0))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="a new interpreter for each kill is slow")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def opened(folder):
    work = Triage(folder, VBClassifier(classes=audits.CLASSES, device="cpu"))
    work._learner = audits.StandIn(WORLD, work._learner.config)
    return work


def answer(work, todo):
    work.tell(pd.Series(WORLD.truth[todo.index], todo.index))


STEPS = {
    "add": lambda work: work.add(np.arange(600)[:, None], [*WORLD.truth[:20], *[None] * 580]),
    "ask": lambda work: work.ask(),
    "tell": lambda work: answer(work, work.ask()),
}


def dump(folder):
    with contextlib.closing(sqlite3.connect(f"{folder}/work.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        tables = ("rows", "audits", "classes", "inputs")
        return [database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]


def killed_at(statement, folder, step):
    """Runs the step, and is killed as SQLite starts the statement with this number."""
    connect, seen = sqlite3.connect, iter(range(1, 10**9))

    def traced(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA cache_size = 1")  # so that half a transaction reaches the file
        database.set_trace_callback(
            lambda _: next(seen) == statement and os.kill(os.getpid(), signal.SIGKILL)
        )
        return database

    sqlite3.connect = traced
    STEPS[step](opened(folder))


def started(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


@needs_fork
def test_work_that_is_killed_at_every_step_ends_as_if_it_had_not_been():
    for step, run in STEPS.items():
        run(opened("calm"))
        kills = 0
        for statement in (3, 8, 13, 18, 25, 60, 150, 400, 610, 900, 1500, 0):
            process = started(killed_at, statement, "killed", step)
            process.join()
            if not process.exitcode:
                break
            kills += 1
        assert kills >= 5 and dump("killed") == dump("calm"), step


def work_on(folder):
    work = opened(folder)
    work.add(np.arange(500)[:, None])
    while len(todo := work.ask(40)):
        answer(work, todo)


@pytest.mark.parametrize("how", [pytest.param("processes", marks=needs_fork), "threads"])
def test_two_at_once_answer_every_row(how):
    if how == "threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work_on, ["work"] * 2))
    else:
        for process in [started(work_on, "work") for _ in range(2)]:
            process.join()
            assert process.exitcode == 0
    answers = opened("work").answers()
    by_person = (answers.source == "person").to_numpy()
    assert len(answers) == 1000 and set(answers.source) == {"person", "model"} and dump("work")
    assert (answers.label == np.where(by_person, WORLD.truth[:1000], WORLD.guesses[:1000])).all()
