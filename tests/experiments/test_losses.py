"""Each loss against a case worked by hand from its formula."""

from math import cos, exp, log, pi, sin, sqrt

import pytest
import torch
from baselines import losses


def identity_head(kind):
    likelihood = kind(2, 2)
    for name, parameter in likelihood.named_parameters():
        parameter.data = torch.eye(2) if "weight" in name else torch.zeros(2)
    return likelihood


def loss_of(likelihood, z, y):
    return likelihood.loss(torch.tensor(z), torch.tensor(y)).tolist()


def nll(true, other):
    return log(1 + exp(other - true))


def test_focal():
    assert loss_of(identity_head(losses.Focal), [[log(3), 0]], [0]) == pytest.approx(
        [-(0.25**2) * log(0.75)], rel=1e-5
    )


def test_anchor():
    expected = -log(0.75) - sqrt(1 + 0.5 - 0.7) * log(0.5)
    assert loss_of(identity_head(losses.Anchor), [[log(3), 0]], [0]) == pytest.approx([expected])


def test_orthogonal_projection():
    extra = (1 - sqrt(0.5)) + 0.5 * (0 + sqrt(0.5)) / 2
    got = loss_of(identity_head(losses.OrthogonalProjection), [[1.0, 0], [1, 1], [0, -2]], [0, 0, 1])
    assert got == pytest.approx([nll(1, 0) + extra, nll(1, 1) + extra, nll(-2, 0) + extra])


@pytest.mark.parametrize(("step", "blend"), [(0, 1000), (75, 100), (10**5, 5)])
@pytest.mark.parametrize(("angle", "psi"), [(pi / 6, cos(4 * pi / 6)), (pi / 3, -cos(4 * pi / 3) - 2)])
def test_sphereface(step, blend, angle, psi):
    likelihood = identity_head(losses.SphereFace)
    likelihood.head.weight.data *= 7  # the length of a class's weights does not count
    likelihood.step.fill_(step)
    target = 2 * (blend * cos(angle) + psi) / (1 + blend)
    got = loss_of(likelihood, [[2 * cos(angle), 2 * sin(angle)]], [0])
    assert got == pytest.approx([nll(target, 2 * sin(angle))], rel=1e-5) and likelihood.step == step + 1


def test_rbf_softmax():
    assert loss_of(identity_head(losses.RBFSoftmax), [[1.0, 0]], [0]) == pytest.approx(
        [nll(4, 4 * exp(-2 / 1.8))], rel=1e-5
    )
