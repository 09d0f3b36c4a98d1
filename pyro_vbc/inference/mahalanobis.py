"""The distance behind the OOD score and the distance-aware guide."""

import torch
from torch import Tensor

from pyro_vbc.data.privacy import LEAST_ROWS
from pyro_vbc.inference.sized import SizedByData

_FEW_MEANS = 8
"""Up to this many, measuring the distance to each mean is quicker than searching for the nearest."""


class Mahalanobis(SizedByData):
    """Distance to the nearest class mean, under one covariance for all classes.

    Its buffers take their sizes from the rows that it is fitted to, or from the state that it loads.
    """

    centre: Tensor
    """[width], the mean of all rows. Fitted to an ensemble, every buffer has a leading member axis."""
    whitening: Tensor
    """[width, width], which maps centred rows to a space where the covariance is the identity."""
    means: Tensor
    """[classes, width], the class means in that whitened space."""

    def __init__(self, width: int = 0, num_means: int = 0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("means", torch.zeros(num_means, width))

    def fit(self, x: Tensor, groups: Tensor) -> None:
        """Fits to rows x [N, width], or to each member's [M, N, width]. `groups` [N] holds their classes."""
        if x.ndim == 3:
            fits = [_fit_gaussians(rows, groups) for rows in x]
            self.centre, self.whitening, self.means = map(torch.stack, zip(*fits, strict=True))
        else:
            self.centre, self.whitening, self.means = _fit_gaussians(x, groups)

    def join(self, members: list["Mahalanobis"]) -> None:
        """Stacks the buffers of distances that were fitted separately, one for each member."""
        self.centre = torch.stack([member.centre for member in members])
        self.whitening = torch.stack([member.whitening for member in members])
        # A member may lack the last classes. A repeated mean leaves the nearest one as it is.
        num_means = max(len(member.means) for member in members)
        padded = [member.means[torch.arange(num_means) % len(member.means)] for member in members]
        self.means = torch.stack(padded)

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] -> [...]. If it was fitted to an ensemble, the first axis is the member axis."""
        rows = x.flatten(self.centre.ndim - 1, -2) - self.centre.unsqueeze(-2)
        to_nearest = self._to_each_mean if self.means.shape[-2] <= _FEW_MEANS else self._by_products
        return to_nearest(rows).view(x.shape[:-1])

    def _to_each_mean(self, rows: Tensor) -> Tensor:
        whitened = self.whitening.mT @ rows.mT  # with the rows last, the sums vectorise
        squares = [(whitened - mean.unsqueeze(-1)).square().sum(-2) for mean in self.means.unbind(-2)]
        return torch.stack(squares).amin(0).clamp(min=1e-30).sqrt()  # the root has no gradient at 0

    def _by_products(self, rows: Tensor) -> Tensor:
        """One product finds the nearest mean. It rounds too coarsely to give the distance itself."""
        whitened = rows @ self.whitening
        # The squared distances without the row's squared norm, which is the same for every class.
        scores = self.means.square().sum(-1).unsqueeze(-2) - 2 * whitened @ self.means.mT
        nearest = scores.argmin(-1, keepdim=True)
        nearest_means = self.means.gather(-2, nearest.expand_as(whitened))
        return (whitened - nearest_means).norm(dim=-1)


def _fit_gaussians(x: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, the whitening matrix and the whitened class means of rows x [N, width]."""
    centre = x.mean(0)
    x = (x - centre).double()
    means = _class_means(x, groups)
    min_ridge = 1e-6 * x.square().mean()
    residuals = x.sub_(means[groups])
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
    # Few rows leave some directions with no variance at all, so the ridge grows as rows get scarce.
    shrinkage = min(1.0, max(1e-3, 0.1 * x.shape[1] / len(x)))
    ridge = shrinkage * variances.mean() + min_ridge + 1e-12
    whitening = axes / (variances.clamp(min=0) + ridge).sqrt()
    return centre, whitening.float().contiguous(), (means @ whitening).float()


def _class_means(x: Tensor, groups: Tensor) -> Tensor:
    """[classes, width], from centred rows x. The mean of a tiny class would show its rows.

    So such classes share one mean. If they are tiny even together, they get the mean of all rows, which is 0.
    """
    sizes = torch.bincount(groups).unsqueeze(1)
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, groups, x)
    is_tiny = sizes < LEAST_ROWS
    pooled_size = (sizes * is_tiny).sum()
    pooled_mean = (sums * is_tiny).sum(0) / pooled_size.clamp(min=1) * (pooled_size >= LEAST_ROWS)
    return torch.where(is_tiny, pooled_mean, sums / sizes.clamp(min=1))
