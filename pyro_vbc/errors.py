"""What pyro-vbc raises and warns of."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """A mistake in the data or the settings. The message names the cause and what to do about it.

    Examples
    --------
    >>> from pyro_vbc import InputError, VBClassifier
    >>> try:
    ...     VBClassifier(epochs=0).fit([[0.0], [1.0]], [0, 1])
    ... except InputError as error:
    ...     print(error)
    epochs must be a whole number from 1, not 0
    """


class MalformedRows(InputError):
    """Some rows of a batch cannot be read. The message names the first, and the other rows may be sound."""

    def __init__(self, message: str, rows: Any = None, problem: str = "") -> None:
        """`rows` are their positions, or booleans [N]. `problem` says what is wrong with each of them."""
        super().__init__(message)
        self.rows = rows
        self.problem = problem


class DriftFound(Exception):
    """The rows have drifted, and the user asked the command to fail if so."""


class TrainingDiverged(RuntimeError):
    """The loss or its gradient stopped being finite. The last good checkpoint is untouched.

    A lower `learning_rate` often helps.
    """


class DataWarning(UserWarning):
    """The category of every warning about the data, such as too few rows or a batch that has drifted.

    The work goes on after such a warning.

    Examples
    --------
    To silence these warnings for a block of code:

    >>> import warnings
    >>> from pyro_vbc import DataWarning
    >>> with warnings.catch_warnings(action="ignore", category=DataWarning):
    ...     warnings.warn("only 12 rows", DataWarning)
    """


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Quotes the first `limit` names for a one-line message, and counts the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra to install for this `purpose`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra!r} extra ({error}): in the checkout, run pip install '.[{extra}]'"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """The message has to tell, because on a CPU torch raises a plain `RuntimeError` when memory runs out."""
    return isinstance(error, MemoryError) or any(
        phrase in str(error) for phrase in ("allocate memory", "out of memory", "_ALLOC_FAILED")
    )
