"""Fits the temperature T, and a factor on the spread of z.

Both are needed because T divides signal and noise alike.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.inference.distributions import diagonal_gaussian, log_mean
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.labelled import LabelledPrediction

PRIOR_SPREADS = (0.7, 1.5)
"""The standard deviations of normal priors on log T and on the log of the spread. Many rows outweigh them."""
_KEPT_LOGITS = 1 << 19
"""The search keeps about this many logits, by using fewer draws."""
_MOST_LOGITS = 1 << 25
"""If 8 draws give more logits than this, the search uses fewer rows."""
_MOST_LABEL_LOGITS = 1 << 22
"""The same for label sets. There each label of a row is evidence, so fewer rows are enough."""
_CHUNK_LOGITS = 1 << 17
_FEW_CLASSES = 32
"""Fewer classes are too short an axis to vectorise, so the rows lie last in memory."""
_AVERAGE_DRAWS = 32
"""The fewest draws for an ensemble's average.

The members' offsets are wide, so few draws would often miss the true class and make T too high.
"""
_MOST_CLASSES_FOR_MORE_DRAWS = 500
_CONFIDENCE_SHARE = 2 / 3
"""This share of an ensemble's loss scores only whether its top class is right.

By the NLL alone, the average of members that disagree stays underconfident.
The share was chosen on validation rows.
"""


class Factors(NamedTuple):
    """What the network's temperature and the spread of its z should be multiplied by."""

    temperature: float
    spread: float = 1.0

    def apply_to(self, network: VariationalClassifier) -> None:
        """Multiplies the factors into the network, so that the Pyro model is calibrated too."""
        network.likelihood.temperature *= self.temperature
        network.spread *= self.spread


class ValidationNLL(NamedTuple):
    """The loss that calibration minimises. The fields are the arguments of `fit_factors`."""

    total_nll: Callable[..., Tensor]
    """The factors, and optionally an offset [C] to the calibrated logits -> the NLL summed over the rows."""
    num_factors: int
    """1 for the temperature alone, or 2 for the temperature and the spread."""
    informative: bool
    """Whether some rows are predicted right and some wrong."""


class _Logits(NamedTuple):
    """The logits of B validation rows, split so that they can be rescaled. M members have S draws each."""

    centre: Tensor
    """[M, 1 or S, B, C], the part that the spread does not scale."""
    deviation: Tensor
    """[M, S, B, C], the part that the spread scales."""
    labels: Tensor
    """The labels, or their evidence if they are noisy."""
    weights: Tensor
    top_class: Tensor
    """[B], the class with the highest mean logit."""
    hits: Tensor
    """Booleans that say where the mean logits are right."""


def fit_temperature(validation: list[LabelledPrediction], of_average: bool = False) -> Factors:
    """The factors for the network that predicted these rows.

    With `of_average`, each prediction is one member's, and the factors are for the average of all members.
    """
    return Factors(*fit_factors(*validation_nll(validation, of_average)))


