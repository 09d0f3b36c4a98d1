"""Finds the rows of a batch that crowd where the source had few.

A row's crowding is the log of the batch's density around it, over the source's density there.
To this is added how much more surprising its OOD score is than those of the source's rows there.
The sum is averaged over the row's neighbours in the batch. The rows of a new kind are each other's
neighbours, so the average also finds those of them that look ordinary.

The settings were chosen on other classes of `segment`, the digits and CLINC150 than those reported.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.predictor.posthoc.density import Density

CROWDED = 0.8
"""A row with a higher score is refused. It is then about twice as likely to be new as to be familiar."""
_CORE_SCORE = 1.5
_CORE_SHARE = 0.01
_LEAST_CORE_ROWS = 3
"""Chance gives a few rows a high score. A new kind also has a core of rows with a far higher one."""
_MOST_ANCHORS = 3000
"""In a larger batch, this many random rows are scored. The others take their neighbours' scores."""
_MOST_COPIES = 0.02
"""A row whose copies are more than this share of a batch takes no part."""
_COUNTED_NEIGHBOURS = 10
_AVERAGED_NEIGHBOURS = 5
_NEAREST_CLUSTERS = 3
_MOST_BIAS = math.log(2)
"""Clusters are smoother than rows, so even familiar rows seem a little crowded. This much is taken off."""
_FEW_FEATURES = 10
"""With fewer, the OOD score only says where a row lies, and would make the source's edge seem new."""
_CHUNK_ROWS = 2048


def crowding_scores(
    density: Density,
    places: np.ndarray,
    surprises: np.ndarray,
    growth: np.ndarray,
    independent_rows: float,
    num_classes: int,
) -> np.ndarray:
    """[N], for rows at `places` [N, D]. `growth` [N] is the crowding that the classes' shares explain.

    Rows of one group crowd by nature, so no more rows are compared than there are independent ones.
    """
    points = torch.from_numpy(places)
    size = min(_MOST_ANCHORS, len(points), max(round(independent_rows), 2 * _COUNTED_NEIGHBOURS))
    sampled, others = np.split(np.random.default_rng(0).permutation(len(points)), [size])
    # Copies of a row count toward the density. As neighbours they would only repeat each other.
    _, firsts, anchor_of_sampled, copies = np.unique(
        _fingerprints(places[sampled]), return_index=True, return_inverse=True, return_counts=True
    )
    sample = sampled[firsts]
    anchors = points[sample]
    among_anchors = _squared_distances(anchors, anchors)
    # The expected squared distance from a row of each cluster.
    from_clusters = _squared_distances(anchors, density.centres.cpu()) + density.variances.cpu()
    nearest = from_clusters.topk(_NEAREST_CLUSTERS, largest=False)

    # The ball around each anchor holds some other anchors, and at least two clusters.
    counted = min(_COUNTED_NEIGHBOURS, max(3, len(anchors) // 20), len(anchors) - 1)
    averaged = min(_AVERAGED_NEIGHBOURS + 1, len(anchors))  # an anchor is its own nearest
    neighbours = among_anchors.topk(max(counted + 1, averaged), largest=False)
    radius = neighbours.values[:, counted].maximum(nearest.values[:, 1])
    radius = radius[:, None] * 1.0001 + 1e-6
    found = (among_anchors <= radius).float() @ torch.from_numpy(copies / growth[sample]).float()
    expected = size * (from_clusters <= radius).float() @ density.shares.cpu()
    crowding = ((found + 1) / (expected + 1)).log().clamp(min=-1)

    excess_surprise = torch.from_numpy(surprises[sample]) - density.surprises.cpu()[nearest.indices].mean(1)
    spreads = (density.centres - density.centres.mean(0)).square_().mean(0)  # `var` is far slower
    if (spreads > 1e-6).sum() < _FEW_FEATURES:
        excess_surprise.zero_()
    nearest_anchors = torch.empty(len(points), averaged, dtype=torch.long)
    nearest_anchors[sampled] = neighbours.indices[anchor_of_sampled, :averaged]
    for start in range(0, len(others), _CHUNK_ROWS):
        chunk = others[start : start + _CHUNK_ROWS]
        distances = _squared_distances(points[chunk], anchors)
        nearest_anchors[chunk] = distances.topk(averaged, largest=False).indices
    of_anchors = torch.stack([crowding, excess_surprise.float()], 1)[neighbours.indices[:, :averaged]].mean(1)
    crowding, excess_surprise = of_anchors[nearest_anchors].mean(1).T
    bias = float(crowding.median().clamp(0, _MOST_BIAS))
    # If the classes have very few rows each, neighbours are seldom of one kind, and the scores are noisy.
    allowance = CROWDED * max(0.0, 1 - len(points) / (num_classes * _AVERAGED_NEIGHBOURS))
    return (crowding - bias + excess_surprise - allowance).numpy()


def is_mass_repeat(places: np.ndarray) -> np.ndarray:
    """[N] booleans. The clusters cannot show a row that makes up much of the source, so it would seem new."""
    _, kinds, copies = np.unique(_fingerprints(places), return_inverse=True, return_counts=True)
    return copies[kinds] > max(_AVERAGED_NEIGHBOURS, _MOST_COPIES * len(places))


def has_core(scores: np.ndarray, least_score: float = _CORE_SCORE) -> bool:
    return bool((scores > least_score).sum() >= max(_LEAST_CORE_ROWS, _CORE_SHARE * len(scores)))


def _fingerprints(places: np.ndarray) -> np.ndarray:
    """[N] numbers that are equal for rows whose places are equal up to rounding."""
    direction = np.random.default_rng(0).normal(size=places.shape[1])
    chunks = np.split(places, range(_CHUNK_ROWS, len(places), _CHUNK_ROWS))
    return np.concatenate([chunk.round(3).astype(float) @ direction for chunk in chunks])


def _squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """[A, B], without the root that `torch.cdist` takes."""
    distances = torch.addmm(others.square().sum(1), points, others.T, alpha=-2)
    return distances.add_(points.square().sum(1, keepdim=True)).clamp_(min=0)
