"""Unit vectors for the class means, as far apart as the latent space allows."""

import math

import torch
from torch import Tensor, nn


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
    """[C, k] unit vectors: orthogonal when k ≥ C, nearly so otherwise."""
    if dim >= num_classes:
        # Disjoint blocks of coordinates have no negative entry, so a mean that comes out of a ReLU
        # can reach them. Random orthogonal vectors leave FVVC at chance.
        class_of_coordinate = torch.arange(dim) * num_classes // dim
        vectors = nn.functional.one_hot(class_of_coordinate, num_classes).T.float()
    else:
        vectors = fast_jl(num_classes, num_classes, dim).T
    # At practical values of k, the Johnson–Lindenstrauss map does not keep the lengths near 1.
    return nn.functional.normalize(vectors, dim=1).contiguous()
