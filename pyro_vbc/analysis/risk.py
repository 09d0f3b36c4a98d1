"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import math

import numpy as np
from scipy import special

CONFIDENCE = 0.9


def p_value(total_loss: float, rows: int, max_error: float, binary: bool) -> float:
    """The chance of so little loss if the true mean were `max_error` or more.

    It is exact for losses of 0 and 1, and the Hoeffding–Bentkus bound for losses between them.
    """
    if not rows or total_loss >= rows * max_error:
        return 1.0
    tail = float(special.bdtr(math.ceil(total_loss - 1e-6), rows, max_error))
    mean = total_loss / rows
    divergence = special.rel_entr(mean, max_error) + special.rel_entr(1 - mean, 1 - max_error)
    return tail if binary else min(math.e * tail, math.exp(-rows * divergence))


def highest_level(
    levels: np.ndarray, doubt: np.ndarray, loss: np.ndarray, max_error: float, binary: bool
) -> float:
    """The highest of the `levels` up to which rows keep their mean loss within `max_error`, or -inf.

    The levels take in equal shares of the rows and were fixed before these rows were seen. They are tested
    in rising order. Each has a part of the 10% chance of being wrong, and passes it on if it holds, so
    one early mistake does not end the search. The first level that has enough rows to pass gets half.
    """
    chance, order = 1 - CONFIDENCE, doubt.argsort()
    needed = 1.3 * math.log(chance / 2) / math.log1p(-max_error)
    levels = levels[min(int(len(levels) * needed / max(len(doubt), 1)), len(levels) - 1) :]
    totals, found, allowed = np.append(0, loss[order].cumsum(dtype=float)), -math.inf, chance / 2
    for level, rows in zip(levels.tolist(), doubt[order].searchsorted(levels, "right").tolist(), strict=True):
        allowed += chance / 2 / len(levels)
        if p_value(totals[rows], rows, max_error, binary) <= allowed:
            found = level
        else:
            allowed = 0.0
    return found
