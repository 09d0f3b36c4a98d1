"""The distance-aware guide's spread, which grows with the distance of the low-level features."""

import copy

import numpy as np
import pytest
import torch
from pyro.infer import Predictive
from scipy import sparse

from pyro_vbc import VBClassifier
from pyro_vbc.calibration.perturbations import perturbed
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.rows import Rows
from pyro_vbc.inference.stretch import Stretch


def test_the_factor_is_a_power_of_the_distance_beyond_the_radius():
    stretch = Stretch()
    assert not stretch.is_on
    stretch.distance.fit(2 * torch.randn(50_000, 2), torch.zeros(50_000).long())
    for buffer, value in ((stretch.radius, 2), (stretch.power, 3), (stretch.most, 30)):
        buffer.fill_(value)
    found = stretch(torch.tensor([[3.0, 0], [0, 8], [1e6, 0]]))
    torch.testing.assert_close(found, torch.tensor([[1.0], [8], [30]]), rtol=0.03, atol=0)


@pytest.fixture(scope="module", params=[1, 4])
def aware(request):
    """The 12 columns mix two hidden ones, so a row that is changed stands out."""
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(1600, 2))
    y = (np.arctan2(*hidden.T) // (np.pi / 3) % 3).astype(int)
    x = (hidden @ rng.normal(size=(2, 12)) + 0.05 * rng.normal(size=(1600, 12))).astype(np.float32)
    settings = {"members": 1, "val_size": 400} if request.param == 1 else {"members": request.param}
    model = VBClassifier("distance", epochs=8, device="cpu", **settings).fit(x[:1000], y[:1000])
    return model, x[1000:], y[1000:]


def test_on_a_table_it_lowers_the_confidence_of_noisy_rows_alone(aware):
    model, x, y = aware
    (without := copy.deepcopy(model)).module_.stretch.power.zero_()
    assert len(model.module_.q.power.unique()) == 1  # all members alike
    noisy = x + 1.5 * np.random.default_rng(1).normal(size=x.shape)

    def excess(fitted, rows):
        return fitted.predict_proba(rows).max(1).mean() - fitted.score(rows, y)

    assert model.module_.stretch.power > 0
    assert abs(excess(model, noisy)) < 0.85 * excess(without, noisy)
    assert abs(excess(model, x)) < 0.04
    assert (model.predict_proba(x) != without.predict_proba(x)).any(1).mean() < 0.12


def test_pyro_a_saved_run_and_onnx_have_the_same_stretch(aware, cli):
    model, x = aware[0], 3 * aware[1][:20]
    net, probs = model.module_, model.predict_proba(x)
    draws = Predictive(net.model, guide=net.guide, num_samples=4000, parallel=True)(torch.from_numpy(x))
    np.testing.assert_allclose(draws["logits"].softmax(-1).mean(0).view(20, 3), probs, atol=0.12)
    model.save("run")
    np.testing.assert_array_equal(VBClassifier.load("run", "cpu").predict_proba(x), probs)
    runtime = pytest.importorskip("onnxruntime")
    cli("export", "run", "--onnx", "model.onnx")
    found = runtime.InferenceSession("model.onnx").run(None, {"input": x})[0]
    np.testing.assert_allclose(found, probs, atol=1e-4)


def test_other_guides_and_uncalibrated_fits_have_none(fitted, blobs):
    raw = VBClassifier("distance", members=1, epochs=1, calibrate=False).fit(blobs.x[:99], blobs.y[:99])
    assert not fitted.module_.stretch.is_on and not raw.module_.stretch.is_on


@pytest.mark.parametrize("kind", ["text", "sparse", "tags", "pictures", "categories"])
def test_it_is_fitted_for_every_kind_of_data(kind, notes, tags, pictures, harvest):
    x, y = {
        "text": (notes[["note"]][:150], notes.topic[:150]),
        "sparse": (sparse.random_array((90, 200), density=0.05, random_state=0).tocsr(), pictures[1]),
        "tags": (tags.x[:150], tags.y[:150]),
        "pictures": pictures,
        "categories": (harvest.drop(columns="grade").mask(np.eye(90, 3) > 0), harvest.grade),
    }[kind]
    model = VBClassifier("distance", members=2, epochs=2).fit(x, y)
    assert model.module_.stretch.radius > 1 and np.isfinite(model.predict_proba(x)).all()


@pytest.mark.parametrize("shape", [(9, 14, 1), (16, 16, 3)])
def test_perturbed_images_keep_their_shape_and_range(shape):
    images = np.random.default_rng(0).uniform(-2, 3, (50, *shape)).astype(np.float32)
    changed = perturbed(Rows.of(images.copy()), ImageSchema(*shape, white=None)).fetch(slice(None))
    assert changed.shape == images.shape and changed.min() > -2.001 and changed.max() < 3.001
    assert (np.abs(changed - images).max((1, 2, 3)) > 0.01).mean() > 0.85
