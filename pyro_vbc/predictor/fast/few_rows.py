"""The OOD score of a few rows in NumPy, whose calls cost a fraction of torch's.

It repeats the arithmetic of `Detector`. A test holds the two equal.
"""

import numpy as np

from pyro_vbc.inference.mahalanobis import Mahalanobis
from pyro_vbc.inference.nearest_cluster import NearestCluster
from pyro_vbc.predictor.posthoc.ood import Detector, scored_features
from pyro_vbc.predictor.prediction import Prediction

MOST_ROWS = 4


def ood_score(prediction: Prediction) -> np.ndarray:
    """[B], `prediction.ood_score` by the quicker way."""
    if len(prediction) > MOST_ROWS or not prediction.features.is_cpu:
        return prediction.ood_score.cpu().numpy()
    prediction = prediction.undated
    detector: Detector = prediction.steps.ood
    features = scored_features(prediction).numpy()
    low_level = prediction.low_level_features.numpy()
    unit_features = features / np.maximum(_norms(features), 1e-12)[..., None]
    parts = [
        prediction.entropy.numpy(),
        _mahalanobis(detector.direction, unit_features),
        _mahalanobis(detector.distance, features),
        _mahalanobis(detector.input_distance, low_level),
        _cluster_distance(detector.nearest_cluster, low_level),
    ]
    score = _total_surprise(detector, np.array(parts).T)
    class_levels = detector.class_levels.numpy()
    if not len(class_levels):
        return score
    likelihoods = prediction.probs.numpy() / prediction.network.likelihood.frequencies.numpy()
    return score - likelihoods @ class_levels / likelihoods.sum(1)


def _norms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(x, x))


def _mahalanobis(distance: Mahalanobis, x: np.ndarray) -> np.ndarray:
    """Rows [B, width], or each member's [M, B, width] -> [B], as a mean over any members."""
    whitened = (x - distance.centre.numpy()[..., None, :]) @ distance.whitening.numpy()
    nearest = _norms(whitened[..., None, :] - distance.means.numpy()[..., None, :, :]).min(-1)
    return nearest if nearest.ndim == 1 else nearest.sum(0) / len(nearest)


def _cluster_distance(clusters: NearestCluster, x: np.ndarray) -> np.ndarray:
    """[B, E] -> [B]."""
    centres = clusters.centres.numpy()
    if not len(centres):
        return np.zeros(len(x), x.dtype)
    knots, ranks = clusters.knots.numpy(), clusters.ranks.numpy()
    columns = np.arange(len(knots))
    above = 1 + (knots[:, 1:-1] < x[..., None]).sum(-1)
    low, high = (columns, above - 1), (columns, above)
    fraction = ((x - knots[low]) / np.maximum(knots[high] - knots[low], 1e-30)).clip(0, 1)
    points = ranks[low] + (ranks[high] - ranks[low]) * fraction
    nearest = (np.vecdot(centres, centres) - 2 * points @ centres.T).argmin(1)
    return _norms(points - centres[nearest]) / clusters.scales.numpy()[nearest]


def _total_surprise(detector: Detector, parts: np.ndarray) -> np.ndarray:
    """[B, 5] -> [B]."""
    quantiles = detector.quantiles.numpy()
    within = sum(map(np.interp, parts.T, quantiles, detector.surprises.numpy()))
    tail_slopes = detector.tail_rises.numpy() / (quantiles[:, -1] - quantiles[:, -4])
    return (within + np.maximum(parts - quantiles[:, -1], 0) @ tail_slopes).astype(np.float32)
