"""Fits how fast a distance-aware guide's spread grows, on validation rows and perturbed copies of them."""

from itertools import product

import numpy as np
import torch

from pyro_vbc.config import Config
from pyro_vbc.data.rows import spaced
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction

FAMILIAR_SHARE = 0.95
CANDIDATES = ((0.0, 1.0), *product((0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0), (2.0, 4.0, 8.0)))
"""The power and the largest factor. Far beyond 8, the draws and not the mean would pick the class."""


class Stretching(Step):
    """It sets the network's stretch, so that the Pyro model has it too, and keeps the guide's own or not."""

    name = "stretching"

    def observe(self, train: Prediction, config: Config) -> None:
        if config.calibrate and train.network.distance_guides:
            train.network.stretch.distance.fit(train.early, train.task.strata(train.labels))

    def fit(self, validation: list[Prediction], config: Config) -> None:
        shifted = [fold.shifted for fold in validation if fold.shifted is not None]
        if not config.calibrate or not shifted:
            return
        stretch = validation[0].network.stretch
        distances = torch.cat([fold.network.stretch.distance(fold.early) for fold in validation])
        stretch.radius.copy_(distances.quantile(FAMILIAR_SHARE).clamp(min=1))
        clean = [fold[spaced(np.arange(len(fold)), len(shifted[0]))] for fold in validation]
        powers = [guide.power for fold in validation for guide in fold.network.distance_guides]

        def take(candidate: tuple[float, tuple[float, float]]) -> None:
            for power in powers:
                power.fill_(candidate[0])
            stretch.power.fill_(candidate[1][0])
            stretch.most.fill_(candidate[1][1])

        def score(candidate: tuple[float, tuple[float, float]]) -> float:
            take(candidate)
            return _brier(clean + shifted)

        take(min(product((float(powers[0].max()), 0.0), CANDIDATES), key=score))


def _brier(folds: list[Prediction]) -> float:
    """The NLL would go by the few draws that reach the true class of a wrong row."""
    probs, y = torch.cat([fold[:].probs for fold in folds]), torch.cat([fold.labels for fold in folds])
    return folds[0].task.brier(probs.cpu().numpy(), y.cpu().numpy())
