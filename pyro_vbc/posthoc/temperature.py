"""Temperature scaling."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from pyro_vbc.config import Config
from pyro_vbc.data.rows import spaced
from pyro_vbc.distributions import log_mean
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction

PRIOR_SPREAD = 0.7
"""Standard deviation of a normal prior on log T. It steadies a few rows, and many rows outweigh it."""
_KEPT_LOGITS = 1 << 25
"""The search keeps at most this many logits, by using fewer draws and then fewer rows."""


class Temperature(Step):
    """T is saved in the likelihood, so that the Pyro model is calibrated too."""

    name = "temperature"

    def fit(self, validation: list[Prediction], config: Config) -> None:
        if not config.calibrate:
            return
        likelihood, task = validation[0].network.likelihood, validation[0].task
        draws = max(8, _KEPT_LOGITS // (sum(map(len, validation)) * len(task.classes)) // 2 * 2)
        kept, hits = [], []
        for fold in validation:
            rows = spaced(np.arange(len(fold)), _KEPT_LOGITS // (8 * len(task.classes) * len(validation)))
            for chunk in fold[rows].chunks():
                logits = fold.network.likelihood.logits(chunk.draws(fold.noise[:draws]), chunk.labels)
                kept.append((logits, chunk.labels, task.row_weights(chunk.labels, likelihood.class_weight)))
                hits.append(task.hits(logits.mean(0), chunk.labels))

        def total_nll(temperature: float) -> float:
            return -sum(float(log_mean(likelihood.log_prob(g / temperature, y)) @ w) for g, y, w in kept)

        outcomes = torch.cat(hits)
        likelihood.temperature.fill_(fit_temperature(total_nll, bool(outcomes.any() and not outcomes.all())))


def fit_temperature(total_nll: Callable[[float], float], informative: bool = True) -> float:
    """The T that makes validation rows most probable.

    Rows that are all right, or all wrong, are not `informative`: they would drive T to 0 or to infinity.
    """
    reach = math.log(20 if informative else 2)
    found = minimize_scalar(
        lambda log_t: total_nll(math.exp(log_t)) + (log_t / PRIOR_SPREAD) ** 2 / 2,
        bounds=(-reach, reach),
        method="bounded",
        options={"xatol": 5e-3},
    )
    return math.exp(found.x)
