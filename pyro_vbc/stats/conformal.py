"""Split conformal prediction, over all rows and within each class."""

import math
from numbers import Real

import numpy as np
import scipy

from pyro_vbc.errors import InputError, warn
from pyro_vbc.stats.risk_control import CONFIDENCE


def rows_needed(coverage: float) -> int:
    """The fewest conformal rows that can promise this coverage."""
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage!r}")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def probability_floor(held_out: np.ndarray, coverage: float) -> float:
    """Sets of all classes with at least this probability hold the truth for `coverage` of new rows."""
    needed = rows_needed(coverage)
    may_miss = math.floor((len(held_out) + 1) * (1 - coverage) + 1e-9)
    if may_miss < 1:
        warn(
            f"coverage {coverage:g} needs {needed} conformal rows and the run has {len(held_out)}, so each "
            "set holds every class: lower the coverage, or raise conformal_size"
        )
        return 0.0
    return float(np.sort(held_out)[min(may_miss, len(held_out)) - 1])


def by_class(
    scores: np.ndarray, labels: np.ndarray, classes: int, least: int
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """The scores of each class that has `least` or more, and those of all other classes in one pool."""
    counts = np.bincount(labels, minlength=classes)
    each = np.split(scores[labels.argsort(kind="stable")], counts.cumsum()[:-1])
    return {c: own for c, own in enumerate(each) if len(own) >= least}, scores[counts[labels] < least]


def class_floors(
    scores: np.ndarray, labels: np.ndarray, classes: int, coverage: float, overall: float
) -> tuple[np.ndarray, list[int]]:
    """A floor for each class, and the classes with too few rows, which share one.

    A pool that is itself too small takes in every row that it has, and is never above the `overall` floor.
    """
    own, pool = by_class(scores, labels, classes, needed := rows_needed(coverage))
    shared = probability_floor(pool, coverage) if len(pool) >= needed else pool.min(initial=overall)
    floors = [probability_floor(own[c], coverage) if c in own else shared for c in range(classes)]
    return np.array(floors), [c for c in range(classes) if c not in own]


def alarm_level(held_out: np.ndarray, rate: float) -> float:
    """The score above which an input is flagged.

    With 90% confidence, at most the share `rate` of familiar inputs lies above it. If the rows are too few
    to show that, it is their highest score.
    """
    if not len(held_out):
        return math.inf
    # The k-th highest score is too low only if fewer than k rows are among the true top share.
    above = int(scipy.stats.binom.ppf(1 - CONFIDENCE, len(held_out), rate))
    return float(np.sort(held_out)[-max(above, 1)])


def stated_alarm_rate(rows: int, rate: float) -> float:
    """The share of familiar inputs that the flag marks at most. n rows cannot promise less than 1/(n+1)."""
    return max(rate, 1 / (rows + 1)) if rows else 0.0
