"""The distance behind the OOD score and the distance-aware guide."""

import torch
from torch import Tensor

from pyro_vbc.inference.sized import SizedByData


class Mahalanobis(SizedByData):
    """Distance to the nearest class mean, under one covariance for all classes.

    Its buffers take their sizes from the rows that it is fitted to, or from the state that it loads.
    """

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def __init__(self, width: int = 0, num_means: int = 0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("means", torch.zeros(num_means, width))

    def fit(self, x: Tensor, groups: Tensor) -> None:
        """From rows x [N, width], or each member's [M, N, width], and the class [N] of each row."""
        each = [_fitted(own, groups) for own in x.reshape(-1, *x.shape[-2:])]
        fitted = map(torch.stack, zip(*each, strict=True)) if x.ndim == 3 else each[0]
        self.centre, self.whitening, self.means = fitted

    def join(self, members: list["Mahalanobis"]) -> None:
        """Becomes these fitted distances, one for each member."""
        self.centre = torch.stack([member.centre for member in members])
        self.whitening = torch.stack([member.whitening for member in members])
        # A member may lack the last classes. A repeated mean leaves the nearest one as it is.
        most = max(len(member.means) for member in members)
        self.means = torch.stack([member.means[torch.arange(most) % len(member.means)] for member in members])

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] -> [...]. If it was fitted to members, they are the first axis."""
        white = (x.flatten(self.centre.ndim - 1, -2) - self.centre.unsqueeze(-2)) @ self.whitening
        nearest = (self.means.square().sum(-1).unsqueeze(-2) - 2 * white @ self.means.mT).argmin(
            -1, keepdim=True
        )
        return (white - self.means.gather(-2, nearest.expand_as(white))).norm(dim=-1).view(x.shape[:-1])


def _fitted(x: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    centre = x.mean(0)
    x = (x - centre).double()
    sizes = torch.bincount(groups).clamp(min=1).unsqueeze(1)
    means = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, groups, x) / sizes
    least = 1e-6 * x.square().mean()
    residuals = x.sub_(means[groups])
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
    # Few rows leave some directions with no spread at all; the floor grows as rows get scarce.
    share = min(1.0, max(1e-3, 0.1 * x.shape[1] / len(x)))
    floor = share * variances.mean() + least + 1e-12
    whitening = axes / (variances.clamp(min=0) + floor).sqrt()
    return centre, whitening.float().contiguous(), (means @ whitening).float()
