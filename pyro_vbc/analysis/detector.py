"""The default OOD score. It is fitted on familiar rows alone.

Each part fails somewhere. Entropy and the direction of the features find unseen classes, and miss inputs
in the wrong unit; the two raw distances find those, and say little about unseen classes. So each part
becomes a surprise, -log of its p-value among validation rows. The first two are averaged, and the other
two add only what exceeds a p-value of 0.1.
"""

import math

import torch
from torch import Tensor, nn

from pyro_vbc.mahalanobis import Mahalanobis

PARTS = ("entropy", "direction", "distance", "input_distance")
_TAIL_SHARES = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02)
_QUIET = -math.log(0.1)


class Detector(nn.Module):
    quantiles: Tensor
    surprises: Tensor

    def __init__(self, dim: int, early_width: int, num_means: int) -> None:
        super().__init__()
        self.direction = Mahalanobis(dim, num_means)
        self.distance = Mahalanobis(dim, num_means)
        self.input_distance = Mahalanobis(early_width, num_means)
        self.register_buffer("quantiles", torch.zeros(len(PARTS), len(_TAIL_SHARES)))
        self.register_buffer("surprises", -torch.tensor(_TAIL_SHARES).log())

    def fit_distances(self, features: Tensor, early: Tensor, y: Tensor) -> None:
        """From training rows. Label sets have no class means, so they share one."""
        groups = y if y.ndim == 1 else torch.zeros(len(y), dtype=torch.long)
        self.direction.fit(nn.functional.normalize(features, dim=1), groups)
        self.distance.fit(features, groups)
        self.input_distance.fit(early, groups)

    def fit_surprise(self, parts: Tensor) -> None:
        """From the `parts` of validation rows."""
        quantiles = parts.quantile(1 - torch.tensor(_TAIL_SHARES), dim=0).T
        # Tied rows would make the map a step, and the score would then hang on rounding errors.
        least = 1e-3 * quantiles.abs().amax(1, keepdim=True).clamp(min=1e-2)
        steps = quantiles.diff(dim=1).maximum(least)
        self.quantiles.copy_(torch.cat([quantiles[:, :1], steps], 1).cumsum(1))

    def parts(self, entropy: Tensor, features: Tensor, early: Tensor) -> Tensor:
        """[B, 4], in the order of PARTS. Features beyond the first `dim` are not the embedding's."""
        features = features[:, : len(self.distance.centre)]
        unit = nn.functional.normalize(features, dim=1)
        return torch.stack(
            [entropy, self.direction(unit), self.distance(features), self.input_distance(early)], 1
        )

    def forward(self, parts: Tensor) -> Tensor:
        """[B, 4] -> [B]. Piecewise linear between the quantiles, with an exponential tail beyond them."""
        q, s = self.quantiles, self.surprises
        passed = ((parts.unsqueeze(-1) - q[:, :-1]) / (q[:, 1:] - q[:, :-1])).clamp(0, 1)
        tail_slope = (s[-1] - s[-4]) / (q[:, -1] - q[:, -4])
        surprise = passed @ (s[1:] - s[:-1]) + (parts - q[:, -1]).relu() * tail_slope
        return surprise[:, :2].mean(1) + (surprise[:, 2:] - _QUIET).relu().sum(1)
