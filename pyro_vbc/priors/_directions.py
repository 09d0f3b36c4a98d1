"""Unit vectors for the class means, as far apart as the latent space allows."""

import math

import torch
from torch import Tensor, nn

_MOST_STEPS = 150
_MOST_WORK = 1 << 32
"""All steps together take at most about this many multiply-adds. Over 4,096 classes get no step."""
_FIRST_STEP = 0.1
"""About this many radians."""
_FOCUS = 20.0
"""A neighbour pushes in proportion to exp(this · their cosine)."""


def hadamard_transform(x: Tensor) -> Tensor:
    """The orthonormal Walsh–Hadamard transform of the rows of x [n, d], for d a power of 2."""
    n, d = x.shape
    width = 1
    while width < d:
        first, second = x.reshape(n, -1, 2, width).unbind(2)
        x = torch.stack([first + second, first - second], 2)
        width *= 2
    return x.reshape(n, d) / math.sqrt(d)


def fast_jl(num_points: int, in_dim: int, out_dim: int) -> Tensor:
    """The matrix [out_dim, in_dim] of a fast Johnson–Lindenstrauss map, f(x) = P·H·D·x / √k.

    P is a sparse Gaussian matrix, H is the Hadamard transform, and D holds random signs.
    """
    d = 1 << (in_dim - 1).bit_length()  # rounded up to a power of 2
    density = min(math.log(num_points) ** 2 / d, 1.0)
    sparse = torch.randn(out_dim, d) * (torch.rand(out_dim, d) < density) / math.sqrt(density)
    signs = torch.randint(2, (d,)) * 2 - 1
    # H is symmetric, so transforming the rows of P gives P·H.
    return (hadamard_transform(sparse) * signs)[:, :in_dim] / math.sqrt(out_dim)


def spread_directions(num_classes: int, dim: int) -> Tensor:
    """[C, k] unit vectors: orthogonal when k ≥ C, and otherwise as far apart as a short search finds."""
    if dim < num_classes:
        return _pushed_apart(_units(torch.randn(num_classes, dim)))
    # Disjoint blocks of coordinates have no negative entry, so a mean that comes out of a ReLU
    # can reach them. Random orthogonal vectors leave FVVC at chance.
    class_of_coordinate = torch.arange(dim) * num_classes // dim
    return _units(nn.functional.one_hot(class_of_coordinate, num_classes).T.float())


def jl_directions(num_classes: int, dim: int) -> Tensor:
    """[C, k], a Johnson–Lindenstrauss map of the C unit vectors. Some pairs may be only 60° apart."""
    # At practical values of k, the map does not keep the lengths near 1.
    return _units(fast_jl(num_classes, num_classes, dim).T)


def _pushed_apart(directions: Tensor) -> Tensor:
    """Moves each direction away from its nearest neighbours, in ever smaller steps."""
    num_classes, dim = directions.shape
    steps = min(_MOST_STEPS, _MOST_WORK // (num_classes**2 * max(dim, 256)))
    for step in range(steps):
        cosines = (directions @ directions.T).fill_diagonal_(-math.inf)
        neighbours = (_FOCUS * cosines).softmax(1) @ directions
        along_sphere = neighbours - (neighbours * directions).sum(1, keepdim=True) * directions
        directions = _units(directions - _FIRST_STEP * (1 - step / steps) * _units(along_sphere))
    return directions


def _units(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors, dim=1).contiguous()
