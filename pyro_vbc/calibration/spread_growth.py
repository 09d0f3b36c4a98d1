"""Fits how fast a distance-aware guide's spread grows, on validation rows and perturbed copies of them."""

import copy
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from pyro_vbc.calibration.held_out import HeldOut
from pyro_vbc.calibration.perturbations import perturbed
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.utils.devices import seeded

_SHIFTED_ROWS = 3000
"""At most this many validation rows are perturbed."""
_SHIFTED_VALUES = 1 << 24
"""Fewer rows are perturbed if they would hold more values than this."""
FAMILIAR_SHARE = 0.95
CANDIDATES = ((0.0, 1.0), *product((0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0), (2.0, 4.0, 8.0)))
"""Pairs of a power and a largest factor. Far beyond a factor of 8, noise and not the mean picks the class."""


class Growth(NamedTuple):
    """How the spread of z grows with distance."""

    guide_power: float
    """The power of the guide's own factor, which reads the features. 0 turns that factor off."""
    radius: float
    """A second factor reads the low-level features. It is 1 up to this distance."""
    power: float
    """The power with which the second factor grows beyond the radius."""
    max_factor: float
    """The cap on the second factor."""

    def apply_to(self, network: VariationalClassifier) -> None:
        for guide in network.distance_guides:
            guide.power.fill_(self.guide_power)
        network.stretch.radius.fill_(self.radius)
        network.stretch.power.fill_(self.power)
        network.stretch.most.fill_(self.max_factor)


def fit_spread_growth(train: list[Prediction], validation: list[HeldOut], schema: Schema) -> None:
    """Fits the distance of each network behind `train` to its own rows, and gives all the same growth."""
    for rows in train:
        rows.network.stretch.distance.fit(rows.low_level_features, rows.task.strata(rows.labels))
    data, engine = validation[0].data, validation[0].engine
    max_rows = max(16, min(_SHIFTED_ROWS, _SHIFTED_VALUES // data.encoded_rows.row_values) // len(validation))
    shifted = []
    with seeded(engine.config.seed, engine.device):
        for fold in validation:
            positions = subsample_evenly(fold.sample, max_rows)
            changed = perturbed(data.encoded_rows.subset(positions), schema)
            shifted.append(fold.engine.encoded(changed, data.y[positions]))
    growth = best_growth([fold.predict_sample() for fold in validation], shifted)
    for rows in train:
        growth.apply_to(rows.network)


def best_growth(validation: list[Prediction], shifted: list[Prediction]) -> Growth:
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
    candidates = [
        Growth(guide_power, radius, power, max_factor)
        for guide_power in guide_powers
        for power, max_factor in CANDIDATES
    ]
    return min(candidates, key=score)


def _for_trial(network: VariationalClassifier) -> VariationalClassifier:
    """A copy on which candidates can be tried without changing `network`."""
    trial = VariationalClassifier(
        network.encoder, copy.deepcopy(network.q), network.prior, network.likelihood
    )
    trial.spread = network.spread
    trial.stretch = copy.deepcopy(network.stretch)
    return trial.eval()


def _brier(folds: list[Prediction]) -> float:
    """The Brier score. The NLL of a wrong row would hang on the few draws that reach its true class."""
    probs = torch.cat([fold[:].probs for fold in folds])
    y = torch.cat([fold.labels for fold in folds])
    return folds[0].task.brier(probs.cpu().numpy(), y.cpu().numpy())
