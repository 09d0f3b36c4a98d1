"""Groups the unfamiliar rows of a batch into candidate classes."""

import numpy as np
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.features.neighbours import neighbour_view
from pyro_vbc.predictor.predictor import Predictor

NO_CANDIDATE = -1
LEAST_ROWS = 5
_SEARCHED_SHARE = 0.2
"""At least this share of the rows is clustered, since the flag misses many rows of a new class."""
_MOST_ROWS = 5000
_COMPARED_ROWS = 100
_INSIDE_SHARE = 0.4
_UNUSUAL_TAIL = 0.1
"""A row is unusual if it is flagged, or if its OOD score lies in this upper tail of the familiar rows'."""
_UNUSUAL_SHARE = 0.5
"""A cluster is a candidate only if at least this share of its rows is unusual."""


def discover(predictor: Predictor, rows: Rows) -> np.ndarray:
    """[N], each row's candidate class or NO_CANDIDATE. The candidates are numbered from the largest."""
    from sklearn.cluster import HDBSCAN

    rows = predictor.featurizer.backbone_features(rows)
    scores, is_unusual = predictor.outputs(rows, lambda batch: [batch.ood_score, batch.ood])
    familiar_scores = predictor.steps.ood.familiar_scores.cpu().numpy()
    if len(familiar_scores):
        is_unusual |= scores > np.quantile(familiar_scores, 1 - _UNUSUAL_TAIL)
    candidates = np.full(len(rows), NO_CANDIDATE)
    if is_unusual.sum() < LEAST_ROWS:
        return candidates
    searched = np.argsort(-scores, kind="stable")[: max(is_unusual.sum(), round(_SEARCHED_SHARE * len(rows)))]
    searched = np.random.default_rng(0).permutation(searched)[:_MOST_ROWS]
    whole_view = neighbour_view(predictor.featurizer, rows)
    view = whole_view[searched].numpy()
    clustering = HDBSCAN(LEAST_ROWS, min_samples=3, algorithm="brute", copy=True)
    clusters = clustering.fit_predict(view)
    if (clusters < 0).all():  # HDBSCAN finds no cluster unless it finds two
        clusters = clustering.set_params(allow_single_cluster=True).fit_predict(view)
    groups = [searched[clusters == cluster] for cluster in range(clusters.max() + 1)]
    groups = [
        group for group in groups if len(group) >= LEAST_ROWS and is_unusual[group].mean() >= _UNUSUAL_SHARE
    ]
    groups = [group for group in groups if _stands_apart(whole_view, group)]
    for number, group in enumerate(sorted(groups, key=len, reverse=True)):
        candidates[group] = number
    return candidates


def _stands_apart(view: Tensor, group: np.ndarray) -> bool:
    """Whether the group's rows are each other's neighbours. Those on the fringe of a known class are not."""
    similarities = view[group[:_COMPARED_ROWS]] @ view.T
    nearest = similarities.topk(LEAST_ROWS).indices[:, 1:]  # a row is its own nearest
    return bool(np.isin(nearest.numpy(), group).mean() >= _INSIDE_SHARE)
