"""Split conformal prediction."""

import math

import numpy as np

from pyro_vbc.errors import InputError, warn


def probability_floor(held_out: np.ndarray, coverage: float) -> float:
    """Sets of all classes with at least this probability hold the truth for `coverage` of new rows."""
    if not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage!r}")
    may_miss = math.floor((len(held_out) + 1) * (1 - coverage) + 1e-9)
    if may_miss < 1:
        warn(
            f"coverage {coverage:g} needs {math.ceil(coverage / (1 - coverage) - 1e-9)} "
            "conformal rows and the run "
            f"has {len(held_out)}, so each set holds every class: lower the coverage, or raise conformal_size"
        )
        return 0.0
    return float(np.sort(held_out)[min(may_miss, len(held_out)) - 1])


def alarm_level(held_out: np.ndarray, rate: float) -> tuple[float, float]:
    """The score above which an input is flagged, and the share of familiar inputs expected above it.

    That share is at most `rate`, unless the rows are too few: n rows cannot promise less than 1/(n+1).
    """
    if not len(held_out):
        return math.inf, 0.0
    above = min(max(math.floor((len(held_out) + 1) * rate + 1e-9), 1), len(held_out))
    return float(np.sort(held_out)[-above]), above / (len(held_out) + 1)
