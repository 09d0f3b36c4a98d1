"""Temperature scaling, and a factor on the spread of z: T divides signal and noise alike."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pyro_vbc.config import Config
from pyro_vbc.data.rows import spaced
from pyro_vbc.distributions import diagonal_gaussian, log_mean
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction

PRIOR_SPREADS = (0.7, 1.5)
"""The standard deviations of normal priors on log T and on the log of the spread. Many rows outweigh them."""
_KEPT_LOGITS = 1 << 21
"""The search keeps about this many logits, by using fewer draws."""
_MOST_LOGITS = 1 << 25
"""Beyond this many, with 8 draws, it uses fewer rows."""


class Temperature(Step):
    """Both factors are saved in the network, so that the Pyro model is calibrated too."""

    name = "temperature"

    def fit(self, validation: list[Prediction], config: Config) -> None:
        if not config.calibrate:
            return
        network, task = validation[0].network, validation[0].task
        likelihood, pairs = network.likelihood, 2 * network.members
        draws = max(8, _KEPT_LOGITS // (sum(map(len, validation)) * len(task.classes)))
        free = diagonal_gaussian(validation[0].q) and not any(
            getattr(m, "keeps_spread", 0) for m in network.q.modules()
        )
        kept, hits = [], []
        for number, fold in enumerate(validation):
            # Each fold takes other draws, so that the chance of a few does not pass for their spread.
            noise = fold.noise.roll(draws // 2 * 2 * number, 0)[: -(-draws // pairs) * pairs]
            rows = spaced(
                np.arange(len(fold)), _MOST_LOGITS // (len(noise) * len(task.classes) * len(validation))
            )
            for chunk in fold[rows].chunks(len(noise)):
                logits = likelihood.logits(chunk.draws(noise), chunk.labels).unflatten(
                    0, (network.members, -1)
                )
                centre = likelihood.logits(chunk.q.mean, chunk.labels)[:, None] if free else logits
                kept.append(
                    (
                        centre,
                        logits - centre,
                        chunk.labels,
                        task.row_weights(chunk.labels, likelihood.class_weight),
                    )
                )
                hits.append(task.hits(logits.mean((0, 1)), chunk.labels))

        def total_nll(factors: Tensor) -> Tensor:
            temperature, spread = factors if free else (factors[0], 1.0)
            each = (
                log_mean(likelihood.log_prob(((c + spread * d) / temperature).flatten(0, 1), y)) @ w
                for c, d, y, w in kept
            )
            return -torch.stack(list(each)).double().sum()

        outcomes = torch.cat(hits)
        found = fit_factors(total_nll, 2 if free else 1, bool(outcomes.any() and not outcomes.all()))
        likelihood.temperature.fill_(found[0] * (1 - task.defaults["sharpening"] * (1 - 1 / len(validation))))
        network.spread.fill_(found[1] if free else 1.0)


def fit_factors(
    total_nll: Callable[[Tensor], Tensor], count: int = 1, informative: bool = True
) -> list[float]:
    """The factors that make validation rows most probable, shrunk toward 1 where the evidence is weak.

    Both factors act on confidence alone. So where 1 is right, twice the gain in log-likelihood is about 1 by
    chance. Such a gain keeps a fifth of the correction, and twice as much keeps half. Rows that are all
    right, or all wrong, are not `informative`: they would drive a factor to 0 or to infinity.
    """

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        loss = total_nll(logs.exp()).cpu() + (logs / torch.tensor(PRIOR_SPREADS[:count])).square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, logs)[0].double().numpy()

    reach, start = math.log(20 if informative else 2), np.zeros(count)
    found = minimize(
        objective, start, jac=True, bounds=[(-reach, reach)] * count, options={"ftol": 1e-5, "maxfun": 40}
    )
    gain = 2 * (objective(start)[0] - found.fun)
    return np.exp(found.x * gain**2 / (gain**2 + 4)).tolist()
