"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import math

import numpy as np
import scipy

from pyro_vbc.stats import rounding

CONFIDENCE = 0.9
_MOST_LEVELS = 500
_SURPRISES = 0.1
"""Even rows that a model is sure of are expected to use up this share of the bound."""
_POWER_SLACK = 0.01
"""Testing starts at the first level whose chance to pass is within this share of the best chance."""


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


def highest_level(
    expected_loss: np.ndarray,
    loss: np.ndarray,
    max_error: float,
    binary: bool,
    weights: np.ndarray | None = None,
) -> float:
    """The highest level such that the rows with a lower expected loss have a mean loss within `max_error`.

    The result is inf if all rows can be accepted, and -inf if no level passes its test.

    This is fixed-sequence testing. Levels are tested in rising order, and the first failure ends the tests.
    They start where the expected losses make a pass likeliest. No true loss has a say in that choice.

    With `weights` from 0 to 1, each row counts as that part of a row. The test is then approximate.
    """
    order = expected_loss.argsort()
    expected_loss, loss = expected_loss[order], loss[order]
    weights = np.ones(len(loss)) if weights is None else weights[order]
    levels, counts = _candidate_levels(expected_loss)
    rows, total_expected, total_loss = (
        np.append(0, (weights * values).cumsum(dtype=float))[counts] for values in (1, expected_loss, loss)
    )
    start = _likeliest_to_pass(total_expected, rows, max_error, binary)
    passes = p_value(total_loss[start:], rows[start:], max_error, binary) <= 1 - CONFIDENCE
    num_passed = int(passes.cumprod().sum())
    return float(levels[start + num_passed - 1]) if num_passed else -math.inf


def _candidate_levels(expected_loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising levels, and how many of the sorted expected losses lie below each."""
    # Rows whose expected losses differ only by rounding are accepted together.
    margins = rounding.of_loss(expected_loss)
    levels = np.append(expected_loss - margins, math.inf)
    cuts = np.flatnonzero(levels > np.append(-math.inf, expected_loss + margins))
    counts = np.unique(cuts[cuts.searchsorted(np.linspace(0, len(expected_loss), _MOST_LEVELS + 1))])
    return levels[counts], counts


def _likeliest_to_pass(total_expected: np.ndarray, rows: np.ndarray, max_error: float, binary: bool) -> int:
    """The position of the level that is likeliest to pass, if mistakes are as common as the model expects."""
    # A bisection for the most mistakes with which each level would pass, or -1.
    allowed = np.full(len(rows), -1.0)
    too_many = np.ceil(rows * max_error)
    while (too_many - allowed > 1).any():
        middle = np.ceil((allowed + too_many) / 2)
        passes = p_value(middle, rows, max_error, binary) <= 1 - CONFIDENCE
        allowed = np.where(passes, middle, allowed)
        too_many = np.where(passes, too_many, middle)
    if allowed.max() < 0:
        return 0
    mistakes = np.maximum(total_expected, 0) + _SURPRISES * max_error * rows
    chances = np.where(allowed < 0, -1, scipy.special.pdtr(allowed.clip(0), mistakes))
    return int((chances >= (1 - _POWER_SLACK) * chances.max()).argmax())


def rows_without_mistake(max_error: float) -> int:
    """The fewest rows that can pass a test of `max_error`. They pass only if all are right."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))
