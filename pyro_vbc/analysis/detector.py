"""The default OOD score. It is fitted on familiar rows alone.

Each part fails somewhere. Entropy and the direction of the features find unseen classes, and miss inputs
in the wrong unit; the two raw distances find those, and say little about unseen classes. So each part
becomes a surprise, -log of its p-value among validation rows. The first two are averaged, and the other
two add only what exceeds a p-value of 0.1.
"""

import math

import torch
from torch import Tensor, nn

PARTS = ("entropy", "direction", "distance", "input_distance")
_TAIL_SHARES = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02)
_QUIET = -math.log(0.1)


class Mahalanobis(nn.Module):
    """Distance to the nearest class mean, under one covariance for all classes."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def __init__(self, width: int, num_means: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("means", torch.zeros(num_means, width))

    def fit(self, x: Tensor, groups: Tensor) -> None:
        self.centre.copy_(x.mean(0))
        x = (x - self.centre).double()
        sizes = torch.bincount(groups, minlength=len(self.means)).clamp(min=1).unsqueeze(1)
        means = x.new_zeros(self.means.shape).index_add_(0, groups, x) / sizes
        residuals = x - means[groups]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
        # Few rows leave some directions with no spread at all; the floor grows as rows get scarce.
        share = min(1.0, max(1e-3, 0.1 * x.shape[1] / len(x)))
        floor = share * variances.mean() + 1e-6 * x.square().mean() + 1e-12
        whitening = axes / (variances.clamp(min=0) + floor).sqrt()
        self.whitening.copy_(whitening)
        self.means.copy_(means @ whitening)

    def forward(self, x: Tensor) -> Tensor:
        white = (x - self.centre) @ self.whitening
        nearest = (self.means.square().sum(1) - 2 * white @ self.means.T).argmin(1)
        return (white - self.means[nearest]).norm(dim=1)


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
