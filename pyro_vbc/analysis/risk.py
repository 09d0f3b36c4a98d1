"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import math

import numpy as np
import scipy

CONFIDENCE = 0.9


def p_value(total_loss: float, rows: int, max_error: float, binary: bool) -> float:
    """The chance of so little loss if the true mean were `max_error` or more.

    It is exact for losses of 0 and 1, and the Hoeffding–Bentkus bound for losses between them.
    """
    if not rows or total_loss >= rows * max_error:
        return 1.0
    tail = float(scipy.special.bdtr(math.ceil(total_loss - 1e-6), rows, max_error))
    mean = total_loss / rows
    divergence = scipy.special.rel_entr(mean, max_error) + scipy.special.rel_entr(1 - mean, 1 - max_error)
    return tail if binary else min(math.e * tail, math.exp(-rows * divergence))


def highest_level(
    levels: np.ndarray, doubt: np.ndarray, loss: np.ndarray, max_error: float, binary: bool
) -> float:
    """The highest of the `levels` up to which rows keep their mean loss within `max_error`, or -inf.

    The levels take in equal shares of the rows and were fixed before these rows were seen. They are tested
    in rising order. The 10% chance of being wrong is divided among a few starting levels, each with twice
    the rows of the one before. A level that holds passes its part on, so one early mistake ends nothing.
    """
    chance, order, last = 1 - CONFIDENCE, doubt.argsort(), len(levels) - 1
    fewest = 2 * math.log(chance) / math.log1p(-max_error)
    first = max(1.0, len(levels) * fewest / max(len(doubt), 1))
    starts = {min(math.ceil(first * 2**step) - 1, last) for step in range(len(levels).bit_length() + 1)}
    totals, found, allowed = np.append(0, loss[order].cumsum(dtype=float)), -math.inf, 0.0
    for number, level in enumerate(levels.tolist()):
        rows = int(np.count_nonzero(doubt <= level))
        allowed += chance / len(starts) * (number in starts)
        if allowed and p_value(totals[rows], rows, max_error, binary) <= allowed:
            found = level
        else:
            allowed = 0.0
    return found
