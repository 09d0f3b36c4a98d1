"""Reads the rows' groups, times, weights, raters and selection, from columns or from arguments."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_vbc.data.examples import TRAIN_ONLY, Examples, Table, tensors_to_numpy
from pyro_vbc.data.labels import are_yes_no, label_matrix
from pyro_vbc.data.metadata import Metadata
from pyro_vbc.data.selection import AT_RANDOM, CHOSEN
from pyro_vbc.data.tables.cells import as_text, distinct_texts, name_key
from pyro_vbc.data.tables.numbers import parse_numbers
from pyro_vbc.errors import InputError, warn


def from_columns(table: Table, columns: dict[str, str]) -> Metadata:
    """`columns` maps some of "group", "time", "weight", "rater" and "train_only" to a column's name."""
    readers = {
        "group": _group_ids,
        "time": _time_ranks,
        "weight": _weights,
        "rater": _raters,
        TRAIN_ONLY: _selection,
    }
    values = {role: readers[role](table, name) for role, name in columns.items()}
    return Metadata(selection=values.pop(TRAIN_ONLY, None), **values)


def from_arguments(
    rows: int,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    raters: ArrayLike | None = None,
    train_only: ArrayLike | None = None,
) -> Metadata:
    """The metadata of so many `rows`, from the arguments of `fit`."""
    arguments = {
        "weight": ("sample_weight", sample_weight),
        "group": ("groups", groups),
        "rater": ("raters", raters),
        TRAIN_ONLY: (TRAIN_ONLY, train_only),
    }
    frame = pd.DataFrame(index=range(rows))
    columns = {}
    for role, (name, argument) in arguments.items():
        if argument is None:
            continue
        values = np.asarray(tensors_to_numpy(argument))
        if values.shape != (rows,):
            raise InputError(f"{name} needs a value for each of {rows} rows, not the shape {values.shape}")
        frame[name] = values
        columns[role] = name
    return from_columns(Table(frame, "the arguments"), columns)


def take_train_only_column(examples: Examples) -> Examples:
    """The column that `suggest` adds says how the rows were selected. It is never an input."""
    table = examples.inputs
    if not isinstance(table, Table) or TRAIN_ONLY not in table.frame:
        return examples
    if examples.metadata.selection is None:
        examples = examples.with_metadata(selection=_selection(table, TRAIN_ONLY))
    return replace(examples, inputs=replace(table, frame=table.frame.drop(columns=TRAIN_ONLY)))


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


def _selection(table: Table, name: str) -> np.ndarray:
    """[N] selection probabilities, from a column that says yes for the chosen rows.

    An empty cell is a row that someone has added, which is no random draw.
    Only in a column of the user's own that never says no does an empty cell mean no.
    """
    codes, texts = distinct_texts(table.frame[name])
    is_valid = np.array([are_yes_no([text]) for text in texts])
    _refuse_invalid_cells(table, name, ~is_valid[codes], "yes or no")
    marks = label_matrix(replace(table, frame=table.frame[[name]]))[:, 0]
    empty_means_no = name_key(name) != name_key(TRAIN_ONLY) and not (marks == 0).any()
    is_chosen = marks == 1 if empty_means_no else marks != 0
    return np.where(is_chosen, CHOSEN, AT_RANDOM)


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