def member_offsets(fold: LabelledPrediction, count: int, shift: int) -> Tensor:
    """[count, B, k], offsets from this member's z to that of other members, had they not seen these rows.

    Only one member left each row out. The others trained on the row, so their mean says nothing about new
    rows. But their differences show how far members lie apart. Each offset comes from a different pair.
    Another `shift` starts from other pairs.
    """
    assert fold.other_members is not None
    others = fold.other_members.transpose(0, 1)
    pair = torch.arange(count)
    first = pair % len(others)
    step = 1 + (pair // len(others) + shift) % max(len(others) - 1, 1)
    second = (first + step) % len(others)
    # In the average of M members, a member is paired with itself once, and that difference is 0.
    return (others[first] - others[second]) * math.sqrt(1 - 1 / (len(others) + 1))


def validation_nll(validation: list[LabelledPrediction], of_average: bool = False) -> ValidationNLL:
    """The rows' NLL as a function of the factors. `validation` has one prediction for each fold.

    `of_average` estimates the loss of all members' average from folds of single members.
    """
    likelihood = validation[0].network.likelihood
    task = validation[0].task
    fits_spread = _can_scale_spread(validation[0])
    scores_confidence = of_average and task.is_multiclass and len(task.classes) > 2
    scores_confidence &= not likelihood.has_label_noise()  # whether a row is right is then unknown
    chunks = _regrouped(
        _split_logits(chunk, noise, fits_spread, index if of_average else None)
        for index, chunk, noise in _chunks_with_noise(validation, _count_draws(validation, of_average))
    )

    def total_nll(factors: Tensor, offset: Tensor | None = None) -> Tensor:
        temperature, spread = factors if fits_spread else (factors[0], 1.0)
        total = torch.zeros((), dtype=torch.float64, device=likelihood.temperature.device)
        gain = 1 / (temperature * likelihood.temperature)
        for chunk in chunks:
            logits = gain * chunk.centre + (gain * spread) * chunk.deviation
            if offset is not None:
                logits = logits + offset.to(logits.device)
            losses = _row_losses(likelihood, logits.flatten(0, 1), chunk, scores_confidence)
            total = total + losses @ chunk.weights
        return total

    hits = torch.cat([chunk.hits for chunk in chunks])
    return ValidationNLL(
        total_nll, num_factors=2 if fits_spread else 1, informative=bool(hits.any() and not hits.all())
    )


def _can_scale_spread(fold: LabelledPrediction) -> bool:
    """Whether the guide is a diagonal Gaussian that lets calibration change its spread."""
    keeps_spread = any(getattr(module, "keeps_spread", False) for module in fold.network.q.modules())
    # A slice is asked, so that the fold itself does not cache a q from before calibration.
    return diagonal_gaussian(fold[:1].q) is not None and not keeps_spread


def _count_draws(validation: list[LabelledPrediction], of_average: bool) -> int:
    classes = len(validation[0].task.classes)
    draws = max(8, _KEPT_LOGITS // (sum(map(len, validation)) * classes))
    if of_average and classes <= _MOST_CLASSES_FOR_MORE_DRAWS:
        return max(draws, _AVERAGE_DRAWS)
    return draws


def _chunks_with_noise(
    validation: list[LabelledPrediction], draws: int
) -> Iterator[tuple[int, LabelledPrediction, Tensor]]:
    """Chunks of as many rows as fit in memory, each with its fold's index and the noise for its z."""
    classes = len(validation[0].task.classes)
    most_logits = _MOST_LOGITS if validation[0].task.is_multiclass else _MOST_LABEL_LOGITS
    # Every member takes whole pairs of draws.
    multiple = 2 * validation[0].network.members
    rounded_draws = math.ceil(draws / multiple) * multiple
    for index, fold in enumerate(validation):
        # Each fold takes different draws, so that the luck of a few draws is not mistaken for spread.
        noise = fold.noise.roll(draws // 2 * 2 * index, 0)[:rounded_draws]
        max_rows = max(1, most_logits // (len(noise) * classes * len(validation)))
        for chunk in fold[subsample_evenly(np.arange(len(fold)), max_rows)].chunks(len(noise)):
            yield index, chunk, noise


def _split_logits(chunk: LabelledPrediction, noise: Tensor, fits_spread: bool, fold: int | None) -> _Logits:
    """With the index of the chunk's `fold`, the logits are those of all members' average."""
    likelihood = chunk.network.likelihood
    z = chunk.draws(noise)
    logits = likelihood.logits(z, chunk.labels).unflatten(0, (chunk.network.members, -1))
    centre = likelihood.logits(chunk.q.mean, chunk.labels)[:, None] if fits_spread else logits
    deviation = logits - centre
    if fold is not None:
        centre = likelihood.logits(z + member_offsets(chunk, len(z), fold), chunk.labels) - deviation
    mean_logits = logits.mean((0, 1))
    hits = chunk.task.hits(mean_logits, chunk.labels)
    return _Logits(centre, deviation, chunk.evidence, chunk.weights, mean_logits.argmax(-1), hits)


def _regrouped(chunks: Iterable[_Logits]) -> list[_Logits]:
    """The same rows, with small chunks joined, so that the search makes few and fast calls."""
    regrouped = []
    waiting: list[_Logits] = []
    for chunk in chunks:
        waiting.append(chunk)
        if sum(part.deviation.numel() for part in waiting) >= _CHUNK_LOGITS:
            regrouped.append(_joined(waiting))
            waiting = []
    return [*regrouped, _joined(waiting)] if waiting else regrouped


def _joined(chunks: list[_Logits]) -> _Logits:
    centres, deviations, *per_row = zip(*chunks, strict=True)
    logits = [torch.cat(parts, 2) for parts in (centres, deviations)]
    if logits[0].shape[-1] < _FEW_CLASSES:
        logits = [values.mT.contiguous().mT for values in logits]
    return _Logits(*logits, *(torch.cat(parts) for parts in per_row))


def _row_losses(likelihood: Likelihood, logits: Tensor, chunk: _Logits, scores_confidence: bool) -> Tensor:
    """[B], each row's loss under calibrated logits [draws, B, C]."""
    nll = -log_mean(likelihood.log_prob(logits, chunk.labels))
    if not scores_confidence:
        return nll
    confidence = log_mean(likelihood.log_prob(logits, chunk.top_class)).exp().clamp(max=1 - 1e-6)
    confidence_nll = torch.where(chunk.top_class == chunk.labels, nll, -(-confidence).log1p())
    return torch.lerp(nll, confidence_nll, _CONFIDENCE_SHARE)


def fit_factors(
    total_nll: Callable[[Tensor], Tensor], num_factors: int = 1, informative: bool = True
) -> list[float]:
    """The factors that make validation rows most probable, shrunk toward 1 where the evidence is weak.

    Both factors act on confidence alone. So if no correction is needed, the likelihood-ratio statistic is
    about 1 by chance. A statistic of 1 keeps a fifth of the correction, and one of 2 keeps half.

    Rows that are all right, or all wrong, are not `informative`. They would drive a factor to 0 or to
    infinity, so the search then stays within a factor of 2.
    """
    prior_scales = torch.tensor(PRIOR_SPREADS[:num_factors])
    bound = math.log(20 if informative else 2)
    log_factors, gain = most_probable(lambda logs: total_nll(logs.exp()), prior_scales, bound)
    return np.exp(log_factors * gain**2 / (gain**2 + 4)).tolist()


def most_probable(
    nll: Callable[[Tensor], Tensor], prior_scales: Tensor, bound: float
) -> tuple[np.ndarray, float]:
    """The MAP estimate within ±`bound`, under normal priors around 0.

    Also returns the gain: twice the log posterior that the estimate gains over all zeros, in nats.
    """

    losses = []  # the first is that of all zeros

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        loss = nll(parameters).cpu() + (parameters / prior_scales).square().sum() / 2
        losses.append(loss.item())
        return loss.item(), torch.autograd.grad(loss, parameters)[0].double().numpy()

    start = np.zeros(len(prior_scales))
    options = {"ftol": 1e-5, "maxfun": 40}
    bounds = [(-bound, bound)] * len(start)
    result = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options)
    return result.x, 2 * (losses[0] - result.fun)
