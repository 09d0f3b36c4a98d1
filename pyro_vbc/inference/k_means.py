"""Cluster centres that may be saved, because each is the mean of several different rows."""

import torch
from torch import Tensor, nn

from pyro_vbc.data.privacy import LEAST_ROWS
from pyro_vbc.utils.devices import is_exporting

_K_MEANS_ROUNDS = 3
_CHUNK_ROWS = 256


def distinct_points(points: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The distinct rows in their original order, and how often each occurs.

    Rows are compared by a random projection, which is far quicker than by all their values.
    """
    direction = torch.randn(points.shape[1], generator=generator, dtype=torch.float64).to(points.device)
    projections, order = (points.double() @ direction).sort(stable=True)
    is_first = projections.diff(prepend=projections[:1] - 1) > 1e-9
    counts = torch.bincount(is_first.cumsum(0) - 1)
    firsts, original_order = order[is_first].sort()
    return points[firsts], counts[original_order].float()


def k_means(points: Tensor, counts: Tensor, clusters: int) -> Tensor:
    """The centres after a few rounds of Lloyd's algorithm, which starts from the first points.

    `counts` weights the points. A cluster is dropped if it is so small that its centre would show a row.
    """
    centres = points[:clusters]
    for _ in range(_K_MEANS_ROUNDS):
        if not len(centres):
            break
        nearest = nearest_centre(points, centres)
        sums = torch.zeros_like(centres).index_add_(0, nearest, points * counts[:, None])
        totals = counts.new_zeros(len(centres)).index_add_(0, nearest, counts)
        is_large = torch.bincount(nearest, minlength=len(centres)) >= LEAST_ROWS
        centres = (sums / totals[:, None])[is_large]
    return centres.contiguous()


def nearest_centre(points: Tensor, centres: Tensor) -> Tensor:
    """[N], the index of each point's nearest centre."""
    squared_norms = centres.square().sum(1)
    if is_exporting() or not points.is_cpu or len(points) < _CHUNK_ROWS:
        return torch.addmm(squared_norms, points, centres.T, alpha=-2).argmin(1)
    # On a CPU, NumPy's argmin over chunks that fit the cache takes under half the time.
    # A column of ones brings the norms into the product, which saves a pass over its result.
    weights = torch.cat([-2 * centres.T, squared_norms[None]])
    chunks = (chunk @ weights for chunk in nn.functional.pad(points, (0, 1), value=1.0).split(_CHUNK_ROWS))
    return torch.cat([torch.from_numpy(chunk.detach().numpy().argmin(1)) for chunk in chunks])
