"""Parses numbers as people write them, with a decimal point or a decimal comma.

Each cell is read under both marks, and the mark is chosen afterwards. A cell such as 1.234 is ambiguous:
its point may be a decimal mark or a thousands separator. A cell that has a numeric type is never parsed.

In training, a column's cells settle its mark together. Afterwards each cell is read on its own.
"""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_vbc.data.examples import Table
from pyro_vbc.data.privacy import power_of_two_above
from pyro_vbc.data.tables.cells import LISTS, NO_NUMBER, NumberCell, as_text
from pyro_vbc.errors import MalformedRows

_BLANKS = " \u00a0\u202f\u2009"
_BLOCK_CELLS = 500_000
"""Columns are parsed together up to this many cells, since each call on a column has a fixed cost."""
_PLAUSIBLE_FACTOR = 30
"""The two readings of 1.234 are 1,000 times apart. A number within this factor of a reading supports it."""
_MOST_GROWTH = 3
"""A new 1.234 does not mean 1234 if that is over this many times the largest number in training."""


class ParsedNumbers(NamedTuple):
    """A column's cells under both decimal marks. Every field is [N]."""

    point: np.ndarray
    """The values with a decimal point, and NaN where a cell is then no number."""
    comma: np.ndarray
    """The values with a decimal comma, and NaN where a cell is then no number."""
    text: np.ndarray
    """Marks the cells that are neither empty nor a number."""
    padded: np.ndarray
    """Marks the cells that are digits with a leading zero."""

    def under(self, mark: str | None) -> np.ndarray:
        """The values under this decimal mark. None counts as a point."""
        return self.comma if mark == "," else self.point

    def with_text_mask(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chosen `values`, and a mask of the cells that are not empty and got no value."""
        needs_other_mark = np.isnan(values) & ~np.isnan(np.fmax(self.point, self.comma))
        return values, self.text | needs_other_mark

    @property
    def is_ambiguous(self) -> np.ndarray:
        """Marks the cells that are a different number under each mark."""
        return (self.point < self.comma) | (self.comma < self.point)

    @property
    def num_numbers(self) -> int:
        """How many cells are a finite number under at least one mark."""
        return int(np.count_nonzero(np.isfinite(np.fmax(self.point, self.comma))))

    @property
    def mark(self) -> str | None:
        """The majority's mark among the cells that are a number under only one mark, if there are any."""
        fails_with_point = np.isnan(self.point)
        fails_with_comma = np.isnan(self.comma)
        point_votes = np.count_nonzero(fails_with_comma & ~fails_with_point)
        comma_votes = np.count_nonzero(fails_with_point & ~fails_with_comma)
        if comma_votes > point_votes:
            return ","
        return "." if point_votes else None


def readings(table: Table, name: Any) -> ParsedNumbers:
    """One column under both decimal marks. The columns after it are parsed and cached in the same pass."""
    if name in table.parsed:
        return table.parsed[name]
    column = table.frame[name]
    if _is_numeric_dtype(column.dtype):
        numbers = column.dt.total_seconds() if column.dtype.kind == "m" else column
        values = numbers.to_numpy(float, na_value=np.nan)
        no_cells = np.zeros(len(column), bool)
        return ParsedNumbers(point=values, comma=values, text=no_cells, padded=no_cells)
    start = table.frame.columns.get_loc(name)
    if table.frame.size <= 4 * _BLOCK_CELLS:
        end = None
    else:
        # A large table caches one block at a time, to bound the memory.
        end = start + _BLOCK_CELLS // len(table) + 1
        table.parsed.clear()
    table.parsed.update(_parse_block(table.frame.iloc[:, start:end], from_text_file=table.unit == "line"))
    return table.parsed[name]


def with_shown_mark(table: Table, names: Iterable[Any]) -> Table:
    """The table with `common_decimal` set to the decimal mark of most of the named columns."""
    if table.decimal or table.common_decimal:
        return table
    head = table[:5000] if len(table) > 5000 else table
    dtypes = table.frame.dtypes.to_dict()
    columns = (readings(head, name) for name in names if not _is_numeric_dtype(dtypes[name]))
    # Only the columns that hold almost nothing but numbers have a vote.
    votes = [cells.mark for cells in columns if cells.text.sum() <= cells.num_numbers / 10]
    mark = max(".,", key=votes.count)
    if mark not in votes:
        return table
    marked = replace(table, common_decimal=mark)
    marked.parsed.update(table.parsed)
    return marked


def parse_numbers(table: Table, name: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column as floats [N] with NaN where there is no number, and a mask [N] of the cells with other text.

    The table's cells settle the decimal mark.
    """
    cells = readings(table, name)
    if cells.point is cells.comma:  # the column has a numeric dtype
        return cells.point, cells.text
    is_ambiguous = cells.is_ambiguous
    if not table.decimal and is_ambiguous.any() and not _is_mark_certain(table, cells):
        raise _ambiguous_cells(table, name, is_ambiguous)
    return cells.with_text_mask(cells.under(decimal_mark(table, cells)))


class Notation(NamedTuple):
    """How a column's numbers were written in training."""

    mark: str = "."
    """The decimal mark. It is empty if nothing showed it."""
    format_mark: str | None = "."
    """The `Table.format_decimal` of the training file."""
    is_whole: bool = False
    largest: float = 0.0
    """At least the greatest magnitude, or 0 if that is not known."""

    @classmethod
    def of(cls, table: Table, name: Any, values: np.ndarray) -> "Notation":
        """The notation of a training column, whose cells `parse_numbers` has read as `values`."""
        finite = values[np.isfinite(values)]
        return cls(
            mark=decimal_mark(table, readings(table, name)) or "",
            format_mark=table.format_decimal,
            is_whole=not (finite % 1).any(),
            largest=float(power_of_two_above(np.abs(finite).max(initial=0))),
        )


def parse_as_trained(table: Table, name: Any, trained: Notation) -> tuple[np.ndarray, np.ndarray]:
    """As `parse_numbers`, but no cell depends on another. The decimal mark is that of training.

    A file of another format than the training file may have the other mark, as when a spreadsheet has saved
    it with semicolons. A cell such as 1,234 is refused if the training values leave its meaning in doubt.
    """
    cells = readings(table, name)
    if cells.point is cells.comma:  # the column has a numeric dtype
        return cells.point, cells.text
    if table.decimal:
        return cells.with_text_mask(cells.under(table.decimal))
    comma_is_decimal = np.abs(cells.comma) < np.abs(cells.point)
    as_fraction = np.where(comma_is_decimal, cells.comma, cells.point)
    as_thousands = np.where(comma_is_decimal, cells.point, cells.comma)
    # These two matter only for the ambiguous cells.
    is_too_large = np.abs(as_thousands) > _MOST_GROWTH * (trained.largest or np.inf)
    has_trained_mark = np.where(comma_is_decimal, ",", ".") == trained.mark

    is_ambiguous = cells.is_ambiguous
    usual_mark = table.format_decimal or ","
    if trained.mark and (table.format_decimal == trained.format_mark or trained.mark == usual_mark):
        values = cells.under(trained.mark)
        # The doubt is a fraction among whole numbers, or a huge whole number among fractions.
        is_unclear = (
            has_trained_mark & ~is_too_large if trained.is_whole else ~has_trained_mark & is_too_large
        )
    else:
        meant = as_thousands if trained.is_whole else as_fraction
        values = np.where(is_ambiguous, meant, np.fmax(cells.point, cells.comma))
        is_fraction = is_too_large if trained.largest else has_trained_mark
        is_unclear = is_too_large if trained.is_whole else ~is_fraction
    if (is_ambiguous & is_unclear).any():
        raise _ambiguous_cells(table, name, is_ambiguous & is_unclear)
    return cells.with_text_mask(values)


def _ambiguous_cells(table: Table, name: Any, is_ambiguous: np.ndarray) -> MalformedRows:
    cells = readings(table, name)
    row = int(is_ambiguous.argmax())
    return MalformedRows(
        f"{table.place(row)}, column {name!r}: {as_text(table.frame[name].iloc[row])!r} may be "
        f"{cells.point[row]:g} or {cells.comma[row]:g}; convert the column, or name the mark with "
        "--decimal . or --decimal ,",
        is_ambiguous,
        f"the column {name!r} has a mark that may be decimal or may group thousands",
    )


def decimal_mark(table: Table, cells: ParsedNumbers) -> str | None:
    """The first known mark of: the user, this column, the other columns, the format."""
    return table.decimal or cells.mark or table.common_decimal or table.format_decimal


def _is_mark_certain(table: Table, cells: ParsedNumbers) -> bool:
    """Whether there is enough evidence to read cells such as 1.234 with the chosen decimal mark.

    One stray cell such as 2,5 must not be enough to turn 1.234 into 1234.
    """
    mark = decimal_mark(table, cells)
    is_ambiguous = cells.is_ambiguous
    magnitudes = np.abs(cells.under(mark))
    # These two have one entry for each ambiguous cell.
    larger_readings = np.fmax(np.abs(cells.point), np.abs(cells.comma))[is_ambiguous]
    read_as_thousands = magnitudes[is_ambiguous] == larger_readings
    if not cells.mark and not table.common_decimal:  # no cell of this table reveals the mark
        return bool(mark) and not read_as_thousands.any()

    if not read_as_thousands.any():
        return True
    unambiguous = magnitudes[~is_ambiguous & np.isfinite(magnitudes)]
    largest_known = unambiguous.max(initial=0)
    if largest_known >= 1000:
        return True
    if cells.mark:
        num_fractions = np.count_nonzero(unambiguous % 1)
        if 0 < num_fractions < read_as_thousands.sum():  # too few cells show the mark
            return False
    elif table.unit == "line" and table.format_decimal not in (None, mark):
        return False
    return not largest_known or larger_readings[read_as_thousands].min() <= _PLAUSIBLE_FACTOR * largest_known


def _is_numeric_dtype(dtype: Any) -> bool:
    """Booleans and durations count as numeric."""
    return dtype.kind in "biufm"


def _parse_block(block: pd.DataFrame, from_text_file: bool) -> dict[Any, ParsedNumbers]:
    """Parses all the block's columns of a non-numeric dtype, joined into one array of text."""
    typed_numbers = {}
    if from_text_file and (block.dtypes == np.dtype(object)).all():
        names = list(block)
        joined = pa.array(block.to_numpy().ravel("F"), pa.large_string())
    else:
        names = []
        chunks = []
        for name, column in block.items():
            if _is_numeric_dtype(column.dtype):
                continue
            names.append(name)
            texts, numbers = _separate_typed_numbers(column)
            chunks += [chunk.cast(pa.large_string()) for chunk in getattr(texts, "chunks", [texts])]
            if numbers is not None:
                typed_numbers[name] = numbers
        joined = pa.chunked_array(chunks, pa.large_string()).fill_null("").combine_chunks()
    all_cells = _parse_texts(pd.Series(pd.arrays.ArrowStringArray(joined)))
    fields = [field.reshape(len(names), -1) for field in all_cells]  # each [columns, N]
    parsed = {name: ParsedNumbers(*arrays) for name, *arrays in zip(names, *fields, strict=True)}
    for name, numbers in typed_numbers.items():
        is_number = ~np.isnan(numbers)
        np.copyto(parsed[name].point, numbers, where=is_number)
        np.copyto(parsed[name].comma, numbers, where=is_number)
    return parsed


def _separate_typed_numbers(column: pd.Series) -> tuple[Any, np.ndarray | None]:
    """The text cells as an Arrow array [N], and the cells that already are numbers as floats [N].

    Each array is empty or NaN where the other has the cell. A column of a string dtype has no floats.
    """
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.array), None
    cells = column.to_numpy(object)
    is_number = np.array(
        [isinstance(cell, Real | Decimal | NumberCell) and type(cell) is not bool for cell in cells], bool
    )
    numbers = np.full(len(cells), np.nan)
    # By way of Decimal, an integer too large for a float becomes infinity and raises no OverflowError.
    numbers[is_number] = [
        float(Decimal(cell)) if type(cell) is int else float(cell) for cell in cells[is_number]
    ]
    texts = ["" if skip else _text_to_parse(cell) for cell, skip in zip(cells, is_number, strict=True)]
    return pa.array(texts, pa.large_string()), numbers


def _text_to_parse(cell: object) -> str:
    """A list is no number, and spelling out a long one would be slow."""
    return "a list" if isinstance(cell, LISTS) else as_text(cell)


def _parse_texts(texts: pd.Series) -> ParsedNumbers:
    """Plain numbers such as -12.5 take a fast path. Of the other texts, each distinct one is parsed once."""
    point, comma = np.full((2, len(texts)), np.nan)
    is_text = np.zeros(len(texts), bool)
    is_padded = _matches(texts, r"0[0-9]+")
    unparsed = np.arange(len(texts))
    for mark, under_mark, under_other_mark in ((".", point, comma), (",", comma, point)):
        is_plain = _matches(texts, rf"[+-]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")
        plain_texts = texts if is_plain.all() else texts[is_plain]
        plain_rows = unparsed[is_plain]
        under_mark[plain_rows], under_other_mark[plain_rows] = _parse_plain(plain_texts, mark)
        unparsed = unparsed[~is_plain]
        texts = texts[~is_plain]
    if len(unparsed):
        codes, distinct = pd.factorize(texts)
        distinct_point, distinct_comma, distinct_is_text = _parse_formatted(pd.Series(distinct))
        point[unparsed] = distinct_point[codes]
        comma[unparsed] = distinct_comma[codes]
        is_text[unparsed] = distinct_is_text[codes]
    return ParsedNumbers(point, comma, is_text, is_padded)


def _parse_plain(texts: pd.Series, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The values if `mark` is the decimal mark, and the values if it is the thousands separator."""
    values = _to_floats(texts)
    may_be_thousands = _matches(texts, rf"[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}")
    as_thousands = (1000 * np.where(may_be_thousands, values, np.nan)).round()
    has_mark = texts.str.contains(mark, regex=False).to_numpy(bool)
    return values, np.where(has_mark, as_thousands, values)


def _parse_formatted(texts: pd.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `point`, `comma` and `text` of `ParsedNumbers`, for texts such as "$1,200" or "15%"."""
    is_bare_currency = _matches(texts, r"\s*[$€£¥₹]\s*")
    texts = _normalise_signs(texts)
    point = _parse_grouped(texts, ".")
    comma = _parse_grouped(texts, ",")
    lower_case = texts.str.lower()
    is_infinite = _matches(lower_case, r"[+-]?(?:inf|infinity|∞)")
    point[is_infinite] = np.inf
    comma[is_infinite] = np.inf
    is_empty = lower_case.isin(NO_NUMBER).to_numpy(bool) & ~is_bare_currency
    return point, comma, np.isnan(np.fmax(point, comma)) & ~is_empty


def _matches(texts: pd.Series, pattern: str) -> np.ndarray:
    return texts.str.fullmatch(pattern).to_numpy(bool)


def _normalise_signs(texts: pd.Series) -> pd.Series:
    """Removes currency signs, and writes every negative number with a plain minus in front."""
    texts = texts.str.replace("[−–]", "-", regex=True)
    texts = texts.str.replace(f"[$€£¥₹\0]|^[{_BLANKS}\t]+", "", regex=True).str.strip()
    texts = texts.str.replace(r"^\((.*\d)\)$", r"-\1", regex=True)  # (12), as accountants write it
    texts = texts.str.replace(r"^([\d.,]*\d)-$", r"-\1", regex=True)  # 12-
    return texts.str.replace(r"^- +", "-", regex=True)


def _parse_grouped(texts: pd.Series, mark: str) -> np.ndarray:
    """Parses numbers that may have a percent sign or grouped digits, also the Indian 12,34,567."""
    other_mark = "," if mark == "." else "."
    separator = f"[{other_mark}'’{_BLANKS}]"
    western_groups = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
    indian_groups = rf"[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
    integer = rf"(?:{western_groups}|{indian_groups}|\d+)"
    number = rf"[+-]?(?:{integer}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    is_percent = texts.str.endswith("%").to_numpy(bool)
    texts = texts.str.rstrip("%" + _BLANKS)
    is_valid = _matches(texts, number.replace(r"\d", "[0-9]"))  # other scripts' digits would fail to convert
    values = np.full(len(texts), np.nan)
    values[is_valid] = _to_floats(texts[is_valid].str.replace(rf"[^\d{mark}eE+-]", "", regex=True))
    return np.where(is_percent, values / 100, values)


def _to_floats(texts: pd.Series) -> np.ndarray:
    return texts.str.replace(",", ".").str.removeprefix("+").astype("float64[pyarrow]").to_numpy(float)
