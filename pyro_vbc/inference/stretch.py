"""Variance inflation: widens a distance-aware guide for rows whose low-level features are unfamiliar."""

import torch
from torch import Tensor, nn

from pyro_vbc.inference.mahalanobis import Mahalanobis


class Stretch(nn.Module):
    """The variance inflation, as a factor on q's standard deviation: min(max(1, d / radius)^power, most).

    d is the Mahalanobis distance from a row's low-level features to the nearest class.
    The inflation is off until that distance is fitted.
    """

    radius: Tensor
    """The distance up to which the factor is 1."""
    power: Tensor
    most: Tensor
    """The upper limit of the factor."""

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
        relative_distance = (self.distance(low_level_features) / self.radius).clamp(min=1)
        inflation = (relative_distance**self.power).minimum(self.most)
        return inflation[:, None]
