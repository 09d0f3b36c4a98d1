"""A column of measurements or counts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.privacy import power_of_two_above
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.index import numbers_the_rows
from pyro_vbc.data.tables.dates import are_compact_dates
from pyro_vbc.data.tables.numbers import Notation, decimal_mark, parse_as_trained, parse_numbers, readings
from pyro_vbc.errors import InputError, MalformedRows

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_PLAIN_NUMBER_TYPES = {int, float, np.int32, np.int64, np.float32, np.float64}
_INEQUALITY = re.compile(r"[<>≤≥]=?\s*-?[\d.,]+")
# These notes are saved in runs, and `encode` recognises a lenient column by its note.
_SECONDS_NOTE = ", in seconds"
_LENIENT_NOTE = ", with other text as empty"


@dataclass(frozen=True)
class Number(Column):
    kind = "number"

    has_gaps: bool = False
    """Whether the column had empty cells in training. If so, the network is told which cells are empty."""
    offset: float = 0.0
    """Subtracted before the conversion to float32, which could not otherwise tell the values apart."""
    notation: Notation = field(default=Notation(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "notation", Notation(*self.notation))  # JSON holds it as a list

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        dtype = table.frame[name].dtype
        if dtype.kind in "bMc" or isinstance(dtype, pd.CategoricalDtype) or _is_mostly_text(table, name):
            return None
        values, is_text = parse_numbers(table, name)
        if is_text.any():
            _refuse_stray_text(table, name, values, is_text)
            return None
        if _are_padded_codes(table, name) or are_compact_dates(values):
            return None
        _check_decimal_mark(table, name)
        if dtype.kind == "m":
            return cls._from_values(table, name, values, _SECONDS_NOTE)
        column = cls._from_values(table, name, values, note="")
        finite = values[np.isfinite(values)]
        may_be_id = column.learnt and len(finite) >= 10 and not (finite % 1).any()
        if may_be_id and numbers_the_rows(name, finite):
            return Ignored(name, "an ID")
        return column

    @classmethod
    def stated(cls, table: Table, name: str) -> Column:
        """Fits a column that the user says is numeric. Any other text in the column counts as empty."""
        values, is_text = _with_booleans(table, name, *parse_numbers(table, name))
        _refuse_other_mark(table, name, is_text, decimal_mark(table, readings(table, name)))
        if np.isnan(values).all() and is_text.any():
            raise InputError(f"the column {name!r} of {table.name} is said to be numeric, and has no number")
        return cls._from_values(table, name, values, _LENIENT_NOTE)

    @classmethod
    def _from_values(cls, table: Table, name: str, values: np.ndarray, note: str) -> Column:
        present = values[~np.isnan(values)]
        has_gaps = len(present) < len(values)
        if not len(present):
            return Ignored(name, "empty")
        if present.min() == present.max() and not has_gaps:
            return Ignored(name, "constant")
        return cls(name, note, has_gaps, offset_of(present), Notation.of(table, name, values))

    @property
    def fields(self) -> list[Column]:
        return [self]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        values, is_text = _with_booleans(table, name, *parse_as_trained(table, name, self.notation))
        if is_text.any():
            _refuse_other_mark(table, name, is_text, table.decimal or self.notation.mark)
            if self.note != _LENIENT_NOTE:
                raise _not_a_number(table, name, is_text)
        missing["empty", self.name] += check_finite(
            values[:, None], lambda row: f"{table.place(row)}, column {name!r}", f"the column {name!r}"
        )
        return [values - self.offset]

    def encode_cell(self, cell: Any) -> float | None:
        if type(cell) not in _PLAIN_NUMBER_TYPES:
            return None
        value = cell if type(cell) is int else float(cell)  # NumPy's scalars are slow to compare
        return None if abs(value) > _FLOAT32_MAX else value - self.offset

    def describe(self) -> str:
        gaps = ", some empty" if self.has_gaps else ""
        return f"{self.kind}{self.note}{gaps}"


def offset_of(values: np.ndarray) -> float:
    """A round number near the median of the distinct values, if float32 is too coarse for them. Else 0."""
    distinct = np.unique(values[:: len(values) // 2000 + 1].astype(float))
    distinct = distinct[np.abs(distinct) < _FLOAT32_MAX]
    if len(distinct) < 2:
        return 0.0
    median = distinct[len(distinct) // 2]
    deviations = np.sort(np.abs(distinct[distinct != median] - median))
    median_deviation = deviations[len(deviations) // 2]
    rounding_errors = np.sort(np.abs(distinct - distinct.astype(np.float32)))
    upper_quartile_error = rounding_errors[-len(distinct) // 4]
    if upper_quartile_error <= median_deviation / 500:
        return 0.0
    step = power_of_two_above(median_deviation)  # the median itself is one row's value
    return float(np.round(median / step) * step)


def _with_booleans(
    table: Table, name: Any, values: np.ndarray, is_text: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The result of parsing a column, with True and False read as 1 and 0."""
    if not is_text.any():
        return values, is_text
    codes, texts = distinct_texts(table.frame[name])
    is_boolean = np.isin(texts, ["True", "False"])[codes]
    is_true = (texts == "True")[codes]
    return np.where(is_boolean, is_true, values), is_text & ~is_boolean


