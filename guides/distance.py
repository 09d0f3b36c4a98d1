"""LVVC with a variance that grows far from the training embeddings. Plain LVVC's variance shrinks there."""

import torch
from pyro_vbc.guides.lvvc import LVVC
from torch import Tensor

from pyro_vbc.inference.mahalanobis import Mahalanobis
from pyro_vbc.inference.sized import SizedByData

# Chosen on validation rows and the spare corruptions. Steeper growth costs likelihood on familiar rows.
FAMILIAR_SHARE = 0.95
POWER = 1.5


class DistanceAware(LVVC, SizedByData):
    """q(z|x) = N(μ(h), (σ(h) · max(1, d(h) / r)^a)²).

    d is the Mahalanobis distance from the features h to the nearest class, and the radius r holds 95% of
    the training rows. Both are known only after training, so training is exactly that of LVVC.

    Calibration adds a second variance inflation, from the low-level features. It sets the power a to 0 if
    the two factors together would make q too wide.
    """

    batchable = True
    keeps_spread = True  # calibrating on familiar rows would narrow q, whose width is for unfamiliar ones
    distance_aware = True
    radius: Tensor
    power: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.distance = Mahalanobis(dim, 1)
        self.register_buffer("radius", torch.tensor(torch.finfo().max))
        self.register_buffer("power", torch.tensor(POWER))

    def observe(self, features: Tensor, y: Tensor) -> None:
        groups = y if y.ndim == 1 else y.new_zeros(len(y), dtype=torch.long)  # label sets share one mean
        self.distance.fit(features, groups)
        self.radius = self.distance(features).quantile(FAMILIAR_SHARE, dim=-1).clamp(min=1)

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = super().moments(features)
        if self.training:
            return loc, scale
        member_shape = (-1, *[1] * (features.ndim - 2))
        radius = self.radius.view(member_shape)
        power = self.power.view(member_shape)
        # The cap keeps the draws finite for absurd inputs. The prediction stops changing long before it.
        inflation = (self.distance(features) / radius).clamp(1.0, 1e3) ** power
        return loc, scale * inflation.unsqueeze(-1)
