"""Writes that are killed, doubled, or aimed at a file that must stay."""

import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.utils.files import locked, replacing

FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}
QUICK = ("--epochs", 1, "--members", 1)


@pytest.fixture(scope="module")
def pair(blobs):
    """Two models whose three files all differ."""
    x, y = blobs.x[:60], blobs.y[:60]
    return [VBClassifier(epochs=1, members=1, random_state=i, device="cpu").fit(x, y + i) for i in (0, 1)]


def killed_save(model, at):
    """Saves in a child process that dies, with no cleaning up, before its file operation number `at`."""
    if not (child := os.fork()):
        operations = iter(range(10**6))
        sys.addaudithook(lambda event, _: event in FILE_EVENTS and next(operations) == at and os._exit(9))
        try:
            model.save("run", overwrite=True)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_at_any_point_leaves_the_old_run_or_the_new(pair, blobs):
    x, found, killed = blobs.x_test[:5], [], True
    answers = [model.predict_proba(x) for model in pair]
    while killed:
        shutil.rmtree("run", ignore_errors=True)
        pair[0].save("run")
        Path("run/metrics.json").write_text("{}")
        killed = killed_save(pair[1], len(found))
        loaded = VBClassifier.load("run", "cpu")
        found.append(which := int(loaded.classes_[0]))
        np.testing.assert_array_equal(loaded.predict_proba(x), answers[which])
        assert which or Path("run/metrics.json").exists()
        pair[1].save("run", overwrite=True)
        assert sorted(os.listdir("run")) == ["config.json", "schema.json", "weights.safetensors"]
    assert found == sorted(found) and found.count(0) > 5 and found.count(1) > 5


def test_two_writers_to_one_file_leave_one_whole():
    with replacing(Path("out.csv")) as first, replacing(Path("out.csv")) as second:
        first.write_text("first")
        second.write_text("the second")
    assert os.listdir() == ["out.csv"] and Path("out.csv").read_text() == "first"


def test_a_folder_that_is_being_written_is_refused(cli, refused, pair):
    with locked(Path("run")), locked(Path("runs/digits-lvvc")), ThreadPoolExecutor(1) as other:
        for flags in ([], ["--overwrite"], ["--resume"]):
            assert "another command" in other.submit(refused, "train", "--out", "run", *flags).result()
        with pytest.raises(InputError, match="another command"):
            other.submit(pair[0].save, "run").result()
        assert "digits-lvvc-2" in other.submit(cli, "train", "--test-size", 0, *QUICK).result().out
    assert not Path("run").exists()


def test_no_output_replaces_an_input_or_a_file_of_the_run(refused, pair, blobs, monkeypatch, draws_reports):
    monkeypatch.setenv("HOME", os.getcwd())
    pair[0].save("run")
    np.savez("in.npz", x=blobs.x, y=blobs.y)
    os.link("in.npz", "same.npz")
    for source, out in (("~/in.npz", "in.npz"), ("in.npz", "~/in.npz"), ("in.npz", "same.npz")):
        assert "would replace the input" in refused("predict", "run", source, "--out", out)
    assert "would replace the input" in refused("evaluate", "run", "--data", "in.npz", "--netcdf", "in.npz")
    for name in ("run/config.json", "~/run/weights.safetensors", "run/report.html"):
        assert "a file of the run" in refused("predict", "run", "in.npz", "--out", name)
        assert "a file of the run" in refused("export", "run", "--onnx", name)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_draws_on_a_full_disk_are_one_line(cli, pair, blobs):
    pair[0].save("run")
    np.savez("in.npz", x=blobs.x_test[:30], y=blobs.y_test[:30])
    said = cli("evaluate", "run", "--data", "in.npz", "--netcdf", "/dev/full", status=1).err.splitlines()
    assert said[-1] == f"error: [Errno {errno.ENOSPC}] {os.strerror(errno.ENOSPC)}: '/dev/full'"
