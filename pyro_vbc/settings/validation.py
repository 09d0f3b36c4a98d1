"""Checks of the estimator's arguments that are not fields of a `Config`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from pyro_vbc.errors import InputError
from pyro_vbc.settings.config import LARGEST

RandomState = int | np.random.RandomState | np.random.Generator | None


def seed_from(random_state: RandomState) -> int:
    """An integer seed. None takes fresh entropy, and leaves NumPy's global generator alone."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    if not isinstance(random_state, Integral) or not 0 <= int(random_state) < 2**32:
        raise InputError(
            f"random_state must be None, a NumPy generator or a whole number from 0, not {random_state!r}"
        )
    return int(random_state)


def checked_num_samples(num_samples: object) -> int:
    if not isinstance(num_samples, Integral) or int(num_samples) < 1:
        raise InputError(f"num_samples must be a whole number from 1, not {num_samples!r}")
    if int(num_samples) > LARGEST["num_draws"]:
        raise InputError(f"num_samples is {num_samples:,}, and the limit is {LARGEST['num_draws']:,}")
    return int(num_samples)


def checked_callbacks(callbacks: Any) -> list[Callable[..., Any]]:
    """A list of functions, from None, one function, or several."""
    if not callbacks:
        return []
    functions = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, functions)):
        raise InputError(f"callbacks must be a list of functions that take a dict, not {callbacks!r}")
    return functions


def checked_max_error(max_error: Any) -> float:
    if not isinstance(max_error, float | np.floating) or not 0 < max_error < 1:
        raise InputError(f"max_error must lie between 0 and 1, such as 0.02, not {max_error!r}")
    return float(max_error)
