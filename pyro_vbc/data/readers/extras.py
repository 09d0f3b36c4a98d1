"""What rows carry beside inputs and labels: their group, their time and their weight."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_vbc.data.examples import Table, on_host
from pyro_vbc.data.tables.cells import as_text, distinct_texts
from pyro_vbc.data.tables.columns.date import parse_dates
from pyro_vbc.data.tables.numbers import parse_numbers
from pyro_vbc.errors import InputError, warn

_UTC_OFFSET = r":\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])? ?(?:UTC|GMT)? ?([+-])(\d\d):?(\d\d)?$"
"""The sign, hours and minutes of an offset that follows a time, as in 12:00+05:30."""


def from_column(role: str, table: Table, name: str) -> np.ndarray:
    """Reads a column as [N] values. `role` is "group", "time" or "weight"."""
    readers = {"group": _group_ids, "time": _time_ranks, "weight": _weights}
    return readers[role](table, name)


def from_arguments(
    rows: int, sample_weight: ArrayLike | None, groups: ArrayLike | None
) -> dict[str, np.ndarray]:
    """`Examples.extras` from the arguments of `fit`."""
    extras = {}
    for role, name, argument in (("weight", "sample_weight", sample_weight), ("group", "groups", groups)):
        if argument is None:
            continue
        values = np.asarray(on_host(argument))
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


def _weights(table: Table, name: str) -> np.ndarray:
    weights, _ = parse_numbers(table, name)
    is_valid = np.isfinite(weights) & (weights >= 0)
    _refuse_invalid_cells(table, name, ~is_valid, "a weight, which is a number from 0")
    if not weights.any():
        raise InputError(f"every weight in {name!r} is zero, which leaves no row to learn from")
    return weights


def _time_ranks(table: Table, name: str) -> np.ndarray:
    """Each row's rank in time. The column holds numbers, durations or dates."""
    times = table.frame[name]
    if times.dtype.kind not in "mM":
        numbers, is_text = parse_numbers(table, name)
        times = pd.Series(_dates_in_utc(table, name) if is_text.any() else numbers)
    expected = "a time: write numbers, or dates in one format such as 2024-01-31"
    _refuse_invalid_cells(table, name, times.isna().to_numpy(), expected)
    return times.rank(method="dense").to_numpy()


def _dates_in_utc(table: Table, name: str) -> pd.DatetimeIndex:
    try:
        local_times, _, _ = parse_dates(table, name, table.date_order)
    except InputError as error:
        # The parser's message advises --date-order, which is applied only after the file is read.
        raise InputError(
            f"{table.name}, {name!r}: the day or the month may be first; write dates as 2024-01-31"
        ) from error
    # The parser drops UTC offsets, and rows from different time zones cannot be ordered without them.
    codes, texts = distinct_texts(table.frame[name])
    offsets = pd.Series(texts, dtype=str).str.extract(_UTC_OFFSET)
    sign = np.where(offsets[0] == "-", -1, 1)
    minutes = offsets[[1, 2]].astype(float).fillna(0).to_numpy() @ [60, 1]
    return local_times - pd.to_timedelta((sign * minutes)[codes], unit="min")
