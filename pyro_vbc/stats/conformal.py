"""Split conformal prediction, over all rows and within each class."""

import math
from numbers import Real

import numpy as np
import scipy

from pyro_vbc.errors import InputError, warn
from pyro_vbc.stats.risk_control import CONFIDENCE
from pyro_vbc.stats.rounding import above_score, below


def rows_needed(coverage: float) -> int:
    """The fewest conformal rows that can promise this coverage."""
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage!r}")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def probability_floor(held_out: np.ndarray, coverage: float) -> float:
    """The conformal threshold, from the probabilities [n] that `held_out` rows gave their true class.

    A set of all classes with at least this probability holds the true class for `coverage` of new rows.
    """
    needed = rows_needed(coverage)
    may_miss = math.floor((len(held_out) + 1) * (1 - coverage) + 1e-9)
    if may_miss < 1:
        warn(
            f"coverage {coverage:g} needs {needed} conformal rows and the run has {len(held_out)}, so each "
            "set holds every class: lower the coverage, or raise conformal_size"
        )
        return 0.0
    return below(np.sort(held_out)[min(may_miss, len(held_out)) - 1])


def lowest_floor(held_out: np.ndarray, at_most: float) -> float:
    """The threshold for rows that are too few for a guarantee. It covers all of them."""
    return min(at_most, below(held_out.min(initial=np.inf)))


def by_class(
    scores: np.ndarray, labels: np.ndarray, classes: int, min_rows: int
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """The scores of each class that has at least `min_rows`, and those of all other classes in one pool."""
    counts = np.bincount(labels, minlength=classes)
    per_class = np.split(scores[labels.argsort(kind="stable")], counts.cumsum()[:-1])
    large_classes = {label: values for label, values in enumerate(per_class) if len(values) >= min_rows}
    return large_classes, scores[counts[labels] < min_rows]


def class_floors(
    scores: np.ndarray, labels: np.ndarray, classes: int, coverage: float, overall: float
) -> tuple[np.ndarray, list[int]]:
    """A `probability_floor` for each class, and the classes with too few rows, which are pooled for one.

    If the pool is itself too small, its floor is its lowest score, and at most the `overall` floor.
    """
    needed = rows_needed(coverage)
    large_classes, pool = by_class(scores, labels, classes, needed)
    pool_floor = probability_floor(pool, coverage) if len(pool) >= needed else lowest_floor(pool, overall)
    floors = [
        probability_floor(large_classes[label], coverage) if label in large_classes else pool_floor
        for label in range(classes)
    ]
    return np.array(floors), [label for label in range(classes) if label not in large_classes]


def alarm_level(held_out: np.ndarray, rate: float) -> float:
    """The score above which an input is flagged.

    With 90% confidence, at most the share `rate` of familiar inputs lies above that score. If the
    `held_out` scores are too few to show this, the highest of them is used.
    """
    if not len(held_out):
        return math.inf
    # The k-th highest score is too low only if fewer than k rows are among the true top share.
    above = int(scipy.stats.binom.ppf(1 - CONFIDENCE, len(held_out), rate))
    return above_score(np.sort(held_out)[-max(above, 1)])


def stated_alarm_rate(rows: int, rate: float) -> float:
    """The share of familiar inputs that the flag marks at most. n rows cannot promise less than 1/(n+1)."""
    return max(rate, 1 / (rows + 1)) if rows else 0.0
