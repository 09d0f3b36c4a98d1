import errno
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load, save_file

from pyro_vbc.fit import screen
from pyro_vbc.training.svi import SVIStep

WEIGHTS, CHECKPOINT = "weights.safetensors", Path("run/checkpoint.safetensors")


@pytest.fixture(params=["images", "table"])
def train(request, pictures, blobs):
    """Images use SGD, BatchNorm and augmentation; the table has members, averaging and a kept epoch."""
    train = ["train", "--data", "data.npz", "--epochs", "4", "--device", "cpu"]
    if request.param == "images":
        np.savez("data.npz", x=pictures[0], y=pictures[1])
        return [*train, "--optimizer", "sgd", "--augment", "crop-flip"]
    np.savez("data.npz", x=blobs.x[:100], y=blobs.y[:100])
    return train


def after_a_checkpoint(monkeypatch, effect):
    step, seen = SVIStep.step, []

    def wrapped(self, *batch):
        seen.extend([1] * CHECKPOINT.exists())
        return effect() if len(seen) == 2 else step(self, *batch)

    monkeypatch.setattr(SVIStep, "step", wrapped)


def assert_resumes_exactly(cli, train):
    assert "resuming" in cli(*train, "--out", "run", "--resume").err
    cli(*train, "--out", "whole")
    for name in (WEIGHTS, "metrics.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    assert not CHECKPOINT.exists()


def test_resume_after_ctrl_c(cli, refused, train, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        after_a_checkpoint(patch, interrupt)
        assert "--resume" in cli(*train, "--out", "run", status=130).err
    assert "unfinished run" in refused(*train, "--out", "run")
    assert "has not finished" in refused("predict", "run", "data.npz")
    assert (
        "started with guide 'lvvc', not 'fvvc'"
        in cli(*train, "--out", "run", "--resume", "--guide", "fvvc", status=2).err
    )
    assert_resumes_exactly(cli, train)


@pytest.mark.parametrize("victim", ["checkpoint", "weights", "metrics"])
def test_resume_after_a_full_disk(cli, blobs, monkeypatch, victim):
    np.savez("data.npz", x=blobs.x[:100], y=blobs.y[:100])
    train, write = ["train", "--data", "data.npz", "--epochs", "3", "--device", "cpu"], Path.write_bytes

    def full(path, data):
        if victim in path.name and CHECKPOINT.exists():
            write(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert "No space left" in cli(*train, "--out", "run", status=1).err
    assert_resumes_exactly(cli, train)


def test_resume_after_kill_9(cli, pictures):
    np.savez("data.npz", x=pictures[0], y=pictures[1])
    train = ["train", "--data", "data.npz", "--epochs", "12", "--device", "cpu"]
    child = subprocess.Popen(
        [sys.executable, "-m", "pyro_vbc", *train, "--out", "run"], stderr=subprocess.DEVNULL
    )
    while not CHECKPOINT.exists() and child.poll() is None:
        time.sleep(0.01)
    child.kill()
    child.wait()
    assert_resumes_exactly(cli, train)


def test_a_checkpoint_of_another_format_is_refused(cli, train, monkeypatch):
    with monkeypatch.context() as patch:
        after_a_checkpoint(patch, lambda: float("nan"))
        cli(*train, "--out", "run", status=1)
    with safe_open(CHECKPOINT, "pt") as file:
        notes = file.metadata()
    identity = json.loads(notes["identity"]) | {"format": 1}
    save_file(load(CHECKPOINT.read_bytes()), CHECKPOINT, notes | {"identity": json.dumps(identity)})
    assert "earlier release" in cli(*train, "--out", "run", "--resume", status=2).err


def test_a_checkpoint_that_did_not_record_its_rows_of_weight_zero_resumes(cli, blobs, monkeypatch):
    table = pd.DataFrame(blobs.x[:100]).add_prefix("x").assign(y=blobs.y[:100], w=np.arange(100) % 5)
    table.to_csv("data.csv", index=False)
    train = ["train", "--data", "data.csv", "--target", "y", "--weight", "w"]
    train += ["--epochs", "4", "--members", "2", "--device", "cpu"]
    with monkeypatch.context() as patch:
        patch.setattr(screen, "_note_zero_weights", lambda rows: rows)
        after_a_checkpoint(patch, lambda: float("nan"))
        cli(*train, "--out", "run", status=1)
    assert_resumes_exactly(cli, train)


def test_divergence_keeps_the_last_good_checkpoint(cli, train, monkeypatch):
    with monkeypatch.context() as patch:
        after_a_checkpoint(patch, lambda: float("nan"))
        assert "stopped being finite in epoch 2" in cli(*train, "--out", "run", status=1).err
    assert_resumes_exactly(cli, train)


def test_a_wild_learning_rate_stops_with_a_message(cli, train):
    assert "try a learning rate below" in cli(*train, "--learning-rate", "1e12", status=1).err
