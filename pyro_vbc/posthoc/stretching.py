"""Fits how fast a distance-aware guide's spread grows, on validation rows and perturbed copies of them."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.config import Config
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction

FAMILIAR_SHARE = 0.95
POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0)


class Stretching(Step):
    """It sets the network's stretch, so that the Pyro model has it too."""

    name = "stretching"

    def observe(self, train: Prediction, config: Config) -> None:
        if config.calibrate and train.network.is_distance_aware:
            train.network.stretch.distance.fit(train.early, train.task.strata(train.labels))

    def fit(self, validation: list[Prediction], config: Config) -> dict[str, float] | None:
        shifted = [fold.shifted for fold in validation if fold.shifted is not None]
        if not config.calibrate or not shifted:
            return None
        stretch = validation[0].network.stretch
        distances = torch.cat([fold.network.stretch.distance(fold.early) for fold in validation])
        stretch.radius.copy_(distances.quantile(FAMILIAR_SHARE).clamp(min=1))

        def score(power: float) -> float:
            stretch.power.fill_(power)
            return _brier(validation) + _brier(shifted)

        stretch.power.fill_(power := min(POWERS, key=score))
        return {"stretch_power": power}


def _brier(folds: list[Prediction]) -> float:
    """Of the confidence. The NLL would go by the few draws that reach the true class of a wrong row."""
    probs: Tensor = torch.cat([fold[:].probs for fold in folds])
    y = torch.cat([fold.labels for fold in folds])
    confidence, right = folds[0].task.calibration_pairs(probs.cpu().numpy(), y.cpu().numpy())
    return float(np.mean((confidence - right) ** 2))
