"""A column of dates or times. The network gets its calendar parts, such as the month and the weekday."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import NO_NUMBER, distinct_texts
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import text_counts
from pyro_vbc.data.tables.columns.number import Number
from pyro_vbc.errors import InputError

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?\.?[- ][^\W\d]{3,9}\.?[- ,]+\d{2,4}"
    r"|[^\W\d]{3,9}\.? \d\d?, \d{4})([ T].*)?|\d\d?:\d\d(:\d\d)?.{0,10}"
)
_NEEDS_ORDER = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<last>\d{4}|\d\d)(?P<time>[ T].*|)$"
"""A date such as 03/04/2022, whose text does not say which number is the day."""
_ORDERS = {
    "day-first": ("first", "second", "last"),
    "month-first": ("second", "first", "last"),
    "year-first": ("last", "second", "first"),
}
"""For each order, the groups of _NEEDS_ORDER that hold the day, the month and the year."""
_ZONE = r"(:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?) ?(?:Z|[A-Z]{3,4})?(?: ?[+-]\d\d(?::?\d\d)?)?$"
_TIME_ALONE = r"^(\d\d?:\d\d)"
PARTS = ("year", "month", "day", "weekday", "hour")


@dataclass(frozen=True)
class CalendarPart(Number):
    """One part of a date. New data always has new dates, so a change in this number is not drift."""

    kind = "calendar"

    bounds: list[float] = field(default_factory=list)
    """The part's training range, if new values are clipped to that range. Otherwise empty."""


@dataclass(frozen=True)
class Date(Column):
    kind = "date"

    parts: list[str] = field(default_factory=list)
    """The PARTS that varied in training."""
    order: str = ""
    """A key of _ORDERS, if the user gave one or the training cells needed one."""
    has_gaps: bool = False
    bounds: dict[str, list[float]] = field(default_factory=dict)
    """The training range of each part but the hour. New values are clipped to it.

    Otherwise the mere passing of time would move every new row away from the training rows.
    """

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        if table.frame[name].dtype.kind != "M":
            counts = text_counts(table, name)
            texts = [text for text in counts.index[:200] if text.lower() not in NO_NUMBER]
            if not texts or counts.max() == len(table):  # empty or constant
                return None
            if np.mean([_is_date(text) for text in texts]) <= 0.9:
                return None
        return cls(name, "dates or times")

    def fitted(self, table: Table) -> Column:
        timestamps, is_unreadable, order = parse_dates(table, self.name, table.date_order)
        if is_unreadable.sum() > timestamps.notna().sum() / 10:
            return Date(self.name, "dates in a form that cannot be read")
        values = {part: _calendar_part(timestamps, part) for part in PARTS}
        parts = [part for part in PARTS if values[part].nunique() > 1]
        bounds = {
            part: [float(values[part].min()), float(values[part].max())] for part in parts if part != "hour"
        }
        note = "" if parts else "constant"
        return Date(self.name, note, parts, order, has_gaps=bool(timestamps.isna().any()), bounds=bounds)

    @property
    def fields(self) -> list[Column]:
        return [
            CalendarPart(
                f"{self.name} ({part})",
                has_gaps=self.has_gaps and position == 0,  # all parts are empty together, so one flag serves
                bounds=self.bounds.get(part, []),
            )
            for position, part in enumerate(self.parts)
        ]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        timestamps, _, _ = parse_dates(table, name, self.order)
        missing["empty", self.name] += int(timestamps.isna().sum())
        unbounded = (-np.inf, np.inf)
        return [
            _calendar_part(timestamps, part).to_numpy(float).clip(*self.bounds.get(part, unbounded))
            for part in self.parts
        ]

    def describe(self) -> str:
        if not self.parts:
            return super().describe()
        order = f" ({self.order})" if self.order else ""
        return f"dates{order}, as {', '.join(self.parts)}"


def _is_date(text: str) -> bool:
    match = re.match(_NEEDS_ORDER, text)
    if not match:
        return bool(_DATE.fullmatch(text))
    # Version numbers and bank codes have this shape too, but seldom a valid day and month.
    return any(
        1 <= int(match[day]) <= 31 and 1 <= int(match[month]) <= 12 for day, month, _ in _ORDERS.values()
    )


