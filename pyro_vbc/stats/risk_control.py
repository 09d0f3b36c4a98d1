"""A bound on the error among accepted rows, after "Learn then Test: Calibrating Predictive Algorithms to
Achieve Risk Control"."""

import itertools
import math

import numpy as np
import scipy

CONFIDENCE = 0.9
_LEVELS = 100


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


def highest_level(expected_error: np.ndarray, loss: np.ndarray, max_error: float, binary: bool) -> float:
    """The highest level such that rows with less doubt keep their mean loss within `max_error`.

    It is inf if all rows do, and -inf if no level can be shown to. The levels are tested in rising order,
    and a level that fails ends the run of tests. The 10% chance of being wrong is divided among a few
    starting levels, so one early mistake does not end all. A level that holds passes its part on.
    """
    order = expected_error.argsort()
    expected_error = expected_error[order]
    total_loss = np.append(0, loss[order].cumsum(dtype=float))
    starts = starting_counts(len(expected_error), max_error)
    counts = np.union1d(starts, np.linspace(0, len(expected_error), _LEVELS + 1).astype(int))
    found, chance = -math.inf, 0.0
    for count in counts.astype(int).tolist():
        if count in starts:
            chance += (1 - CONFIDENCE) / len(starts)
        # Rows of equal doubt are accepted together.
        rows = int(expected_error.searchsorted(expected_error[count - 1], "right")) if count else 0
        if chance and p_value(total_loss[rows], rows, max_error, binary) <= chance:
            found = float(expected_error[rows]) if rows < len(expected_error) else math.inf
        else:
            chance = 0.0
    return found


def starting_counts(rows: int, max_error: float) -> list[int]:
    """How many of the most confident rows each starting level takes.

    The first takes the fewest rows that can pass its test, which they do only without a mistake. Each
    later one takes twice as many. There are as many starts as the rows have room for.
    """
    counts: list[int] = []
    for number in itertools.count(1):
        fewest = rows_without_mistake(max_error, (1 - CONFIDENCE) / number)
        if fewest * 2 ** (number - 1) > rows:
            break
        counts = [fewest * 2**step for step in range(number)]
    return counts


def rows_without_mistake(max_error: float, chance: float = 1 - CONFIDENCE) -> int:
    """How many rows must all be right before an error rate of `max_error` has only this chance."""
    return math.ceil(math.log(chance) / math.log1p(-max_error))
