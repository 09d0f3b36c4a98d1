"""The distance behind the OOD score and the distance-aware guide."""

import torch
from torch import Tensor, nn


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
        nearest = (self.means.square().sum(1) - 2 * white @ self.means.T).argmin(-1)
        return (white - self.means[nearest]).norm(dim=-1)
