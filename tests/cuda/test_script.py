import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from benchmarks import gpu as script
from benchmarks import speed as benchmark

from pyro_vbc.settings.config import Config


def test_the_gpu_script_keeps_every_part_although_the_tests_failed(gpu, pictures, monkeypatch):
    x, y = pictures
    np.savez("pictures.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    monkeypatch.setattr(script, "cuda_tests", lambda: {"status": 1})  # or it would start this test again
    monkeypatch.setattr(script, "Config", partial(Config, epochs=2))
    monkeypatch.setattr(benchmark, "ALL", ("train-mlp", "predict-mlp"))
    # The pretend GPU cannot mark the gradients that laplace-torch reads in its hooks.
    monkeypatch.setattr("benchmarks.prediction.find_spec", lambda _: None)

    with pytest.raises(SystemExit, match="the CUDA tests failed"):
        script.main("pictures.npz", scale=0.001, results=Path("gpu.json"))

    found = json.loads(Path("gpu.json").read_text())
    assert found["gpu"] == torch.cuda.get_device_name(0) and found["tests"] == {"status": 1}
    assert found["cifar10"]["epochs"] == 2 and found["cifar10"]["nll"] > 0
    for job in benchmark.ALL:
        assert next(iter(found[job].values()))["ratio"] == 1 and "pyro-vbc" in found[job]
