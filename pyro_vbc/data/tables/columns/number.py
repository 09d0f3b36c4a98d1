"""A column of measurements or counts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.index import numbers_the_rows
from pyro_vbc.data.tables.numbers import mark_of, parse_numbers, readings
from pyro_vbc.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_PLAIN = {int, float, np.int32, np.int64, np.float32, np.float64}
_BOUND = re.compile(r"[<>≤≥]=?\s*-?[\d.,]+")
_SECONDS, _LENIENT = ", in seconds", ", with other text as empty"


@dataclass(frozen=True)
class Number(Column):
    kind = "number"

    has_gaps: bool = False
    """Whether it had empty cells in training. If so, the network is told where they are."""

    offset: float = 0.0
    """What is taken off before float32, which could not otherwise tell the values apart."""
    largest: float = field(default=0.0, compare=False)
    """The greatest magnitude in training. It helps to tell 1.234 from 1234."""

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        dtype = table.frame[name].dtype
        if dtype.kind in "bMc" or isinstance(dtype, pd.CategoricalDtype) or _is_text(table, name):
            return None
        values, other = parse_numbers(table, name)
        if other.any():
            _check_numeric(table, name, values, other)
        if other.any() or _are_codes(table, name):
            return None
        _check_mark(table, name)
        column, present = cls._of(name, values, _SECONDS * (dtype.kind == "m")), values[np.isfinite(values)]
        if not column.fields or column.note or len(present) < 10 or (present % 1).any():
            return column
        return Ignored(name, "an ID") if numbers_the_rows(name, present) else column

    @classmethod
    def stated(cls, table: Table, name: str) -> Column:
        """The user says that it holds numbers, so any other text in it counts as empty."""
        values, other = _values(table, name, lenient=True)
        if np.isnan(values).all() and other.any():
            raise InputError(f"the column {name!r} of {table.name} is said to be numeric, and has no number")
        return cls._of(name, values, _LENIENT)

    @classmethod
    def _of(cls, name: str, values: np.ndarray, note: str) -> Column:
        present = values[~np.isnan(values)]
        gaps = len(present) < len(values)
        if not len(present):
            return Ignored(name, "empty")
        if present.min() == present.max() and not gaps:
            return Ignored(name, "constant")
        largest = float(np.abs(present[np.isfinite(present)]).max(initial=0))
        return cls(name, note, gaps, offset_of(present), largest)

    @property
    def fields(self) -> list[Column]:
        return [self]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        values, other = _values(table, name, self.note == _LENIENT, self.largest)
        if other.any() and self.note != _LENIENT:
            raise _not_a_number(table, name, other)
        missing["empty", self.name] += check_finite(
            values[:, None], lambda row: f"{table.place(row)}, column {name!r}"
        )
        return [values - self.offset]

    def encode_cell(self, cell: Any) -> float | None:
        if type(cell) not in _PLAIN:
            return None
        value = cell if type(cell) is int else float(cell)  # NumPy's scalars are slow to compare
        return None if abs(value) > _FLOAT32_MAX else value - self.offset

    def describe(self) -> str:
        return "number" + self.note + ", some empty" * self.has_gaps


def offset_of(values: np.ndarray) -> float:
    """The distinct values' median, if float32 would round them by a share of their spread, and else 0."""
    some = np.unique(values[:: len(values) // 2000 + 1].astype(float))
    some = some[np.abs(some) < _FLOAT32_MAX]
    if not len(some):
        return 0.0
    median = some[len(some) // 2]
    apart = np.sort(np.abs(some[some != median] - median))
    rounding = np.abs(some - some.astype(np.float32))
    lost = len(apart) and np.sort(rounding)[-len(some) // 4] > apart[len(apart) // 2] / 500
    return float(median) if lost else 0.0


def _values(table: Table, name: Any, lenient: bool, largest: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """`parse_numbers`, where True and False are 1 and 0. Even `lenient`, a second decimal mark is refused."""
    values, other = parse_numbers(table, name, largest)
    if other.any():
        if lenient and (respelt := other & ~readings(table, name).text).any():
            raise _not_a_number(table, name, respelt)
        codes, texts = distinct_texts(table.frame[name])
        truth = np.isin(texts, ["True", "False"])[codes]
        values, other = np.where(truth, (texts == "True")[codes], values), other & ~truth
    return values, other


def _is_text(table: Table, name: str) -> bool:
    """So much of it is text that a cell such as 1.234 among it need not be settled."""
    cells = readings(table, name)
    numbers = np.count_nonzero(np.isfinite(np.fmax(cells.point, cells.comma)))
    return cells.text.sum() > numbers and len(distinct_texts(table.frame[name][cells.text])[1]) > 2


def _are_codes(table: Table, name: str) -> bool:
    """Digits with leading zeros, such as postcodes, name things and do not count them."""
    if not readings(table, name).padded.any():
        return False
    texts = [text for text in distinct_texts(table.frame[name].head(5000))[1] if text]
    padded = np.array([bool(re.fullmatch(r"0\d+", text)) for text in texts])
    # One stray "05" among counts does not make them codes. Codes share a width, or many are padded.
    return bool(
        padded.any() and (padded.mean() > 0.2 or (len(set(map(len, texts))) == 1 < len(texts[0]) - 1))
    )


def _check_mark(table: Table, name: str) -> None:
    """Among columns with points, 1,2 may as well be a list as a number."""
    cells = readings(table, name)
    if not table.decimal and table.shown and cells.mark not in (None, table.shown):
        at = int((np.isnan(cells.under(table.shown)) > np.isnan(cells.under(cells.mark))).argmax())
        raise InputError(
            f"{table.place(at)}, column {name!r}: {table.frame[name].iloc[at]!r} is not a number with the "
            f"other columns' decimal mark {table.shown!r}; say what it is with --numeric or --categorical"
        )


def _check_numeric(table: Table, name: str, values: np.ndarray, other: np.ndarray) -> None:
    """Measurements with a few stray cells must not quietly turn into categories."""
    numbers, strays = values[np.isfinite(values)], distinct_texts(table.frame[name][other])[1]
    fractions, stray, distinct = bool((numbers % 1).any()), int(other.sum()), len(np.unique(numbers))
    # Whole numbers among much text are more likely codes, such as ticket numbers.
    mostly = len(numbers) >= (stray if fractions else 4 * stray) or len(strays) <= 2
    # A handful of levels that end in ">4" are categories.
    bounds = distinct > 5 and (any if len(numbers) >= stray else all)(map(_BOUND.fullmatch, strays))
    counts = distinct > 20 or (distinct > 8 and len(numbers) >= 20 * stray)
    respelt = int((other & ~readings(table, name).text).sum())
    if (mostly and (fractions or counts)) or bounds or respelt > 0.9 * stray:
        raise _not_a_number(
            table, name, other, f", or name {name!r} with --numeric, --categorical or --ignore"
        )


def _not_a_number(table: Table, name: Any, other: np.ndarray, hint: str = "") -> InputError:
    at, cells = int(other.argmax()), readings(table, name)
    mark = "" if cells.text[at] else f" with the decimal mark {mark_of(table, cells)!r}"
    return InputError(
        f"{table.place(at)}, column {name!r}: "
        f"{str(table.frame[name].iloc[at])[:60]!r} is not a number{mark}; "
        f"correct or empty the cell{hint}"
    )


def check_finite(values: np.ndarray, place: Callable[[int], str]) -> int:
    """Refuses infinity, and returns the number of NaNs. `place` names a row for the message."""
    if values.dtype.kind != "f" or not values.size:
        return 0
    with np.errstate(all="ignore"):
        # One quick pass settles the usual case.
        flat = values.reshape(-1) if values.flags.c_contiguous else None
        if flat is not None and np.einsum("i,i->", flat, flat) < _FLOAT32_MAX:
            return 0
        rows = np.flatnonzero(((values > _FLOAT32_MAX) | (values < -_FLOAT32_MAX) | np.isinf(values)).any(1))
    if len(rows):
        raise InputError(
            f"{place(rows[0])} holds infinity or a value too large for float32: correct or empty it"
        )
    return int(np.isnan(values).sum())
