"""LVVC with correlated dimensions."""

from pyro import distributions as dist
from pyro_vbc.guides.lvvc import LVVC
from torch import Tensor, nn
from torch.distributions import Distribution

RANK = 2


class LowRank(LVVC):
    """q(z|x) = N(μ(h), diag σ(h)² + U(h) U(h)ᵀ), so that z can spread along the line between two classes."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.factor = nn.Linear(dim, dim * RANK)
        # U starts small but not at zero, where its gradient vanishes.
        nn.init.normal_(self.factor.weight, std=0.1 / dim)
        nn.init.zeros_(self.factor.bias)

    def forward(self, features: Tensor) -> Distribution:
        loc, scale = self.moments(features)
        cov_factor = self.factor(features).unflatten(-1, (-1, RANK))
        return dist.LowRankMultivariateNormal(loc, cov_factor, scale**2)
