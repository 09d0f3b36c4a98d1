"""GPUs that cannot be used, or that are full."""

import warnings

import pytest
import torch

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import pick_device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(counted, cuda, device_file):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(
            "pyro_vbc.utils.devices._FIRST_GPU", tmp_path if device_file else tmp_path / "none"
        )
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("state", "cause"), [((1, "13.0", True), "driver"), ((0, None, True), "without CUDA")]
)
def test_an_unusable_gpu_is_named(machine, state, cause):
    machine(*state)
    with pytest.warns(DataWarning, match=cause):
        assert pick_device("auto").type == "cpu"
    with pytest.raises(InputError, match=cause):
        pick_device("cuda")


@pytest.mark.parametrize("hidden", [False, True])
def test_nothing_is_said_where_no_gpu_shows(machine, monkeypatch, hidden):
    machine(0, None, hidden)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with warnings.catch_warnings(action="error"):
        assert pick_device("auto").type == "cpu"


@pytest.mark.parametrize("method", ["to", "load_state_dict"])
def test_a_full_gpu_is_not_blamed_on_the_run(fitted, cli, monkeypatch, method):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

    fitted.save("run")
    monkeypatch.setattr(Predictor, method, full)
    with pytest.raises(torch.OutOfMemoryError):
        VBClassifier.load("run")
    message = cli("export", "run", "--onnx", "model.onnx", status=1).err
    assert message.startswith("error: out of memory on the GPU") and message.count("\n") == 1