def _calendar_part(timestamps: pd.DatetimeIndex, part: str) -> pd.Index:
    if part == "hour":
        return timestamps.hour + timestamps.minute / 60
    return timestamps.day_of_week if part == "weekday" else getattr(timestamps, part)


def parse_dates(table: Table, name: Any, order: str) -> tuple[pd.DatetimeIndex, np.ndarray, str]:
    """Parses a column of dates or times. An empty `order` is inferred from the cells if they need one.

    Returns each cell's local time [N] with its time zone dropped, a mask [N] of the cells that are neither
    a date nor empty, and the order that was used.
    """
    cells = table.frame[name]
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(cells).tz_localize(None), np.zeros(len(cells), bool), order
    codes, distinct = distinct_texts(cells)
    # Other texts are emptied, because pandas would make a date even of a bare number.
    texts = pd.Series([text if _is_date(text) else "" for text in distinct], dtype=str)
    pieces = texts.str.extract(_NEEDS_ORDER).dropna(subset="last")
    if len(pieces):
        order = _choose_order(table, name, pieces, codes, order)
        texts[pieces.index] = _to_iso(pieces, order)
    texts = texts.str.replace(_ZONE, r"\1", regex=True)
    texts = texts.str.replace(_TIME_ALONE, r"2000-01-01 \1", regex=True)
    timestamps = pd.DatetimeIndex(pd.to_datetime(texts, format="mixed", errors="coerce", utc=True))
    is_unreadable = timestamps.isna() & [text.lower() not in NO_NUMBER for text in distinct]
    return timestamps.tz_localize(None)[codes], is_unreadable[codes], order


def _to_iso(pieces: pd.DataFrame, order: str) -> pd.Series:
    """Writes the groups of _NEEDS_ORDER as YYYY-MM-DD. A two-digit year lies between 1969 and 2068."""
    day, month, year = (pieces[group].str.zfill(2) for group in _ORDERS[order])
    century = np.where(year < "69", "20", "19")
    prefix = pd.Series(np.where(year.str.len() == 4, "", century), pieces.index, str)
    return prefix + year + "-" + month + "-" + day + pieces["time"]


def _choose_order(table: Table, name: Any, pieces: pd.DataFrame, codes: np.ndarray, known_order: str) -> str:
    """The one order that fits all the cells. A column that fits none, or several, is refused.

    `pieces` holds the groups of _NEEDS_ORDER for the distinct cells that match it, indexed by their code.
    """
    numbers = pieces[["first", "second", "last"]].astype(int)
    fits = {
        order: numbers[day].between(1, 31) & numbers[month].between(1, 12)
        for order, (day, month, _) in _ORDERS.items()
    }
    best_count = max(fit.sum() for fit in fits.values())
    best_orders = [order for order, fit in fits.items() if fit.sum() == best_count]
    orders = [known_order] if known_order else best_orders
    # A short year seldom comes first, so it is suspected only where the last number varies as days do.
    if "year-first" in orders[1:] and numbers["last"].nunique() <= numbers["first"].nunique():
        orders.remove("year-first")
    # No country writes the month first with dots.
    if "month-first" in orders[1:] and (pieces["mark"] == ".").all():
        orders.remove("month-first")

    def describe_first_cell(among_codes: pd.Index) -> str:
        row = int(np.isin(codes, among_codes).argmax())
        return f"{table.place(row)}, column {name!r}: {table.frame[name].iloc[row]!r}"

    misfits = pieces.index[~fits[orders[0]]]
    if len(misfits):
        raise InputError(
            f"{describe_first_cell(misfits)} is not {orders[0]}, as the column's dates are: "
            "write it as YYYY-MM-DD, or leave the column out"
        )
    if len(orders) > 1:
        parts = " or the ".join(order.removesuffix("-first") for order in orders)
        raise InputError(
            f"{describe_first_cell(pieces.index)} may have the {parts} first: write the dates as YYYY-MM-DD, "
            f"or train with --date-order {' or --date-order '.join(orders)}"
        )
    return orders[0]
