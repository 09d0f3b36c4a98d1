"""Temperature scaling."""

import math
from collections.abc import Callable

from scipy.optimize import minimize_scalar

PRIOR_SPREAD = 0.7
"""Standard deviation of a normal prior on log T. It steadies a few rows, and many rows outweigh it."""


def fit_temperature(total_nll: Callable[[float], float], informative: bool = True) -> float:
    """The T that makes validation rows most probable.

    Rows that are all right, or all wrong, are not `informative`: they would drive T to 0 or to infinity.
    """
    reach = math.log(20 if informative else 2)
    found = minimize_scalar(
        lambda log_t: total_nll(math.exp(log_t)) + (log_t / PRIOR_SPREAD) ** 2 / 2,
        bounds=(-reach, reach),
        method="bounded",
        options={"xatol": 5e-3},
    )
    return math.exp(found.x)
