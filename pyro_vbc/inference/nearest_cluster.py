"""The distance of an input from the nearest cluster of training inputs."""

import torch
from torch import Tensor

from pyro_vbc.inference.k_means import distinct_points, k_means, nearest_centre
from pyro_vbc.inference.ranks import column_quantiles, ranked
from pyro_vbc.inference.sized import SizedByData

_ROWS_PER_CLUSTER = 5
_MAX_CLUSTERS = 1024
_MAX_CENTRE_VALUES = 1 << 18
"""Wide inputs get fewer clusters, so that the centres stay under a megabyte."""
_PRIOR_ROWS = 2
"""A cluster's radius is shrunk toward the overall radius, which counts as this many rows."""


class NearestCluster(SizedByData):
    """Euclidean distance to the nearest k-means centre, after each column is replaced by its rank.

    It finds a row whose cells are each ordinary, in a combination that never occurs. Unfitted, it gives 0.
    """

    knots: Tensor
    """[E, knots], the quantiles of each column."""
    ranks: Tensor
    """[E, knots], the ranks of those quantiles, from 0 to 1."""
    centres: Tensor
    """[clusters, E], in ranks."""
    scales: Tensor
    """[clusters], what a distance from each centre is divided by. It is larger in a sparse region."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("knots", "ranks", "centres"):
            self.register_buffer(name, torch.zeros(0, 0))
        self.register_buffer("scales", torch.zeros(0))

    def fit(self, x: Tensor) -> None:
        """Fits to training rows x [N, E]."""
        generator = torch.Generator().manual_seed(0)
        x = x[torch.randperm(len(x), generator=generator)]
        self.knots, self.ranks = column_quantiles(x)
        max_clusters = min(_MAX_CLUSTERS, _MAX_CENTRE_VALUES // x.shape[1])
        points = ranked(x[: 2 * max_clusters * _ROWS_PER_CLUSTER], self.knots, self.ranks)
        points, counts = distinct_points(points, generator)
        self.centres = k_means(points, counts, min(max_clusters, len(points) // _ROWS_PER_CLUSTER))
        # Dividing by the whole radius would hide unseen classes, which mostly lie beside wide clusters.
        self.scales = _radii(points, self.centres).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        """[B, E] -> [B]."""
        if not len(self.centres):
            return torch.zeros_like(x[:, 0])
        points = ranked(x, self.knots, self.ranks)
        nearest = nearest_centre(points, self.centres)
        return (points - self.centres[nearest]).norm(dim=1) / self.scales[nearest]


def _radii(points: Tensor, centres: Tensor) -> Tensor:
    """Each cluster's root mean square distance from its centre, shrunk toward that of all clusters."""
    if not len(centres):
        return centres.new_zeros(0)
    nearest = nearest_centre(points, centres)
    squares = (points - centres[nearest]).square().sum(1)
    totals = squares.new_zeros(len(centres)).index_add_(0, nearest, squares)
    sizes = torch.bincount(nearest, minlength=len(centres))
    return ((totals + _PRIOR_ROWS * squares.mean()) / (sizes + _PRIOR_ROWS)).sqrt().clamp(min=1e-6)
