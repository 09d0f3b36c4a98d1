"""Numbers that are written with a unit, such as 41.5 kg, and durations such as 27:56 or 2h 50m."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import NO_NUMBER, distinct_texts
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import text_counts
from pyro_vbc.data.tables.columns.number import Number
from pyro_vbc.errors import MalformedRows, listing

_FEW_VALUES = 20
"""With no more values than this, as in "36 months" and "60 months", a column that recurs is a category."""
_MOST_UNITS = 5
"""Endings of more kinds than this are parts of codes."""
_NUMBER = r"[-+−]?[$€£¥₹]?[.,]?\d(?:[\d.,' ]*\d)?"
_UNIT = r"""(?:[^\W\d_]|[°"′″])(?:[^\W\d_]|[/°.·]| [^\W\d_]){0,14}(?:\^?[23])?"""
_CURRENCY = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|"
    "NZD|PHP|PKR|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
"""Other letters before a number, as in INV 00012, make a code."""
_QUANTITY = re.compile(
    rf"(?P<number>{_NUMBER}) ?(?P<unit>{_UNIT})|(?P<currency>{_CURRENCY}) (?P<amount>{_NUMBER})"
)
_DURATION = re.compile(r"-?(\d+ days?,? \+?)?\d+(:[0-5]\d){1,2}(\.\d+)?|([\d.]+ ?[a-z]+,? ?){1,4}")


def _filled_counts(table: Table, name: str) -> pd.Series:
    """How many cells hold each text. It is empty for a column of typed numbers, or of a few categories."""
    if table.frame[name].dtype.kind not in "OU":
        return pd.Series(dtype=int)
    counts = text_counts(table, name)
    counts = counts[np.array([text.lower() not in NO_NUMBER for text in counts.index], bool)]
    is_categorical = len(counts) <= min(_FEW_VALUES, max(10, counts.sum() / 2))
    return counts[:0] if is_categorical and table.stated.get(name) != "numeric" else counts


def _split(text: str) -> tuple[str, str]:
    """A cell's number and its unit. A cell that has no unit is returned whole."""
    match = _QUANTITY.fullmatch(text) if len(text) < 50 else None
    if not match:
        return text, ""
    return match["number"] or match["amount"], match["unit"] or match["currency"]


def _unit_key(unit: str) -> str:
    """A key that ignores case and plurals. The prefixes milli and mega stay apart."""
    key = unit.lower().rstrip(".").replace(" ", "")
    if key in ("st", "nd", "rd", "th"):
        return "th"
    if len(key) > 2:
        key = key.removesuffix("s")
    return unit[0] + key[1:] if len(key) == 2 and key[0] == "m" and key[1] in "wvajgbl" else key


@dataclass(frozen=True)
class _Converted(Number):
    """A column whose cells are converted to plain numbers, and then read as any `Number` is."""

    @property
    def fields(self) -> list[Column]:
        return [Number(self.name, has_gaps=self.has_gaps, offset=self.offset)]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        return super().encode(self._as_numbers(table, name), name, missing)

    def _as_numbers(self, table: Table, name: Any) -> Table:
        """A table of this column alone."""
        raise NotImplementedError

    def _fitted_to(self, table: Table) -> Column:
        numbers = self._as_numbers(table, self.name)
        column = Number.stated(numbers, self.name)
        if not isinstance(column, Number):
            return column
        return replace(self, has_gaps=column.has_gaps, offset=column.offset, notation=column.notation)


@dataclass(frozen=True)
class Quantity(_Converted):
    kind = "quantity"
    unit: str = ""

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        counts = _filled_counts(table, name)
        units = counts.groupby([_split(text)[1] for text in counts.index]).sum().drop("", errors="ignore")
        keys = set(map(_unit_key, units.index))
        if units.sum() <= 0.9 * counts.sum() or len(keys) > _MOST_UNITS:
            return None
        are_codes = len(keys) > 1 and all(re.fullmatch(r"\d+[A-Z]", text) for text in counts.index)
        return None if are_codes else cls(name, unit=units.idxmax())._fitted_to(table)

    def _as_numbers(self, table: Table, name: Any) -> Table:
        cells = table.frame[name]
        if cells.dtype.kind not in "OU":
            return table
        codes, texts = distinct_texts(cells)
        numbers, units = (np.array(part, object) for part in zip(*map(_split, texts), strict=True))
        is_other = np.array([bool(unit) and _unit_key(unit) != _unit_key(self.unit) for unit in units])
        if is_other.any():
            row = int(is_other[codes].argmax())
            raise MalformedRows(
                f"{table.place(row)}, column {name!r}: the column has the units "
                f"{listing([self.unit, units[codes[row]]])}; write all its cells in {self.unit}, "
                "or name it with --categorical or --text",
                is_other[codes],
                f"the column {name!r} is not in {self.unit}",
            )
        is_typed = cells.map(lambda cell: isinstance(cell, float), na_action="ignore").to_numpy(object) == 1
        plain = np.where(is_typed, cells.to_numpy(object), numbers[codes])
        return replace(table, frame=pd.DataFrame({name: plain}, cells.index), unit="row")

    def describe(self) -> str:
        return f"number in {self.unit}" + (", some empty" if self.has_gaps else "")


@dataclass(frozen=True)
class Duration(_Converted):
    kind = "duration"

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        counts = _filled_counts(table, name)
        sample = counts[:: len(counts) // 500 + 1]
        # "5 m" alone is more likely metres than minutes.
        if all(re.fullmatch(r"[\d.]+ ?m", text) for text in sample.index):
            return None
        if sample[~np.isnan(_seconds(sample.index))].sum() <= 0.9 * sample.sum():
            return None
        are_times_of_day = all(re.fullmatch(r"([01]?\d|2[0-3])(:\d\d){1,2}", text) for text in counts.index)
        return None if are_times_of_day else cls(name)._fitted_to(table)

    def _as_numbers(self, table: Table, name: Any) -> Table:
        cells = table.frame[name]
        if cells.dtype.kind == "m":
            return table
        codes, texts = distinct_texts(cells)
        seconds = _seconds(texts)
        is_unreadable = np.isnan(seconds) & [text.lower() not in NO_NUMBER for text in texts]
        if is_unreadable.any():
            row = int(is_unreadable[codes].argmax())
            raise MalformedRows(
                f"{table.place(row)}, column {name!r}: {texts[codes[row]][:60]!r} is not a duration such as "
                "1:27:56 or 2h 50m; correct or empty the cell",
                is_unreadable[codes],
                f"the column {name!r} is not a duration",
            )
        return replace(table, frame=pd.DataFrame({name: seconds[codes]}, cells.index))

    def encode_cell(self, cell: Any) -> float | None:
        return None  # a bare number does not say whether it counts seconds or minutes


def _seconds(texts: Any) -> np.ndarray:
    """The length of each duration, and NaN for any other text. 27:56 is minutes and seconds."""
    # pandas refuses ISO 8601's PT305M, and reads 305m.
    spelt = [re.sub(r"^P(\d+[DW]|(?=T))T?", r"\1", text).lower() for text in texts]
    spelt = [text if len(text) < 50 and _DURATION.fullmatch(text) else "" for text in spelt]
    spelt = [re.sub(r"^(-?)(\d+:[\d.]+)$", r"\g<1>0:\2", text) for text in spelt]
    spelt = [re.sub(r"(?<=hr|in|ec)s\b", "", text).replace(",", "") for text in spelt]
    spelt = [re.sub(r"(?<=\d)( ?)d(?![a-z])", r"\1D", re.sub(r"w(eeks?)?\b", "W", text)) for text in spelt]
    durations = pd.to_timedelta(pd.Series(spelt, dtype=object), errors="coerce")
    return durations.dt.total_seconds().to_numpy(float)
