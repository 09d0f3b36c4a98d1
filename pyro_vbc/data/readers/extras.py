"""What rows carry beside inputs and labels: their group, time, weight and rater."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_vbc.data.examples import TRAIN_ONLY, Table, tensors_to_numpy
from pyro_vbc.data.labels import are_yes_no, label_matrix
from pyro_vbc.data.tables.cells import as_text, distinct_texts
from pyro_vbc.data.tables.numbers import parse_numbers
from pyro_vbc.errors import InputError, warn


def from_column(role: str, table: Table, name: str) -> np.ndarray:
    """Reads a column as [N] values. `role` is "group", "time", "weight", "rater" or "train_only"."""
    readers = {
        "group": _group_ids,
        "time": _time_ranks,
        "weight": _weights,
        "rater": _raters,
        TRAIN_ONLY: _marks,
    }
    return readers[role](table, name)


def from_arguments(
    rows: int,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    raters: ArrayLike | None = None,
    train_only: ArrayLike | None = None,
) -> dict[str, np.ndarray]:
    """`Examples.extras` from the arguments of `fit`."""
    extras = {}
    arguments = {
        "weight": ("sample_weight", sample_weight),
        "group": ("groups", groups),
        "rater": ("raters", raters),
        TRAIN_ONLY: (TRAIN_ONLY, train_only),
    }
    for role, (name, argument) in arguments.items():
        if argument is None:
            continue
        values = np.asarray(tensors_to_numpy(argument))
        if values.shape != (rows,):
            raise InputError(f"{name} needs a value for each of {rows} rows, not the shape {values.shape}")
        extras[role] = from_column(role, Table(pd.DataFrame({name: values}), "the arguments"), name)
    return extras


def _refuse_invalid_cells(table: Table, name: str, is_invalid: np.ndarray, expected: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        cell = as_text(table.frame[name].iloc[row])[:60]
        raise InputError(f"{table.place(row)}, {name!r}: {cell!r} is not {expected}")


def _group_ids(table: Table, name: str) -> np.ndarray:
    codes, texts = distinct_texts(table.frame[name])
    group_ids = pd.factorize(texts)[0][codes]
    is_empty = (texts == "")[codes]
    if is_empty.any():
        warn(f"{is_empty.sum()} rows have no {name!r}, so each counts as a group of its own")
    unused_ids = len(texts) + np.arange(len(codes))
    return np.where(is_empty, unused_ids, group_ids)


def _marks(table: Table, name: str) -> np.ndarray:
    """[N] booleans. An empty cell is a no, unless other cells say no outright.

    It is then a row that someone has added, which is no random draw.
    """
    codes, texts = distinct_texts(table.frame[name])
    is_valid = np.array([are_yes_no([text]) for text in texts])
    _refuse_invalid_cells(table, name, ~is_valid[codes], "yes or no")
    marks = label_matrix(replace(table, frame=table.frame[[name]]))[:, 0]
    return marks != 0 if (marks == 0).any() else marks == 1


def _raters(table: Table, name: str) -> np.ndarray:
    """Each row's rater, as a whole number if the column holds those, and otherwise as text."""
    cells = table.frame[name]
    codes, texts = distinct_texts(cells)
    are_numbers = cells.dtype.kind in "iu" and cells.notna().all()
    return cells.to_numpy(int).astype(object) if are_numbers else texts[codes]


def _weights(table: Table, name: str) -> np.ndarray:
    weights, _ = parse_numbers(table, name)
    is_valid = np.isfinite(weights) & (weights >= 0)
    _refuse_invalid_cells(table, name, ~is_valid, "a weight, which is a number from 0")
    if not weights.any():
        raise InputError(f"every weight in {name!r} is zero, which leaves no row to learn from")
    return weights


def _time_ranks(table: Table, name: str) -> np.ndarray:
    """Each row's rank in time. The column holds numbers, durations or dates."""
    readings = _possible_times(table, name)
    fewest_unread = min((times.isna().to_numpy() for times in readings), key=np.count_nonzero)
    expected = "a time: write numbers, or dates in one format such as 2024-01-31"
    _refuse_invalid_cells(table, name, fewest_unread, expected)
    ranks, *other_ranks = (times.rank(method="dense").to_numpy() for times in readings if times.notna().all())
    if any((ranks != other).any() for other in other_ranks):
        raise InputError(
            f"{table.name}, {name!r}: the day or the month may be first; write dates as 2024-01-31"
        )
    return ranks


def _possible_times(table: Table, name: str) -> list[pd.Series]:
    """The column's values. Dates that are not ISO 8601 are read twice: month first, and day first.

    Only the order matters here. So unlike a column of dates, this one may hold months alone, or dates
    whose two readings sort alike.
    """
    cells = table.frame[name]
    if cells.dtype.kind in "mM":
        return [cells]
    numbers, is_text = parse_numbers(table, name)
    if not is_text.any():
        return [pd.Series(numbers)]
    texts = cells.astype(object).map(as_text)
    iso = pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601")
    if iso.notna().any():
        return [iso]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return [pd.to_datetime(texts, errors="coerce", utc=True, dayfirst=first) for first in (False, True)]
