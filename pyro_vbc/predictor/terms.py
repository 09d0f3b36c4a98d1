"""What a user asks of `decide`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_vbc.errors import InputError, listing
from pyro_vbc.settings.validation import checked_max_error
from pyro_vbc.tasks.base import Task


@dataclass(frozen=True)
class Terms:
    """With neither a `max_error` nor a `capacity`, nobody asks which rows are accepted."""

    max_error: float | None = None
    coverage: float = 0.9
    costs: np.ndarray | None = None
    """[true class, answer]."""
    capacity: float | None = None
    check_batch: bool = True

    def __post_init__(self) -> None:
        capacity: Any = self.capacity
        if capacity is not None and not (isinstance(capacity, Real) and 0 <= float(capacity) < 1):
            raise InputError(f"capacity is a share of the batch below 1, such as 0.03, not {capacity!r}")

    @classmethod
    def checked(
        cls,
        task: Task,
        max_error: Any,
        coverage: float,
        costs: Any = None,
        capacity: Any = None,
        check_batch: bool = True,
    ) -> Self:
        """The user's arguments. A `capacity` replaces the error bound."""
        bound = checked_max_error(max_error) if capacity is None else None
        table = None if costs is None else _checked_costs(task, costs)
        return cls(bound, coverage, table, capacity, bool(check_batch))

    @property
    def accepts_rows(self) -> bool:
        return self.max_error is not None or self.capacity is not None


def check_takes_costs(task: Task) -> None:
    if not task.is_multiclass:
        raise InputError("costs need a model of one class a row, and this one predicts label sets")


def _checked_costs(task: Task, costs: Any) -> np.ndarray:
    check_takes_costs(task)
    if isinstance(costs, pd.DataFrame):
        costs = costs.iloc[
            _class_order(task, costs.index, "index"), _class_order(task, costs.columns, "columns")
        ]
    shape = (len(task.classes),) * 2
    needed = f"costs must be finite numbers of the shape {shape}, with a row for each true class"
    try:
        table = np.array(costs, float)
    except (TypeError, ValueError) as error:
        raise InputError(needed) from error
    if table.shape != shape or not np.isfinite(table).all():
        raise InputError(needed)
    return table


def _class_order(task: Task, names: pd.Index, axis: str) -> np.ndarray:
    """[C], where each class stands among the `names`."""
    positions = [task.find(name) for name in names]
    if len(positions) != len(task.classes) or set(positions) != set(range(len(positions))):
        raise InputError(
            f"the {axis} of costs must name each of the classes {listing(task.names)} once, "
            f"not {listing(names)}"
        )
    return np.argsort(np.array(positions))
