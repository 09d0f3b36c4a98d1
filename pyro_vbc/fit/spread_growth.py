"""Fits how fast a distance-aware guide's spread grows, on validation rows and perturbed copies of them."""

import copy
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.prediction import Prediction

FAMILIAR_SHARE = 0.95
CANDIDATES = ((0.0, 1.0), *product((0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0), (2.0, 4.0, 8.0)))
"""The power and the largest factor. Far beyond 8, the draws and not the mean would pick the class."""


class Growth(NamedTuple):
    """How the spread of z grows with distance."""

    guide_power: float
    """The power of the guide's own factor, which reads the features. 0 turns that factor off."""
    radius: float
    power: float
    most: float
    """The three settings of the factor that reads the low-level features."""

    def apply_to(self, network: VariationalClassifier) -> None:
        for guide in network.distance_guides:
            guide.power.fill_(self.guide_power)
        network.stretch.radius.fill_(self.radius)
        network.stretch.power.fill_(self.power)
        network.stretch.most.fill_(self.most)


def fit_growth(validation: list[Prediction], shifted: list[Prediction]) -> Growth:
    """The growth with the best Brier score. Both lists have a prediction for each fold."""
    distances = torch.cat([fold.network.stretch.distance(fold.low_level_features) for fold in validation])
    radius = float(distances.quantile(FAMILIAR_SHARE).clamp(min=1))
    trials = [_for_trial(fold.network) for fold in validation]
    clean = [fold[subsample_evenly(np.arange(len(fold)), len(shifted[0]))] for fold in validation]
    rows = [replace(fold, network=trial) for fold, trial in zip(clean + shifted, trials * 2, strict=True)]

    def score(growth: Growth) -> float:
        for trial in trials:
            growth.apply_to(trial)
        return _brier(rows)

    guide_powers = (float(trials[0].distance_guides[0].power.max()), 0.0)
    return min((Growth(first, radius, *rest) for first, rest in product(guide_powers, CANDIDATES)), key=score)


def _for_trial(network: VariationalClassifier) -> VariationalClassifier:
    """A network on which candidates can be tried, while this one stays as it is."""
    trial = VariationalClassifier(
        network.encoder, copy.deepcopy(network.q), network.prior, network.likelihood
    )
    trial.spread = network.spread
    trial.stretch = copy.deepcopy(network.stretch)
    return trial.eval()


def _brier(folds: list[Prediction]) -> float:
    """The NLL would go by the few draws that reach the true class of a wrong row."""
    probs = torch.cat([fold[:].probs for fold in folds])
    y = torch.cat([fold.labels for fold in folds])
    return folds[0].task.brier(probs.cpu().numpy(), y.cpu().numpy())
