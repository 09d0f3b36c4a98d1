"""Numbers as people write them, with either decimal mark. A typed number is never parsed again."""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.cells import NO_NUMBER, NumberCell, as_text
from pyro_vbc.errors import InputError

_BLANKS = " \u00a0\u202f\u2009"
_BLOCK_CELLS = 500_000
"""Columns are parsed together up to this many cells, since each call on a column has a fixed cost."""
_NEAR = 30
"""The two readings of 1.234 are 1,000 times apart. A number within this factor of one speaks for it."""


class ParsedNumbers(NamedTuple):
    """[N] each. A cell that is no number under a mark is NaN there."""

    point: np.ndarray
    comma: np.ndarray
    text: np.ndarray
    """The cells that are neither empty nor a number."""
    padded: np.ndarray
    """The digits with a leading zero."""

    def under(self, mark: str | None) -> np.ndarray:
        return self.comma if mark == "," else self.point

    @property
    def mark(self) -> str | None:
        """The mark of most of the cells that can be read in only one way."""
        no_point, no_comma = np.isnan(self.point), np.isnan(self.comma)
        points, commas = np.count_nonzero(no_comma > no_point), np.count_nonzero(no_point > no_comma)
        return "," if commas > points else "." if points else None


def readings(table: Table, name: Any) -> ParsedNumbers:
    if name not in table.parsed:
        column = table.frame[name]
        if _is_typed(column.dtype):
            numbers = column.dt.total_seconds() if column.dtype.kind == "m" else column
            values, none = numbers.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
            return ParsedNumbers(values, values, none, none)
        start, whole = table.frame.columns.get_loc(name), table.frame.size <= 4 * _BLOCK_CELLS
        block = table.frame.iloc[:, start : None if whole else start + _BLOCK_CELLS // len(table) + 1]
        if not whole:
            table.parsed.clear()
        table.parsed.update(_parsed(block, only_text=table.unit == "line"))
    return table.parsed[name]


def with_shown_mark(table: Table, names: Iterable[Any]) -> Table:
    """The table with the decimal mark that most of these columns show. Other columns have no say."""
    if table.decimal or table.shown:
        return table
    head, kinds = table[:5000] if len(table) > 5000 else table, table.frame.dtypes.to_dict()
    each = (readings(head, name) for name in names if not _is_typed(kinds[name]))
    marks = [own.mark for own in each if own.text.sum() <= np.isfinite(np.fmax(*own[:2])).sum() / 10]
    mark = max(".,", key=marks.count)
    if mark not in marks:
        return table
    marked = replace(table, shown=mark)
    marked.parsed.update(table.parsed)
    return marked


def parse_numbers(table: Table, name: Any, largest: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """A column as floats, NaN where it has no number, and a mask of the cells that hold other text.

    `largest` is the column's greatest magnitude in training, if that is known.
    """
    cells = readings(table, name)
    if cells.point is cells.comma:
        return cells.point, cells.text
    mark, either = mark_of(table, cells), np.fmax(np.abs(cells.point), np.abs(cells.comma))
    doubtful = np.abs(cells.point) < either
    doubtful |= np.abs(cells.comma) < either
    if not table.decimal and doubtful.any() and not _is_settled(table, cells, doubtful, largest):
        at = int(doubtful.argmax())
        raise InputError(
            f"{table.place(at)}, column {name!r}: {as_text(table.frame[name].iloc[at])!r} may be "
            f"{cells.point[at]:g} or {cells.comma[at]:g}; convert the column, or name the mark with "
            "--decimal . or --decimal ,"
        )
    values = cells.under(mark)
    return values, cells.text | (np.isnan(values) > np.isnan(either))


def mark_of(table: Table, cells: ParsedNumbers) -> str | None:
    """The user's mark, or else the column's own, the other columns', the training table's or the usual."""
    return table.decimal or cells.mark or table.shown or table.trained or table.usual


def _is_settled(table: Table, cells: ParsedNumbers, doubtful: np.ndarray, largest: float) -> bool:
    """Whether enough speaks for one reading of cells such as 1.234. A stray 2,5 alone must not."""
    mark, in_file = mark_of(table, cells), table.unit == "line"
    sizes, large = np.abs(cells.under(mark)), np.fmax(np.abs(cells.point), np.abs(cells.comma))[doubtful]
    grouped = sizes[doubtful] == large
    unusual = in_file and table.usual not in (None, mark)
    if not cells.mark and not table.shown:
        if mark and not grouped.any() and (mark == table.usual or not in_file):
            return True
        # The training table's mark holds if only its reading lies within the training rows' range.
        remembered = bool(table.trained and largest and not unusual)
        return remembered and bool((grouped == (large.max() <= largest)).all())
    if not grouped.any():
        return True
    plain = sizes[~doubtful & np.isfinite(sizes)]
    if plain.max(initial=0) >= 1000:
        return True
    outvoted = 0 < np.count_nonzero(plain % 1) < grouped.sum() if cells.mark else unusual
    known = plain.max(initial=largest)
    return not outvoted and (not known or large[grouped].min() <= _NEAR * known)


def _is_typed(dtype: Any) -> bool:
    return dtype.kind in "biufm"


def _parsed(block: pd.DataFrame, only_text: bool) -> dict[Any, ParsedNumbers]:
    """The block's columns that are not typed."""
    if only_text and (block.dtypes == np.dtype(object)).all():
        names, typed = list(block), (None,) * block.shape[1]
        joined = pa.array(block.to_numpy().ravel("F"), pa.large_string())
    else:
        columns = {name: cells for name, cells in block.items() if not _is_typed(cells.dtype)}
        names, (texts, typed) = list(columns), zip(*map(_text_and_numbers, columns.values()), strict=True)
        chunks = [chunk.cast(pa.large_string()) for own in texts for chunk in getattr(own, "chunks", [own])]
        joined = pa.chunked_array(chunks, pa.large_string()).fill_null("").combine_chunks()
    parts = [part.reshape(len(names), -1) for part in _read(pd.Series(pd.arrays.ArrowStringArray(joined)))]
    found = {name: ParsedNumbers(*own) for name, *own in zip(names, *parts, strict=True)}
    for cells, numbers in zip(found.values(), typed, strict=True):
        for values in cells[:2] if numbers is not None else ():
            np.copyto(values, numbers, where=~np.isnan(numbers))
    return found


def _text_and_numbers(column: pd.Series) -> tuple[Any, np.ndarray | None]:
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.array), None
    cells = column.to_numpy(object)
    typed = np.array(
        [isinstance(c, Real | Decimal | NumberCell) and type(c) is not bool for c in cells], bool
    )
    numbers = np.full(len(cells), np.nan)
    numbers[typed] = [float(Decimal(cell)) if type(cell) is int else float(cell) for cell in cells[typed]]
    texts = ["" if is_number else as_text(cell) for cell, is_number in zip(cells, typed, strict=True)]
    return pa.array(texts, pa.large_string()), numbers


def _read(text: pd.Series) -> ParsedNumbers:
    """Plain digits take a short way. Each distinct text among the rest is read once."""
    count, rest = len(text), np.arange(len(text))
    point, comma = np.full((2, count), np.nan)
    cells = ParsedNumbers(point, comma, np.zeros(count, bool), _matches(text, r"0[0-9]+"))
    for mark, own, other in ((".", cells.point, cells.comma), (",", cells.comma, cells.point)):
        plain = _matches(text, rf"[+-]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")
        some = text if plain.all() else text[plain]
        own[rest[plain]] = values = _floats(some)
        thousands = np.where(_matches(some, rf"[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}"), values, np.nan)
        marked = some.str.contains(mark, regex=False).to_numpy(bool)
        other[rest[plain]] = np.where(marked, (1000 * thousands).round(), values)
        rest, text = rest[~plain], text[~plain]
    if len(rest):
        codes, distinct = pd.factorize(text)
        text = _bare(pd.Series(distinct))
        point, comma, lower = _written(text, "."), _written(text, ","), text.str.lower()
        infinite = _matches(lower, r"[+-]?(?:inf|infinity|∞)")
        point[infinite] = comma[infinite] = np.inf
        cells.point[rest], cells.comma[rest] = point[codes], comma[codes]
        cells.text[rest] = (np.isnan(np.fmax(point, comma)) & ~lower.isin(NO_NUMBER).to_numpy(bool))[codes]
    return cells


def _matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(pattern).to_numpy(bool)


def _bare(text: pd.Series) -> pd.Series:
    """Without currency signs, and with a plain minus in front."""
    text = text.str.replace("[−–]", "-", regex=True).str.replace(f"[$€£¥₹\0]|^[{_BLANKS}\t]+", "", regex=True)
    text = text.str.strip().str.replace(r"^\((.*\d)\)$", r"-\1", regex=True)
    return text.str.replace(r"^([\d.,]*\d)-$", r"-\1", regex=True).str.replace(r"^- +", "-", regex=True)


def _written(text: pd.Series, mark: str) -> np.ndarray:
    """With grouped digits, also in the Indian way of 12,34,567, and with a percent sign."""
    group = f"[{',' if mark == '.' else '.'}'’{_BLANKS}]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}|\d+)"
    number = rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    percent, text = text.str.endswith("%").to_numpy(bool), text.str.rstrip("%" + _BLANKS)
    valid = _matches(text, number.replace(r"\d", "[0-9]"))  # other scripts' digits would fail to convert
    values = np.full(len(text), np.nan)
    values[valid] = _floats(text[valid].str.replace(rf"[^\d{mark}eE+-]", "", regex=True))
    return np.where(percent, values / 100, values)


def _floats(text: pd.Series) -> np.ndarray:
    return text.str.replace(",", ".").str.removeprefix("+").astype("float64[pyarrow]").to_numpy(float)
