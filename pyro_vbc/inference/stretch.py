"""The factor by which a distance-aware guide's spread grows with the distance of the low-level features."""

import torch
from torch import Tensor, nn

from pyro_vbc.inference.mahalanobis import Mahalanobis


class Stretch(nn.Module):
    """max(1, d(e) / r)^a up to a limit, where d is the distance to the nearest class. Unfitted, it is off."""

    radius: Tensor
    power: Tensor
    most: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.distance = Mahalanobis()
        self.register_buffer("radius", torch.ones(()))
        self.register_buffer("power", torch.zeros(()))
        self.register_buffer("most", torch.ones(()))

    @property
    def is_on(self) -> bool:
        return len(self.distance.centre) > 0

    def forward(self, low_level_features: Tensor) -> Tensor:
        """[B, E] -> [B, 1]."""
        return ((self.distance(low_level_features) / self.radius).clamp(min=1) ** self.power).minimum(
            self.most
        )[:, None]
