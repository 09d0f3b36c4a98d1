"""The distance of an input from the nearest cluster of training inputs."""

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.privacy import LEAST_ROWS, averaged_at
from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.utils.devices import is_exporting

_ROWS_PER_CLUSTER = 5
_MAX_CLUSTERS = 1024
_MAX_CENTRE_VALUES = 1 << 18
"""Wide inputs get fewer clusters, so that the centres stay under a megabyte."""
_NUM_KNOTS = 33
_QUANTILE_ROWS = 2000
"""The quantiles of each column are estimated from at most this many rows."""
_K_MEANS_ROUNDS = 3
_CHUNK_ROWS = 256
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
        self.knots, self.ranks = _quantiles(x[:_QUANTILE_ROWS])
        max_clusters = min(_MAX_CLUSTERS, _MAX_CENTRE_VALUES // x.shape[1])
        points = ranked(x[: 2 * max_clusters * _ROWS_PER_CLUSTER], self.knots, self.ranks)
        points, counts = _distinct(points, generator)
        self.centres = _k_means(points, counts, min(max_clusters, len(points) // _ROWS_PER_CLUSTER))
        # Dividing by the whole radius would hide unseen classes, which mostly lie beside wide clusters.
        self.scales = _radii(points, self.centres).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        """[B, E] -> [B]."""
        if not len(self.centres):
            return torch.zeros_like(x[:, 0])
        points = ranked(x, self.knots, self.ranks)
        nearest = _nearest(points, self.centres)
        return (points - self.centres[nearest]).norm(dim=1) / self.scales[nearest]


def ranked(x: Tensor, knots: Tensor, ranks: Tensor) -> Tensor:
    """Replaces each value of x [B, E] by its rank in its column, given knots [E, n] and their ranks [E, n].

    The rank is interpolated linearly between two knots, and is constant beyond the outer knots.
    """
    values = x.T.contiguous()
    if is_exporting():  # ONNX has no binary search
        above = (knots[:, None] < values[..., None]).sum(-1)
    else:
        above = torch.searchsorted(knots, values)
    above = above.clamp(1, knots.shape[1] - 1)
    low_knot = knots.gather(1, above - 1)
    high_knot = knots.gather(1, above)
    low_rank = ranks.gather(1, above - 1)
    high_rank = ranks.gather(1, above)
    fraction = ((values - low_knot) / (high_knot - low_knot).clamp(min=1e-30)).clamp(0, 1)
    return (low_rank + (high_rank - low_rank) * fraction).T


def _quantiles(x: Tensor) -> tuple[Tensor, Tensor]:
    """The quantiles [E, knots] of each column of x [N, E], and their ranks. Ties get their middle rank."""
    # NumPy sorts many times faster than torch.
    ordered = np.sort(x.T.contiguous().cpu().numpy())
    columns = x.new_tensor(ordered)
    knots = x.new_tensor(
        averaged_at(ordered, np.linspace(0, len(x) - 1, _NUM_KNOTS).astype(int))
    ).contiguous()
    below = torch.searchsorted(columns, knots)
    up_to = torch.searchsorted(columns, knots, right=True)
    return knots, (below + up_to) / (2 * len(x))


def _distinct(points: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The distinct rows in their original order, and how often each occurs.

    Rows are compared by a random projection, which is far quicker than by all their values.
    """
    direction = torch.randn(points.shape[1], generator=generator, dtype=torch.float64).to(points.device)
    projections, order = (points.double() @ direction).sort(stable=True)
    is_first = projections.diff(prepend=projections[:1] - 1) > 1e-9
    counts = torch.bincount(is_first.cumsum(0) - 1)
    firsts, original_order = order[is_first].sort()
    return points[firsts], counts[original_order].float()


def _k_means(points: Tensor, counts: Tensor, clusters: int) -> Tensor:
    """The centres after a few rounds of Lloyd's algorithm, which starts from the first points.

    `counts` weights the points. A cluster is dropped if it is so small that its centre would show a row.
    """
    centres = points[:clusters]
    for _ in range(_K_MEANS_ROUNDS):
        if not len(centres):
            break
        nearest = _nearest(points, centres)
        sums = torch.zeros_like(centres).index_add_(0, nearest, points * counts[:, None])
        totals = counts.new_zeros(len(centres)).index_add_(0, nearest, counts)
        is_large = torch.bincount(nearest, minlength=len(centres)) >= LEAST_ROWS
        centres = (sums / totals[:, None])[is_large]
    return centres.contiguous()


def _radii(points: Tensor, centres: Tensor) -> Tensor:
    """Each cluster's root mean square distance from its centre, shrunk toward that of all clusters."""
    if not len(centres):
        return centres.new_zeros(0)
    nearest = _nearest(points, centres)
    squares = (points - centres[nearest]).square().sum(1)
    totals = squares.new_zeros(len(centres)).index_add_(0, nearest, squares)
    sizes = torch.bincount(nearest, minlength=len(centres))
    return ((totals + _PRIOR_ROWS * squares.mean()) / (sizes + _PRIOR_ROWS)).sqrt().clamp(min=1e-6)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    """[N], the index of each point's nearest centre."""
    squared_norms = centres.square().sum(1)
    if is_exporting() or not points.is_cpu or len(points) < _CHUNK_ROWS:
        return torch.addmm(squared_norms, points, centres.T, alpha=-2).argmin(1)
    # On a CPU, NumPy's argmin over chunks that fit the cache takes under half the time.
    # A column of ones brings the norms into the product, which saves a pass over its result.
    weights = torch.cat([-2 * centres.T, squared_norms[None]])
    chunks = (chunk @ weights for chunk in nn.functional.pad(points, (0, 1), value=1.0).split(_CHUNK_ROWS))
    return torch.cat([torch.from_numpy(chunk.detach().numpy().argmin(1)) for chunk in chunks])
