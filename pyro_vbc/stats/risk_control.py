"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import itertools
import math

import numpy as np
import scipy

from pyro_vbc.stats import rounding

CONFIDENCE = 0.9
_LEVELS = 100


def p_value(total_loss: float, rows: int, max_error: float, binary: bool) -> float:
    """The chance of so little loss if the true mean were `max_error` or more.

    It is exact for `binary` losses of 0 or 1. For losses between those it is the Hoeffding–Bentkus bound.
    """
    if not rows or total_loss >= rows * max_error:
        return 1.0
    binomial_tail = float(scipy.special.bdtr(math.ceil(total_loss - 1e-6), rows, max_error))
    if binary:
        return binomial_tail
    mean = total_loss / rows
    divergence = scipy.special.rel_entr(mean, max_error) + scipy.special.rel_entr(1 - mean, 1 - max_error)
    return min(math.e * binomial_tail, math.exp(-rows * divergence))


def highest_level(expected_error: np.ndarray, loss: np.ndarray, max_error: float, binary: bool) -> float:
    """The highest level such that the rows with a lower expected error have a mean loss within `max_error`.

    The result is inf if all rows can be accepted, and -inf if no level passes its test.

    This is fixed-sequence testing from several starts. Levels are tested in rising order. The 10% chance
    of being wrong (alpha) is divided among a few starting levels, so that one early mistake does not end
    all testing. A level that passes hands its alpha on to the next. After a failure, testing resumes at
    the next starting level.
    """
    order = expected_error.argsort()
    expected_error = expected_error[order]
    total_loss = np.append(0, loss[order].cumsum(dtype=float))
    starts = starting_counts(len(expected_error), max_error)
    counts = np.union1d(starts, np.linspace(0, len(expected_error), _LEVELS + 1).astype(int))
    # Rows whose expected errors differ only by rounding are accepted together.
    margins = rounding.of_loss(expected_error)
    levels = np.append(expected_error - margins, math.inf)
    cuts = np.flatnonzero(levels > np.append(-math.inf, expected_error + margins))
    level = -math.inf
    alpha = 0.0
    for count in counts.astype(int).tolist():
        if count in starts:
            alpha += (1 - CONFIDENCE) / len(starts)
        rows = int(cuts[cuts.searchsorted(count)])
        if alpha and p_value(total_loss[rows], rows, max_error, binary) <= alpha:
            level = float(levels[rows])
        else:
            alpha = 0.0
    return level


def starting_counts(rows: int, max_error: float) -> list[int]:
    """How many of the most confident rows each starting level takes.

    The first start takes the fewest rows that can pass a test, and they pass only without a mistake. Each
    later start takes twice as many rows. There are as many starts as fit into `rows`.
    """
    counts: list[int] = []
    for num_starts in itertools.count(1):
        fewest = rows_without_mistake(max_error, (1 - CONFIDENCE) / num_starts)
        if fewest * 2 ** (num_starts - 1) > rows:
            break
        counts = [fewest * 2**step for step in range(num_starts)]
    return counts


def rows_without_mistake(max_error: float, chance: float = 1 - CONFIDENCE) -> int:
    """The fewest rows that would all be right with at most this `chance`, at the error rate `max_error`."""
    return math.ceil(math.log(chance) / math.log1p(-max_error))
