"""Distribution helpers that Pyro lacks."""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, constraints


def diagonal_gaussian(q: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and the standard deviation of q if it is a plain diagonal Gaussian."""
    if isinstance(q, Independent) and isinstance(q.base_dist, Normal):
        return q.base_dist.loc, q.base_dist.scale
    return None


class ClassMixture(TorchDistribution):
    """Σ_c w_c N(m_c, I). `MixtureSameFamily` would build a [rows, C, k] tensor for the same answers."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, weights: Tensor, means: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.weights, self.means = weights / weights.sum(), means
        super().__init__(torch.Size(batch_shape), means.shape[-1:], validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "ClassMixture":
        return ClassMixture(self.weights, self.means, batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        loc = self.means[torch.multinomial(self.weights, shape.numel(), replacement=True).view(shape)]
        return loc.detach() + torch.randn_like(loc)

    def log_prob(self, z: Tensor) -> Tensor:
        squared = z.square().sum(-1, keepdim=True) - 2 * z @ self.means.T + self.means.square().sum(-1)
        return (self.weights.log() - squared / 2).logsumexp(-1) - z.shape[-1] / 2 * math.log(2 * math.pi)
