import pickle
import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyro
import pytest
import torch
from torch import nn
from tqdm import tqdm

from pyro_vbc import VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.training.loop import run_epoch
from pyro_vbc.training.train import training_step

pytestmark = pytest.mark.usefixtures("gpu")
QUICK = {"epochs": 2, "members": 2}


@pytest.fixture
def data(pictures, blobs, tags, notes):
    gaps = np.where(np.arange(200)[:, None] % 7 == np.arange(4), np.nan, tags.y[:200])
    return {
        "pictures": pictures,
        "tagged pictures": (pictures[0], np.eye(3)[pictures[1]]),
        "table": (blobs.x[:200], blobs.y[:200]),
        "tags": (tags.x[:200], tags.y[:200]),
        "tags with gaps": (tags.x[:200], gaps),
        "text": (notes.drop(columns="topic")[:200], notes.topic[:200]),
    }


def as_without_a_gpu():
    return mock.patch("torch.cuda.is_available", lambda: False)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("pictures", {"encoder": "cnn", "guide": "distance", "epochs": 8}),
        ("pictures", {"encoder": "fast-cnn", "epochs": 8, "mixup": 0.5, "augmix": 0.5}),
        ("pictures", {"encoder": "resnet20", "epochs": 8, "augment": "resized-crop"}),
        ("tagged pictures", {"encoder": "cnn", "epochs": 8, "mixup": 0.5}),
        ("table", {"guide": "distance", "members": 4, "epochs": 5, "class_weight": "balanced"}),
        ("table", {"guide": "lowrank", "prior": "mixture", "members": 2, "epochs": 5}),
        ("tags with gaps", {"members": 2, "epochs": 8}),
        ("text", {"members": 2, "epochs": 4}),
    ],
)
def test_a_run_trained_on_cuda_gives_the_same_on_a_cpu(data, kind, settings):
    x, y = data[kind]
    model = VBClassifier(**settings).fit(x, y)
    assert all(p.is_cuda and p.dtype == torch.float32 for p in model.module_.parameters())
    assert model.history_[-1]["loss"] < model.history_[0]["loss"]
    assert model.sample(x, 4).probs.shape == (4, *model.predict_proba(x).shape)
    model.save("run")
    on_cpu = VBClassifier.load("run", "cpu")
    np.testing.assert_allclose(on_cpu.predict_proba(x), model.predict_proba(x), atol=2e-4)
    np.testing.assert_allclose(on_cpu.ood_score(x), model.ood_score(x), atol=0.02, rtol=0.02)
    np.testing.assert_allclose(on_cpu.uncertainty(x), model.uncertainty(x), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("pictures", {"encoder": "fast-cnn", "mixup": 0.5, "augmix": 0.5, "augment": "crop-flip"}),
        ("pictures", {"encoder": "cnn", "objective": "paper"}),
        ("table", {"class_weight": "balanced"}),
        ("text", {}),
        ("tags", {"class_weight": "balanced"}),
        ("tags with gaps", {}),
    ],
)
def test_a_step_waits_for_the_device_only_where_the_elbo_reads_a_site(gpu, data, kind, settings):
    fit = prepare(screen(as_examples(*data[kind]), Config()), Config(batch_size=32, **settings))
    step, batches, steps = training_step(fit.engine, fit.data, fit.engine.plan)
    epoch = (step, batches, steps, fit.engine.plan, 0, 0, tqdm(disable=True))
    run_epoch(*epoch)  # Pyro validates the first step
    with gpu.counting() as waits:
        run_epoch(*epoch)
    assert len(waits) <= steps * (6 + 2 * len(fit.engine.plan.layers)), waits


def test_the_command_line(cli):
    assert "on cuda:0" in cli("train", "--epochs", "2", "--out", "run").err
    on_gpu, on_cpu = (cli("evaluate", "run", "--device", device).out for device in ("cuda", "cpu"))
    assert re.search("accuracy.*", on_gpu)[0] == re.search("accuracy.*", on_cpu)[0]


def test_swapping_and_recalibrating_stay_on_the_gpu(data, blobs):
    model = VBClassifier(**QUICK).fit(*data["table"])
    new = model.swap(*data["table"], guide="distance", epochs=2)
    new = new.recalibrate(blobs.x_test[:200], blobs.y_test[:200])
    assert all(tensor.is_cuda for tensor in new.module_.state_dict().values())
    assert new.score(blobs.x_test, blobs.y_test) > 0.6


def test_a_pickle_opens_on_either_device(data):
    x, y = data["table"]
    model = VBClassifier(**QUICK).fit(x, y)
    pickled = pickle.dumps(model)
    assert not any(t.is_cuda for t in model.__getstate__()["_predictor"].state_dict().values())
    assert model.module_.spread.is_cuda and pickle.loads(pickled).module_.spread.is_cuda
    with as_without_a_gpu():
        on_cpu = pickle.loads(pickled)
    assert on_cpu.module_.spread.is_cpu
    np.testing.assert_allclose(on_cpu.predict_proba(x), model.predict_proba(x), atol=2e-4)


def test_every_argument_may_be_a_cuda_tensor(data):
    arrays = (*data["tags"], np.arange(200) % 3 + 1.0, np.arange(200) // 2)
    x, y, weights, groups = (torch.from_numpy(array).cuda() for array in arrays)
    model = VBClassifier(**QUICK).fit(x, y, weights, groups)
    known = np.where(np.arange(4) == 0, arrays[1], np.nan)
    expected = model.predict_proba(arrays[0], known)
    for given in (torch.from_numpy(known).cuda(), {0: y[:, 0]}):
        np.testing.assert_array_equal(model.predict_proba(x, given), expected)
    np.testing.assert_array_equal(model.log_prob(list(x), list(y)), model.log_prob(*arrays[:2]))
    assert model.score(x, y, weights) == model.score(*arrays[:3])
    dataset = torch.utils.data.TensorDataset(x, y[:, 1])
    assert VBClassifier(**QUICK).fit(dataset).classes_.tolist() == [0, 1]


def test_training_times_its_convolutions_and_prediction_has_no_tf32(pictures, request):
    backends, seen = torch.backends, set()

    class Watched(nn.Conv2d):
        def forward(self, x):
            exact = backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
            seen.add((self.training, backends.cudnn.benchmark, exact))
            return super().forward(x).mean((2, 3))

    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    before = backends.cudnn.conv.fp32_precision
    model = VBClassifier(encoder=Watched(3, 8, 3), epochs=1).fit(*pictures)
    assert {state for state in seen if state[0]} == {(True, True, False)}
    seen.clear()
    model.predict_proba(pictures[0])
    assert seen == {(False, False, True)}
    assert (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision) == (before, "tf32")


def test_the_examples_of_the_models_page_run(data):
    page = (Path(__file__).parents[2] / "docs" / "model.md").read_text("utf-8")
    X, labels = data["table"]
    names = {"clf": VBClassifier(**QUICK).fit(X, labels), "X": X, "labels": labels}
    try:
        with mock.patch("pyro.render_model"):  # it needs Graphviz
            exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        assert np.isfinite(names["svi"].step(names["x"], names["y"]))
    finally:
        pyro.clear_param_store()
    assert names["loss"].is_cuda and names["draws"]["y"].shape == (100, 200)
