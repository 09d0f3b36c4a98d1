"""What pyro-vbc raises and warns of."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A mistake in the data or the settings. The message names the cause and what to do about it."""


class TrainingDiverged(RuntimeError):
    """The loss or its gradient stopped being finite. The last good checkpoint is untouched."""


class DataWarning(UserWarning):
    """The work goes on, but the data was not all that it should be."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Quote some names for a one-line message."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra!r} extra ({error}): in the checkout, run pip install '.[{extra}]'"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a `RuntimeError` for it, which on a CPU has no class of its own."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("allocate memory", "out of memory", "_ALLOC_FAILED")
    )
