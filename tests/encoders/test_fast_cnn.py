from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.encoders.images.fast_cnn import WhiteningStem
from pyro_vbc.training.muon import Muon


def test_the_stem_whitens_correlated_patches():
    images = nn.functional.avg_pool2d(torch.rand(200, 3, 13, 13), 2, 1)
    (stem := WhiteningStem((3, 12, 12), True)).fit(images)
    white = nn.functional.conv2d((images - stem.mean) / stem.std, stem.filters).transpose(0, 1).flatten(1)
    torch.testing.assert_close(white[:12].cov(), torch.eye(12), atol=0.02, rtol=0)
    torch.testing.assert_close(white[12:], -white[:12])
    assert stem(images).shape[1:] == stem.shape


def test_filters_keep_their_norm_and_take_an_orthogonal_step():
    weight = nn.Parameter(5 * torch.randn(4, 3, 3, 3))
    start, weight.grad = 2 * weight.detach() / weight.detach().norm(), torch.randn(4, 3, 3, 3)
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([{"params": [weight], "muon": True}], 0.1).step()
    step = (start - weight.detach()).flatten() / 0.1
    assert torch.cosine_similarity(step, (left @ right).flatten(), 0) > 0.97 and 1.3 < step.norm() < 2.4


@pytest.mark.parametrize("shape", [(24, 24, 3), (25, 40, 3), (4, 4, 1), (2, 30, 1), (16, 16, 5)])
def test_it_learns_images_of_any_shape_and_auto_takes_it_for_colour(shape):
    y = np.arange(96) % 2
    x = (np.random.default_rng(0).integers(100, size=(96, *shape)).T + 120 * y).T.astype(np.uint8)
    model = VBClassifier(encoder="auto" if shape[2] == 3 else "fast-cnn", epochs=4).fit(x, y)
    assert model._predictor.plan.encoder == "fast-cnn" and model.score(x, y) > 0.95


def test_the_wide_one_has_the_same_recipe_and_opens_again(pictures):
    plain, wide = (
        VBClassifier(encoder=name, epochs=2).fit(*pictures) for name in ("fast-cnn", "fast-cnn-wide")
    )
    plans = [replace(model._predictor.plan, encoder="", architecture={}) for model in (plain, wide)]
    assert plans[0] == plans[1] and wide.module_.encoder.body.output.in_features == 256
    wide.save("run")
    np.testing.assert_allclose(
        VBClassifier.load("run").predict_proba(pictures[0]), wide.predict_proba(pictures[0]), atol=1e-6
    )


def test_a_single_line_of_pixels_is_refused(pictures):
    with pytest.raises(InputError, match="at least 2 pixels"):
        VBClassifier(encoder="fast-cnn").fit(pictures[0][:, :1, :, 0], pictures[1])


def test_it_takes_other_optimizers_and_exports(pictures, cli):
    x, y = pictures
    for optimizer in ("sgd", "adamw"):
        model = VBClassifier("distance", encoder="fast-cnn", optimizer=optimizer, epochs=6).fit(x, y)
        assert model.score(x, y) > 0.9
    runtime = pytest.importorskip("onnxruntime")
    model.save("run")
    cli("export", "run", "--onnx", "model.onnx")
    pixels = x[:8].transpose(0, 3, 1, 2).astype(np.float32)
    found = runtime.InferenceSession("model.onnx").run(None, {"input": pixels})[0]
    np.testing.assert_allclose(found, model.predict_proba(x[:8]), atol=1e-3)
