import numpy as np
import pytest
import scipy.linalg
import torch

from pyro_vbc.encoders.images.cifar_resnet import cifar_resnet
from pyro_vbc.encoders.images.cnn import cnn
from pyro_vbc.encoders.images.resnet34 import resnet34
from pyro_vbc.encoders.stems import ImageStem
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.plugins import registry
from pyro_vbc.predictor.fast.batchnorm import folded
from pyro_vbc.priors._directions import fast_jl, hadamard_transform, spread_directions
from pyro_vbc.priors.jl import JohnsonLindenstraussPrior
from pyro_vbc.priors.orthogonal import OrthogonalPrior


def parameters(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize(("depth", "count"), [(20, 269_722), (56, 853_018), (110, 1_727_962)])
def test_cifar_resnets_have_the_published_sizes(depth, count):
    assert parameters(cifar_resnet(depth, 3)) + 64 * 10 + 10 == count


def test_resnet34_has_torchvisions_size():
    body = resnet34(3)
    assert parameters(body) + 512 * 1000 + 1000 == 21_797_672
    assert body(torch.randn(2, 3, 32, 32)).shape == (2, 512)


def test_guides_add_the_parameters_that_the_paper_counts():
    assert parameters(registry.find("guide", "lvvc")(64)) == 2 * 64 * 65
    assert parameters(registry.find("guide", "fvvc")(64)) == 0


@pytest.mark.parametrize(
    ("build", "shape", "norms"),
    [
        (lambda: cifar_resnet(20, 3), (3, 17, 21), [19, 0]),
        (lambda: cnn(1, 28, 28, 8, 0.1, True), (1, 28, 28), [4, 3]),
        (lambda: cnn(3, 5, 70, 8, 0.1, False), (3, 5, 70), [4, 3]),
    ],
)
def test_folding_keeps_the_function(build, shape, norms):
    encoder, x = Encoder(ImageStem(shape), build()), torch.rand(6, *shape)
    encoder(x)  # moves BatchNorm's statistics off their start
    fast = folded(encoder.eval())
    torch.testing.assert_close(fast.views(fast.stem(x))[0], encoder(x), atol=1e-4, rtol=1e-4)
    # A BatchNorm after max-pooling stays: a negative gain does not commute with the maximum.
    assert [sum("BatchNorm" in type(m).__name__ for m in one.modules()) for one in (encoder, fast)] == norms


def test_hadamard_transform_equals_scipys_matrix():
    np.testing.assert_allclose(hadamard_transform(torch.eye(16)), scipy.linalg.hadamard(16) / 4)


def test_fast_jl_keeps_distances_and_angles_as_the_lemma_says():
    count, epsilon = 40, 0.3
    dim = int(np.ceil(4 * np.log(count) / (epsilon**2 / 2 - epsilon**3 / 3)))
    points = torch.nn.functional.normalize(torch.cat([torch.randn(20, 1500), torch.eye(20, 1500)]))
    images = points @ fast_jl(count, 1500, dim).T
    assert ((torch.pdist(images) / torch.pdist(points)) ** 2 - 1).abs().max() < epsilon
    assert (images @ images.T - points @ points.T).abs().max() < epsilon


@pytest.mark.parametrize(("classes", "dim"), [(2, 2), (10, 64), (7, 9), (64, 64)])
def test_with_room_the_means_are_orthonormal_and_within_a_relus_reach(classes, dim):
    u = spread_directions(classes, dim)
    torch.testing.assert_close(u @ u.T, torch.eye(classes))
    assert u.min() == 0


def test_a_hundred_classes_in_64_dimensions_are_nearly_orthogonal():
    u = spread_directions(100, 64)
    torch.testing.assert_close(u.norm(dim=1), torch.ones(100))
    angles = (u @ u.T)[~torch.eye(100, dtype=bool)].acos().rad2deg()
    assert angles.min() > 55 and abs(angles.mean() - 90) < 1 and angles.std() < 8


@pytest.mark.parametrize(
    ("classes", "dim", "widest"), [(3, 2, -1 / 2), (4, 3, -1 / 3), (6, 3, 0), (100, 64, 0)]
)
def test_crowded_means_come_close_to_the_widest_angles_that_exist(classes, dim, widest):
    """A simplex has the widest for C = k + 1. From there to 2k, it is 90° (Rankin's bound)."""
    u = OrthogonalPrior(classes, dim).directions()
    assert widest - 1e-5 <= (u @ u.T).fill_diagonal_(-1).max() < widest + 0.03


def test_the_papers_map_leaves_some_means_close():
    u = JohnsonLindenstraussPrior(100, 64).directions()
    torch.testing.assert_close(u.norm(dim=1), torch.ones(100))
    assert 0.3 < (u @ u.T).fill_diagonal_(-1).max() < 0.6