def _is_mostly_text(table: Table, name: str) -> bool:
    """Whether the column is clearly not numeric, so that a cell such as 1.234 in it needs no decision."""
    cells = readings(table, name)
    if cells.text.sum() <= cells.num_numbers:
        return False
    _, texts = distinct_texts(table.frame[name][cells.text])
    return len(texts) > 2


def _are_padded_codes(table: Table, name: str) -> bool:
    """Whether the cells are codes with leading zeros, such as postcodes, and not quantities."""
    if not readings(table, name).padded.any():
        return False
    _, texts = distinct_texts(table.frame[name].head(5000))
    filled = [text for text in texts if text]
    is_padded = np.array([bool(re.fullmatch(r"0\d+", text)) for text in filled])
    if not is_padded.any():
        return False
    # One stray "05" among counts does not make them codes. Codes share a width, or many are padded.
    widths = {len(text) for text in filled}
    return bool(is_padded.mean() > 0.2) or (len(widths) == 1 and len(filled[0]) > 2)


def _check_decimal_mark(table: Table, name: str) -> None:
    """Refuses a column whose decimal mark differs from that of the other columns.

    Among columns with decimal points, 1,2 is as likely a list as a number.
    """
    cells = readings(table, name)
    if not table.decimal and table.common_decimal and cells.mark not in (None, table.common_decimal):
        has_other_mark = np.isnan(cells.under(table.common_decimal)) & ~np.isnan(cells.under(cells.mark))
        row = int(has_other_mark.argmax())
        raise InputError(
            f"{table.place(row)}, column {name!r}: {table.frame[name].iloc[row]!r} is not a number with the "
            f"other columns' decimal mark {table.common_decimal!r}; "
            "say what it is with --numeric or --categorical"
        )


def _refuse_stray_text(table: Table, name: str, values: np.ndarray, is_text: np.ndarray) -> None:
    """Refuses measurements with a few text cells, which would otherwise silently become categories."""
    numbers = values[np.isfinite(values)]
    num_distinct = len(np.unique(numbers))
    has_fractions = bool((numbers % 1).any())
    num_text_cells = int(is_text.sum())
    _, stray_texts = distinct_texts(table.frame[name][is_text])

    # Whole numbers among much text are more likely codes, such as ticket numbers.
    numbers_needed = num_text_cells if has_fractions else 4 * num_text_cells
    is_mostly_numbers = len(numbers) >= numbers_needed or len(stray_texts) <= 2
    are_counts = num_distinct > 20 or (num_distinct > 8 and len(numbers) >= 20 * num_text_cells)
    are_measurements = is_mostly_numbers and (has_fractions or are_counts)

    # Cells such as "<0.5" are censored measurements. But a handful of levels that end in ">4" are categories.
    inequalities = map(_INEQUALITY.fullmatch, stray_texts)
    has_inequalities = any(inequalities) if len(numbers) >= num_text_cells else all(inequalities)
    are_censored = num_distinct > 5 and has_inequalities

    num_with_other_mark = int((is_text & ~readings(table, name).text).sum())
    if are_measurements or are_censored or num_with_other_mark > 0.9 * num_text_cells:
        hint = f", or name {name!r} with --numeric, --categorical or --ignore"
        _refuse_other_mark(table, name, is_text, decimal_mark(table, readings(table, name)), hint)
        raise _not_a_number(table, name, is_text, hint)


def _refuse_other_mark(
    table: Table, name: Any, is_text: np.ndarray, mark: str | None, hint: str = ""
) -> None:
    """Refuses the cells among `is_text` that would be numbers if `mark` were not the decimal mark."""
    has_other_mark = is_text & ~readings(table, name).text
    if has_other_mark.any():
        hint = hint or ", or name the file's mark with --decimal"
        raise _not_a_number(table, name, has_other_mark, hint, f" with the decimal mark {mark!r}")


def _not_a_number(
    table: Table, name: Any, is_invalid: np.ndarray, hint: str = "", mark: str = ""
) -> InputError:
    """The error that names the first invalid cell."""
    row = int(is_invalid.argmax())
    return MalformedRows(
        f"{table.place(row)}, column {name!r}: "
        f"{str(table.frame[name].iloc[row])[:60]!r} is not a number{mark}; "
        f"correct or empty the cell{hint}",
        is_invalid,
        f"the column {name!r} is not a number{mark}",
    )


def check_finite(
    values: np.ndarray,
    place: Callable[[int], str],
    subject: str = "a cell",
    rows_of: Callable[[np.ndarray], np.ndarray] = lambda rows: rows,
) -> int:
    """Refuses infinity in `values` [N, D], and returns the number of NaNs. `place` names a row.

    For the entries of a sparse matrix, `rows_of` gives the rows that they lie in.
    """
    if values.dtype.kind != "f" or not values.size:
        return 0
    with np.errstate(all="ignore"):
        if values.flags.c_contiguous:
            # A small sum of squares rules out NaN and infinity in one quick pass.
            flat = values.reshape(-1)
            if np.einsum("i,i->", flat, flat) < _FLOAT32_MAX:
                return 0
        is_too_large = (values > _FLOAT32_MAX) | (values < -_FLOAT32_MAX) | np.isinf(values)
    rows = rows_of(np.flatnonzero(is_too_large.any(1)))
    if len(rows):
        problem = "holds infinity or a value too large for float32"
        raise MalformedRows(f"{place(rows[0])} {problem}: correct or empty it", rows, f"{subject} {problem}")
    return int(np.isnan(values).sum())
