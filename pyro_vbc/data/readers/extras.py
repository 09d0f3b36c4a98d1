"""What rows carry beside inputs and labels: their group, their time and their weight."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table, on_host
from pyro_vbc.data.tables.cells import as_text, distinct_texts
from pyro_vbc.data.tables.numbers import parse_numbers
from pyro_vbc.errors import InputError, warn


def from_column(role: str, table: Table, name: str) -> np.ndarray:
    return {"group": _groups, "time": _times, "weight": _weights}[role](table, name)


def from_arguments(rows: int, sample_weight: Any, groups: Any) -> dict[str, np.ndarray]:
    """`Examples.extras` from the arguments of `fit`."""
    found = {}
    for role, name, given in (("weight", "sample_weight", sample_weight), ("group", "groups", groups)):
        if given is not None:
            values = np.asarray(on_host(given))
            if values.shape != (rows,):
                raise InputError(
                    f"{name} needs a value for each of {rows} rows, not the shape {values.shape}"
                )
            found[role] = from_column(role, Table(pd.DataFrame({name: values}), "the arguments"), name)
    return found


def _refuse(table: Table, name: str, bad: np.ndarray, expected: str) -> None:
    for row in np.flatnonzero(bad)[:1]:
        raise InputError(
            f"{table.place(row)}, {name!r}: {as_text(table.frame[name].iloc[row])[:60]!r} is not {expected}"
        )


def _groups(table: Table, name: str) -> np.ndarray:
    codes, texts = distinct_texts(table.frame[name])
    groups, empty = pd.factorize(texts)[0][codes], (texts == "")[codes]
    if empty.any():
        warn(f"{empty.sum()} rows have no {name!r}, so each counts as a group of its own")
    return np.where(empty, len(texts) + np.arange(len(codes)), groups)


def _weights(table: Table, name: str) -> np.ndarray:
    weights = parse_numbers(table, name)[0]
    _refuse(table, name, ~(np.isfinite(weights) & (weights >= 0)), "a weight, which is a number from 0")
    if not weights.any():
        raise InputError(f"every weight in {name!r} is zero, which leaves no row to learn from")
    return weights


def _times(table: Table, name: str) -> np.ndarray:
    """Each row's rank in time. Numbers, ISO 8601 and dates in one other format all serve."""
    cells = table.frame[name]
    if cells.dtype.kind in "mM":
        readings = [cells]
    elif not (numbers := parse_numbers(table, name))[1].any():
        readings = [pd.Series(numbers[0])]
    else:
        text = cells.astype(object).map(as_text)
        readings = [pd.to_datetime(text, errors="coerce", utc=True, format="ISO8601")]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            if readings[0].isna().all():
                readings = [
                    pd.to_datetime(text, errors="coerce", utc=True, dayfirst=d) for d in (False, True)
                ]
    gaps = min((reading.isna().to_numpy() for reading in readings), key=np.count_nonzero)
    _refuse(table, name, gaps, "a time: write numbers, or dates in one format such as 2024-01-31")
    first, *others = (
        reading.rank(method="dense").to_numpy() for reading in readings if reading.notna().all()
    )
    if any((first != other).any() for other in others):
        raise InputError(
            f"{table.name}, {name!r}: the day or the month may be first; write dates as 2024-01-31"
        )
    return first
