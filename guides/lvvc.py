"""Learnable-variance variational classifier (equations 8 and 9 of "Variational Bayes Classifier")."""

import math

from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.distributions import DiagonalNormal, softplus
from pyro_vbc.inference.encoder import Roles
from pyro_vbc.settings.plan import Role

MIN_SCALE = 1e-4


class LVVC(Guide):
    """q(z|x) = N(μ(h), σ(h)²) with two affine maps of the features h: 2k(k+1) parameters."""

    batchable = True

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.loc = nn.Linear(dim, dim)
        self.scale = nn.Linear(dim, dim)
        # Start as FVVC, μ = h and σ = 1, where the KL term's gradient for σ is zero.
        nn.init.eye_(self.loc.weight)
        nn.init.zeros_(self.loc.bias)
        nn.init.zeros_(self.scale.weight)
        self.start_at(1.0)

    def start_at(self, sigma: float) -> None:
        """Sets the σ that training starts from."""
        nn.init.constant_(self.scale.bias, math.log(math.expm1(sigma - MIN_SCALE)))

    def parameter_roles(self) -> Roles:
        return {Role.MOMENTS: [*self.loc.parameters(), *self.scale.parameters()]}

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ, each [B, k]."""
        return self.loc(features), softplus(self.scale(features)) + MIN_SCALE

    def forward(self, features: Tensor) -> Distribution:
        return DiagonalNormal(*self.moments(features), checked=True)
