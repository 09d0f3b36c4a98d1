"""mixup, AugMix and the alternating flips."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import kl_divergence
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as reference

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import Split
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.inference.distributions import DiagonalNormal
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.settings.config import Config
from pyro_vbc.training.augment import blended
from pyro_vbc.training.augmix import augmixed, moved, tone_tables
from pyro_vbc.training.batches import _blended_targets, batches
from pyro_vbc.training.svi import SVIStep


def training_set(x, y):
    return TrainingSet(Rows.of(x), y, Split(np.arange(len(y))), np.arange(len(y)))


def test_a_blend_takes_up_to_half_of_its_own_members_previous_image():
    images = torch.rand(2, 500, 1, 2, 2)
    blends, part = blended(images, 0.3)
    weight = part[..., None, None, None]
    torch.testing.assert_close(blends, (1 - weight) * images + weight * images[:, torch.arange(500) - 1])
    assert part.max() <= 0.5 and (part > 0).float().mean() == pytest.approx(0.3, abs=0.05)


def test_mixup_has_the_gradient_of_blended_labels_and_a_blended_prior_mean(network):
    net, x, y, part = network(kl_weight=0.3), torch.randn(6, 5), torch.arange(6) % 3, torch.rand(6) / 2
    step = SVIStep(net, make_elbo("elbo", 50_000, 1), torch.optim.SGD(net.parameters()))
    soft = torch.eye(3)[y].lerp(torch.eye(3)[y.roll(1)], part[:, None])
    q = net.posterior(x)
    expected = -(net.likelihood.logits(q.rsample((50_000,))).log_softmax(-1).mean(0) * soft).sum()
    expected += 0.3 * kl_divergence(q, DiagonalNormal(soft @ net.prior.means())).sum()
    weights = [*net.encoder.parameters(), *net.q.parameters(), *net.likelihood.parameters()]
    targets = _blended_targets(training_set(x.numpy(), y), np.arange(6), part)
    gradients = (torch.autograd.grad(loss, weights) for loss in (step(x, targets), expected))
    torch.testing.assert_close(*gradients, atol=0.06, rtol=0.02)


@pytest.mark.parametrize(
    ("number", "operation", "tolerance"),
    [
        (0, reference.autocontrast, 1),
        (1, reference.equalize, 8),  # Pillow's way rounds the size of a bin
        (2, lambda images: reference.posterize(images, 4), 0),
        (3, lambda images: reference.solarize(images, 0.85 * 255), 0),
    ],
)
def test_the_tones_are_torchvisions(number, operation, tolerance):
    images = (10 + 230 * torch.rand(4, 1, 96, 96) ** 2).byte()
    levels, chosen = images.long().flatten(1), (torch.arange(4) == number)[:, None, None]
    tables = tone_tables(levels, chosen, torch.full((2, 4, 1), 0.5))
    found = 255 * tables.expand(4, 1, 256)[:, 0].gather(1, levels)
    torch.testing.assert_close(found, operation(images).flatten(1).float(), atol=tolerance + 1e-3, rtol=0)


def test_the_moves_are_torchvisions():
    images, amounts = torch.rand(1, 3, 20, 30), torch.eye(5)[:, :, None]
    turned = reference.rotate(images, 9, InterpolationMode.BILINEAR)
    torch.testing.assert_close(moved(images, amounts[0]), turned, atol=1e-4, rtol=0)
    torch.testing.assert_close(moved(images, amounts[3])[..., :-3], images[..., 3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 17, 16), (3, 8, 24), (5, 16, 16)])
def test_augmix_changes_its_share_and_keeps_the_range(shape):
    images = torch.rand(400, *shape)
    images[0] = 0.5  # a flat image has no contrast to stretch
    mixed = augmixed(images, 0.25)
    assert mixed.min() >= 0 and mixed.max() <= 1 + 1e-6
    assert (mixed != images).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.07)


def plan_for(x, y, **settings):
    return prepare(screen(as_examples(x, y), Config()), Config(device="cpu", **settings)).engine.plan


def test_each_image_is_mirrored_in_every_second_epoch(pictures):
    plan = replace(plan_for(*pictures, encoder="fast-cnn"), augment="flip", mixup=0.0, augmix=0.0)
    given = (training_set(pictures[0], torch.arange(90)), 1, plan, nn.Identity())
    epochs = (next(batches(*given, torch.device("cpu"), 7 * e, e)) for e in (0, 1))
    first, second = (x[targets.y.argsort()] for x, targets, _ in epochs)
    assert torch.equal(first, second.flip(3))


def test_when_mixing_is_the_default(pictures):
    x, y = pictures

    def shares(x=x, y=y, **settings):
        plan = plan_for(x, y, **settings)
        return plan.mixup, plan.augmix

    assert shares() == (0.5, 1) and shares(mixup=0) == (0, 1) and shares(epochs=2, augmix=0.2) == (0, 0.2)
    assert shares(augment="flip") == shares(encoder="resnet20") == shares(x[:, :8, :8]) == (0, 0)
    assert shares(x / 50 - 2) == shares(y=np.eye(3)[y]) == (0, 0)
    with pytest.raises(InputError, match="needs pixels"):
        shares(x / 50 - 2, augmix=1)
    with pytest.raises(InputError, match="need images"):
        shares(x[:, 0, 0], mixup=1)


@pytest.mark.parametrize("settings", [{"members": 2}, {"objective": "paper"}, {"class_weight": "balanced"}])
@pytest.mark.parametrize("sets", [False, True])
def test_blended_images_train(pictures, settings, sets):
    x, y = pictures[0], np.eye(3)[pictures[1]] if sets else pictures[1]
    assert VBClassifier(epochs=8, mixup=1, augmix=1, **settings).fit(x, y).score(x, y) > 0.9
