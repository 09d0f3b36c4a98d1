"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from pyro_vbc.stats import rounding

CONFIDENCE = 0.9
_MOST_LEVELS = 500
_SURPRISES = 0.1
"""Even rows that a model is sure of are expected to use up this share of the bound."""
_HEDGE = 0.02
"""The part of alpha that a further start gets, in case the model misjudges its errors."""
_UNLIKELY = 0.4
"""A start is worth having if it fails with a lower chance than this."""
_LATER = 8
"""A later start has this many times the rows of the main one."""


def p_value(total_loss: np.ndarray, rows: np.ndarray, max_error: float, binary: bool) -> np.ndarray:
    """The chance of so little loss if the true mean were `max_error` or more.

    It is exact for `binary` losses of 0 or 1. For losses between those it is the Hoeffding–Bentkus bound.
    """
    mean = np.minimum(total_loss / np.maximum(rows, 1e-9), max_error)
    mistakes = total_loss if binary else np.ceil(total_loss - 1e-6)
    # This is the binomial distribution function, which the beta function extends to weighted counts.
    tail = scipy.special.betainc(np.maximum(rows - mistakes, 1e-9), mistakes + 1, 1 - max_error)
    if not binary:
        divergence = scipy.special.rel_entr(mean, max_error) + scipy.special.rel_entr(1 - mean, 1 - max_error)
        tail = np.minimum(math.e * tail, np.exp(-rows * divergence))
    return np.where(total_loss < rows * max_error, tail, 1.0)


def randomised_p_value(mistakes: np.ndarray, rows: np.ndarray, max_error: float, lot: float) -> np.ndarray:
    """The p-value of the randomised binomial test, for a `lot` that is drawn evenly from 0 to 1.

    Mistakes come in whole numbers, so the plain test is wrong far less often than its alpha allows.
    This one uses all of its alpha. Too few rows to pass the plain test never pass.
    """
    plain = p_value(mistakes, rows, max_error, binary=True)
    with_one_less = np.where(mistakes >= 1, p_value((mistakes - 1).clip(0), rows, max_error, binary=True), 0)
    return np.where(rows >= rows_without_mistake(max_error), lot * plain + (1 - lot) * with_one_less, 1.0)


def highest_level(
    expected_loss: np.ndarray,
    loss: np.ndarray,
    max_error: float,
    binary: bool,
    weights: np.ndarray | None = None,
    lot: float = 1.0,
) -> float:
    """The highest level such that the rows with a lower expected loss have a mean loss within `max_error`.

    The result is inf if all rows can be accepted, and -inf if no level passes its test.

    This is fixed-sequence testing. The 10% chance of being wrong (alpha) is given to starting levels, which
    are chosen from the expected losses alone. Levels are tested in rising order. One that passes hands its
    alpha on to the next. After a failure, testing resumes at the next start.

    With `weights` from 0 to 1, each row counts as that part of a row. The test is then approximate.
    Binary losses without weights get the randomised test. With the `lot` 1, that is the plain test.
    """
    is_randomised = binary and weights is None and lot < 1
    order = expected_loss.argsort()
    expected_loss, loss = expected_loss[order], loss[order]
    weights = np.ones(len(loss)) if weights is None else weights[order]
    levels, counts = _candidate_levels(expected_loss)
    rows, total_expected, total_loss = (
        np.append(0, (weights * values).cumsum(dtype=float))[counts] for values in (1, expected_loss, loss)
    )
    if is_randomised:
        p_values = randomised_p_value(total_loss, rows, max_error, lot)
    else:
        p_values = p_value(total_loss, rows, max_error, binary)
    mistakes = np.maximum(total_expected, 0) + _SURPRISES * max_error * rows
    # The starts must not depend on the lot, or they would seek out the levels that it favours.
    starts = _starts(partial(_chances_to_fail, mistakes, rows, max_error, binary, is_randomised), rows)
    highest = -math.inf
    alpha = 0.0
    for level, p, added in zip(levels, p_values, starts, strict=True):
        alpha += added
        if alpha and p <= alpha:
            highest = float(level)
        else:
            alpha = 0.0
    return highest


def _candidate_levels(expected_loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising levels, and how many of the sorted expected losses lie below each."""
    # Rows whose expected losses differ only by rounding are accepted together.
    margins = rounding.of_loss(expected_loss)
    levels = np.append(expected_loss - margins, math.inf)
    cuts = np.flatnonzero(levels > np.append(-math.inf, expected_loss + margins))
    counts = np.unique(cuts[cuts.searchsorted(np.linspace(0, len(expected_loss), _MOST_LEVELS + 1))])
    return levels[counts], counts


def _starts(chances_to_fail: Callable[[float], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The alpha that each level starts with. Most goes to the level that is likeliest to pass."""
    chances = chances_to_fail(1 - CONFIDENCE)
    main = chances.argmin()
    alphas = np.zeros(len(rows))
    # An earlier start, for a model that is too sure. If it passes, it hands its alpha on and costs nothing.
    alphas[np.flatnonzero(chances_to_fail(_HEDGE)[:main] < _UNLIKELY)[:1]] = _HEDGE
    if chances[main] > _UNLIKELY:  # a later start, for a model that is too unsure
        alphas[np.flatnonzero(rows > _LATER * rows[main])[:1]] = _HEDGE
    alpha = 1 - CONFIDENCE - alphas.sum()
    alphas[chances_to_fail(alpha).argmin()] += alpha
    return alphas


def _chances_to_fail(
    mistakes: np.ndarray, rows: np.ndarray, max_error: float, binary: bool, is_randomised: bool, alpha: float
) -> np.ndarray:
    """For tests of so many `rows` with so many expected `mistakes`. It is inf where none can pass."""
    # A bisection for the most mistakes that pass, or -1.
    allowed = np.full(len(rows), -1.0)
    too_many = np.ceil(rows * max_error)
    while (too_many - allowed > 1).any():
        middle = np.ceil((allowed + too_many) / 2)
        passes = p_value(middle, rows, max_error, binary) <= alpha
        allowed = np.where(passes, middle, allowed)
        too_many = np.where(passes, too_many, middle)
    counts = allowed.clip(0) + np.array([[0], [1]])
    chances, with_one_more = scipy.special.pdtrc(counts, mistakes)
    if is_randomised:
        passing, failing = p_value(counts, rows, max_error, binary)
        lucky_lots = ((alpha - passing) / np.maximum(failing - passing, 1e-12)).clip(0, 1)
        chances += lucky_lots * (with_one_more - chances)
    return np.where(allowed < 0, np.inf, chances)


def rows_without_mistake(max_error: float) -> int:
    """The fewest rows that can pass a test of `max_error`. They pass only if all are right."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))
