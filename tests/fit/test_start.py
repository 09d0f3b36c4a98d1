"""Where the head and the guide start, and which defaults an encoder brings."""

import numpy as np
import pytest
import torch
from pyro_vbc.guides import lvvc

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.encoders.images.cnn import CNN
from pyro_vbc.fit.fit import Monitor, fit
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.inference.distributions import softplus
from pyro_vbc.plugins import registry
from pyro_vbc.predictor.posthoc.ood import PARTS, Detector
from pyro_vbc.settings.config import Config
from pyro_vbc.training.optimizers import make_optimizer

FROM_FILE = registry.loaded("guide", lvvc.__file__)


def images(classes):
    return np.random.default_rng(0).integers(256, size=(400, 8, 8), dtype=np.uint8), np.arange(400) % classes


def untrained(classes, **settings):
    config = Config(encoder="cnn", device="cpu", **settings)
    return prepare(screen(as_examples(*images(classes)), config), config).engine


@pytest.mark.parametrize("settings", [{}, {"members": 3}, {"guide": "distance"}, {"guide": FROM_FILE}])
def test_a_convolutional_network_starts_with_a_narrow_guide(settings):
    _, sigma = untrained(4, **settings).network.member(0).q.moments(torch.randn(5, 64))
    torch.testing.assert_close(sigma, torch.full((5, 64), 0.05))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_only_lvvcs_own_maps_learn_slowly(optimizer):
    engine = untrained(4, guide="lowrank", optimizer=optimizer)
    groups = make_optimizer(engine.plan, engine.network).param_groups
    shares = {weight: group["share"] for group in groups for weight in group["params"]}
    q = engine.network.q
    assert [shares[layer.weight] for layer in (q.loc, q.scale, q.factor)] == [0.003, 0.003, 1]


def test_with_more_classes_than_dimensions_the_head_starts_along_the_prior():
    engine = untrained(40, latent_dim=32)
    head = engine.network.likelihood.head.weight
    torch.testing.assert_close(head, engine.network.prior.directions() / 2)
    assert head.requires_grad and engine.plan.kl_weight == 1 / 32


def test_few_classes_get_a_light_kl_term_unless_the_user_sets_one():
    assert untrained(4).plan.kl_weight == 0.15 / 64
    assert untrained(4, kl_weight=1.0).plan.kl_weight == 1


def test_the_papers_objective_takes_the_papers_guide():
    engine = untrained(4, objective="paper")
    torch.testing.assert_close(engine.network.q.moments(torch.randn(5, 64))[1], torch.ones(5, 64))
    assert engine.plan.moments_rate == 1


def test_a_checkpoint_of_another_recipe_is_refused(monkeypatch, tmp_path):
    arguments = (
        as_examples(*images(4)),
        Config(encoder="cnn", epochs=1),
        Monitor(checkpoint=tmp_path / "last"),
    )
    fit(*arguments)
    monkeypatch.setattr(CNN, "defaults", (*CNN.defaults, ({}, {"moments_rate": 1.0})))
    with pytest.raises(InputError, match="another recipe"):
        fit(*arguments)


def test_an_encoders_ood_weights_are_used_and_survive_saving_and_recalibration(monkeypatch):
    weights = dict(zip(PARTS, (3.0, 0.1, 0.2, 0.3, 0.4), strict=True))
    monkeypatch.setattr(CNN, "defaults", (*CNN.defaults, ({}, {"ood_weights": weights})))
    x, y = images(4)
    VBClassifier(encoder="cnn", epochs=1, device="cpu").fit(x[:300], y[:300]).save("run")
    monkeypatch.setattr(CNN, "defaults", CNN.defaults[:-1])
    detector = VBClassifier.load("run", "cpu").recalibrate(x[300:], y[300:])._predictor.steps.ood
    # Each part alone at its median has the p-value 1/2, which lies halfway between 0.6 and 0.4.
    lowest, medians = detector.quantiles[:, 0], detector.quantiles[:, 2:4].mean(1)
    scores = detector.total_surprise(torch.where(torch.eye(5, dtype=torch.bool), medians, lowest))
    np.testing.assert_allclose(scores, -np.log(0.6 * 0.4) / 2 * np.array([*weights.values()]), rtol=1e-3)


@pytest.mark.parametrize(("channels", "levels"), [(1, 4), (3, 0)])
def test_a_resnet_on_colour_images_has_no_class_levels_even_after_recalibration(channels, levels):
    x, y = images(4)
    x = np.stack([x, x.mT, 255 - x][:channels], -1)
    VBClassifier(encoder="resnet20", epochs=1, device="cpu").fit(x[:100], y[:100]).save("run")
    model = VBClassifier.load("run", "cpu").recalibrate(x[100:200], y[100:200])
    assert len(model._predictor.steps.ood.class_levels) == levels


def test_with_a_tail_the_distances_count_only_for_rare_values():
    detector = Detector(Config())
    detector.weigh(dict.fromkeys(PARTS, 1.0), tail=0.2)
    p_values = torch.tensor([1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02])
    detector.quantiles = -p_values.log().expand(5, -1)  # each part has an exponential distribution
    surprises = torch.linspace(0, 9, 19)
    expected = 2 * surprises + 3 * (surprises + np.log(0.2)).relu()
    torch.testing.assert_close(detector.total_surprise(surprises[:, None].expand(-1, 5)), expected)


def test_the_quick_softplus_equals_torchs_in_value_and_gradient():
    x = torch.cat([torch.linspace(-30, 30, 6000), torch.tensor([-1e30, -200, 89, 1e30])]).requires_grad_()
    ours, theirs = softplus(x), torch.nn.functional.softplus(x)
    torch.testing.assert_close(ours, theirs, atol=2e-7, rtol=3e-7)
    gradients = [torch.autograd.grad(values.sum(), x)[0] for values in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
