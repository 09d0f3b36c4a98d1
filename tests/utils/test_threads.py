import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.utils import threads
from pyro_vbc.utils.threads import free_cores, thread_count, threads_for


@pytest.fixture
def four_threads(monkeypatch):
    """The user has set four threads, on a machine with eight free cores."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "free_cores", lambda: 8)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("four_threads")
def test_threads_follow_the_work_the_free_cores_and_the_users_setting(monkeypatch):
    assert [thread_count(work) for work in (0, 1e6, 1.1e8, 1e12, math.inf)] == [1, 1, 3, 4, 4]
    monkeypatch.setattr(threads, "free_cores", lambda: 2)
    assert thread_count(1e12) == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert [thread_count(work) for work in (1e6, 1e12)] == [1, 4]


@pytest.mark.usefixtures("four_threads")
def test_a_small_fit_takes_one_thread_and_leaves_the_setting(blobs):
    seen = set()

    class Watched(nn.Linear):
        def forward(self, x):
            seen.add(torch.get_num_threads())
            return super().forward(x)

    def after_epoch(row):
        seen.clear()
        blas.update(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    blas = set()
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        model = VBClassifier(encoder=Watched(6, 8), epochs=1, device="cpu", callbacks=[after_epoch])
        model.fit(blobs.x[:400], blobs.y[:400])
        assert threadpool_info()[: len(before)] == before
    model.decide(blobs.x_test[:50], max_error=0.5)
    assert seen == {1} and blas <= {1}
    assert torch.get_num_threads() == 4


@pytest.mark.usefixtures("four_threads")
def test_the_setting_comes_back_after_an_error(fitted, blobs):
    with pytest.raises(InputError) as kept_traceback:
        fitted.predict_set(blobs.x[:3], coverage=2.0)
    assert torch.get_num_threads() == 4, kept_traceback


@pytest.mark.usefixtures("four_threads")
def test_a_limit_that_ends_late_changes_nothing():
    def unfinished():
        with threads_for(0):
            yield

    with threads_for(1.1e8):
        generator = unfinished()
        next(generator)
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 4
    generator.close()
    assert torch.get_num_threads() == 4


@pytest.mark.usefixtures("four_threads")
def test_a_thread_that_starts_during_a_limit_ends_with_the_users_setting():
    has_started, may_end = threading.Event(), threading.Event()

    def work():
        with threads_for(0):
            has_started.set()
            assert may_end.wait(30)
        return torch.get_num_threads()

    with ThreadPoolExecutor(1) as pool:
        with threads_for(0):
            result = pool.submit(work)
            assert has_started.wait(30)
        may_end.set()
        assert result.result() == 4
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 4


@pytest.mark.parametrize(("running", "free"), [(2, 6), (7, 3), (40, 1)])
def test_cores_that_other_programs_use_are_not_free(tmp_path, monkeypatch, running, free):
    """The machine has eight cores, of which we may use six. Two of the running threads are our own."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    monkeypatch.setattr(threads, "_PROC", tmp_path)
    assert free_cores() == 6
    (tmp_path / "loadavg").write_text(f"0.2 0.2 0.2 {running}/131 7208")
    for number, state in enumerate("RSR"):
        (task := tmp_path / f"self/task/{number}").mkdir(parents=True)
        (task / "stat").write_text(f"{number} (a) R name) {state} 1 1")
    assert free_cores() == free


FORKING = """
import multiprocessing, warnings
import numpy as np, torch
from pyro_vbc import VBClassifier

warnings.simplefilter("ignore")
torch.set_num_threads(2)
x = np.random.default_rng(0).normal(size=(2100, 6))
model = VBClassifier(epochs=1, device="cpu").fit(x[:200], x[:200, 0] > 0)
model.save("run")
torch.ones(1_000_000).exp()  # OpenMP's threads now exist, and a child will lack them


def answer():
    loaded = VBClassifier.load("run", "cpu")
    scores = model.decide(x)["ood_score"].to_numpy()
    return model.predict_proba(x), loaded.predict_proba(x), scores, torch.get_num_threads()


expected = answer()
with multiprocessing.get_context("fork").Pool(1) as pool:
    for found, wanted in zip(pool.apply_async(answer).get(timeout=60), expected):
        np.testing.assert_allclose(found, wanted, atol=1e-3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_fitted_classifier_answers_in_a_forked_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("MKL_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
