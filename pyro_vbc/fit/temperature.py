"""Temperature scaling, and a factor on the spread of z: T divides signal and noise alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.inference.distributions import diagonal_gaussian, log_mean
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.prediction import Prediction

PRIOR_SPREADS = (0.7, 1.5)
"""The standard deviations of normal priors on log T and on the log of the spread. Many rows outweigh them."""
_KEPT_LOGITS = 1 << 19
"""The search keeps about this many logits, by using fewer draws."""
_MOST_LOGITS = 1 << 25
"""Beyond this many, with 8 draws, it uses fewer rows."""
_AVERAGE_DRAWS, _MOST_CLASSES_FOR_MORE_DRAWS = 32, 500
"""The members' offsets are wide, so few draws would often miss the true class and make T too high."""
_CONFIDENCE_SHARE = 2 / 3
"""This share of the average's loss scores only whether its top class is right. By the NLL alone, the average
of members that disagree stays underconfident. It was chosen on validation rows."""


class Factors(NamedTuple):
    """What the network's temperature and the spread of its z should be multiplied by."""

    temperature: float
    spread: float = 1.0

    def apply_to(self, network: VariationalClassifier) -> None:
        """They become part of the network, so that the Pyro model is calibrated too."""
        network.likelihood.temperature *= self.temperature
        network.spread *= self.spread


def fit_temperature(validation: list[Prediction], of_average: bool = False) -> Factors:
    """The factors for the network that predicted these rows, or else for the ensemble of its members."""
    return Factors(*fit_factors(*validation_nll(validation, of_average)))


def member_offsets(fold: Prediction, count: int) -> Tensor:
    """[count, B, k]: where members that had not trained on these rows would put z, from this member's z.

    Only one member left each row out. The others trained on it, so their mean says nothing about new rows,
    but their differences show how far members lie apart. Each offset is the difference of another pair.
    """
    assert fold.ensemble is not None
    means = fold.ensemble.member_embeddings
    others = means[torch.arange(len(means)) != fold.member_index]
    number = torch.arange(count)
    first = number % len(others)
    step = 1 + (number // len(others) + fold.member_index) % max(len(others) - 1, 1)
    # In the average of M members, a member is its own partner once, with no difference.
    return (others[first] - others[(first + step) % len(others)]) * math.sqrt(1 - 1 / len(means))


def validation_nll(
    validation: list[Prediction], of_average: bool = False
) -> tuple[Callable[..., Tensor], int, bool]:
    """The rows' total NLL as a function of the factors and of an offset [C] to the calibrated logits.

    With it come the number of factors, and whether some rows are right and some wrong.
    `of_average` estimates the loss of all members' average from folds of single members.
    """
    network, task = validation[0].network, validation[0].task
    likelihood, pairs, classes = network.likelihood, 2 * network.members, len(task.classes)
    draws = max(8, _KEPT_LOGITS // (sum(map(len, validation)) * classes))
    if of_average and classes <= _MOST_CLASSES_FOR_MORE_DRAWS:
        draws = max(draws, _AVERAGE_DRAWS)
    keeps_spread = any(getattr(module, "keeps_spread", False) for module in network.q.modules())
    # A slice, so that the fold itself does not keep a q from before the fit.
    free = diagonal_gaussian(validation[0][:1].q) is not None and not keeps_spread
    scores_confidence = of_average and task.is_multiclass and classes > 2
    kept, hits = [], []
    for number, fold in enumerate(validation):
        # Each fold takes other draws, so that the chance of a few does not pass for their spread.
        noise = fold.noise.roll(draws // 2 * 2 * number, 0)[: -(-draws // pairs) * pairs]
        most = _MOST_LOGITS // (len(noise) * classes * len(validation))
        for chunk in fold[subsample_evenly(np.arange(len(fold)), most)].chunks(len(noise)):
            z = chunk.draws(noise)
            logits = likelihood.logits(z, chunk.labels).unflatten(0, (network.members, -1))
            centre = likelihood.logits(chunk.q.mean, chunk.labels)[:, None] if free else logits
            deviation = logits - centre
            if of_average:
                centre = likelihood.logits(z + member_offsets(chunk, len(z)), chunk.labels) - deviation
            mean_logits = logits.mean((0, 1))
            kept.append((centre, deviation, chunk.labels, mean_logits.argmax(-1), chunk.weights))
            hits.append(task.hits(mean_logits, chunk.labels))

    def total_nll(factors: Tensor, offset: Tensor | None = None) -> Tensor:
        temperature, spread = factors if free else (factors[0], 1.0)
        total = torch.zeros((), dtype=torch.float64, device=likelihood.temperature.device)
        for centre, deviation, y, top_class, weights in kept:
            logits = (centre + spread * deviation) / (temperature * likelihood.temperature)
            logits = (logits if offset is None else logits + offset.to(logits.device)).flatten(0, 1)
            losses = -log_mean(likelihood.log_prob(logits, y))
            if scores_confidence:
                confidence = log_mean(likelihood.log_prob(logits, top_class)).exp().clamp(max=1 - 1e-6)
                of_confidence = torch.where(top_class == y, losses, -(-confidence).log1p())
                losses = torch.lerp(losses, of_confidence, _CONFIDENCE_SHARE)
            total = total + losses @ weights
        return total

    outcomes = torch.cat(hits)
    return total_nll, 1 + free, bool(outcomes.any() and not outcomes.all())


def fit_factors(
    total_nll: Callable[[Tensor], Tensor], count: int = 1, informative: bool = True
) -> list[float]:
    """The factors that make validation rows most probable, shrunk toward 1 where the evidence is weak.

    Both factors act on confidence alone. So where 1 is right, twice the gain in log-likelihood is about 1 by
    chance. Such a gain keeps a fifth of the correction, and twice as much keeps half. Rows that are all
    right, or all wrong, are not `informative`: they would drive a factor to 0 or to infinity.
    """
    spreads, reach = torch.tensor(PRIOR_SPREADS[:count]), math.log(20 if informative else 2)
    logs, gain = most_probable(lambda logs: total_nll(logs.exp()), spreads, reach)
    return np.exp(logs * gain**2 / (gain**2 + 4)).tolist()


def most_probable(nll: Callable[[Tensor], Tensor], spreads: Tensor, reach: float) -> tuple[np.ndarray, float]:
    """The best values within ±`reach` under normal priors around 0, and twice their gain over 0 in nats."""

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        free = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        loss = nll(free).cpu() + (free / spreads).square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, free)[0].double().numpy()

    start, options = np.zeros(len(spreads)), {"ftol": 1e-5, "maxfun": 40}
    bounds = [(-reach, reach)] * len(start)
    found = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options)
    return found.x, 2 * (objective(start)[0] - found.fun)
