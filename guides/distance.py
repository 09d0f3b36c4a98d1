"""LVVC whose spread grows away from the training embeddings, where LVVC's own shrinks."""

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

    d is the Mahalanobis distance to the nearest class, and r holds 95% of the training rows. Both are
    known only after training, which is therefore exactly LVVC's. Calibration adds a factor for the
    low-level features, and sets a to 0 where the two together would be too wide.
    """

    batchable = True
    keeps_spread = True  # familiar rows would narrow it, and it is there for the others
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
        # The cap keeps the draws finite for absurd inputs. The prediction stops changing long before it.
        each_member = (-1, *[1] * (features.ndim - 2))
        radius, power = self.radius.view(each_member), self.power.view(each_member)
        stretch = (self.distance(features) / radius).clamp(1.0, 1e3) ** power
        return loc, scale * stretch.unsqueeze(-1)
