"""A column of dates or times, which gives its calendar parts."""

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
_ORDERS = {
    "day-first": ("first", "second", "last"),
    "month-first": ("second", "first", "last"),
    "year-first": ("last", "second", "first"),
}
"""Where each order has the day, the month and the year."""
_ZONE = r"(:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?) ?(?:Z|[A-Z]{3,4})?(?: ?[+-]\d\d(?::?\d\d)?)?$"
_TIME_ALONE = r"^(\d\d?:\d\d)"
PARTS = ("year", "month", "day", "weekday", "hour")


@dataclass(frozen=True)
class CalendarPart(Number):
    """Every new batch has new dates, so a change in it is not drift."""

    kind = "calendar"

    bounds: list[float] = field(default_factory=list)
    """Its lowest and highest value in training, if it is held between them."""


@dataclass(frozen=True)
class Date(Column):
    kind = "date"

    parts: list[str] = field(default_factory=list)
    """Those of PARTS that varied in training."""
    order: str = ""
    """A key of _ORDERS, if the user gave one or the training cells needed one."""
    has_gaps: bool = False
    bounds: dict[str, list[float]] = field(default_factory=dict)
    """The training range of each part but the hour. A later date takes the nearest value in it.

    Otherwise the mere passing of time would move every new row away from the training rows.
    """

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        if table.frame[name].dtype.kind != "M":
            counts = text_counts(table, name)
            texts = [text for text in counts.index[:200] if text.lower() not in NO_NUMBER]
            varies = texts and counts.max() < len(table)
            if not varies or np.mean([_is_date(text) for text in texts]) <= 0.9:
                return None
        return cls(name, "dates or times")

    def fitted(self, table: Table) -> Column:
        moments, unread, order = parse_dates(table, self.name, table.date_order)
        if unread.sum() > moments.notna().sum() / 10:
            return Date(self.name, "dates in a form that cannot be read")
        values = {part: _part(moments, part) for part in PARTS}
        parts = [part for part in PARTS if values[part].nunique() > 1]
        bounds = {
            part: [float(values[part].min()), float(values[part].max())] for part in parts if part != "hour"
        }
        return Date(self.name, "" if parts else "constant", parts, order, bool(moments.isna().any()), bounds)

    @property
    def fields(self) -> list[Column]:
        gaps = [self.has_gaps] + [False] * len(PARTS)  # one flag serves all parts
        each = zip(self.parts, gaps, strict=False)
        return [
            CalendarPart(f"{self.name} ({part})", has_gaps=flagged, bounds=self.bounds.get(part, []))
            for part, flagged in each
        ]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        moments = parse_dates(table, name, self.order)[0]
        missing["empty", self.name] += int(moments.isna().sum())
        unbounded = (-np.inf, np.inf)
        return [
            _part(moments, part).to_numpy(float).clip(*self.bounds.get(part, unbounded))
            for part in self.parts
        ]

    def describe(self) -> str:
        if not self.parts:
            return super().describe()
        return f"dates{f' ({self.order})' * bool(self.order)}, as {', '.join(self.parts)}"


def _is_date(text: str) -> bool:
    """Versions and bank codes have a date's shape too, but not its numbers."""
    if found := re.match(_NEEDS_ORDER, text):
        return any(
            1 <= int(found[day]) <= 31 and 1 <= int(found[month]) <= 12 for day, month, _ in _ORDERS.values()
        )
    return bool(_DATE.fullmatch(text))


def _part(moments: pd.DatetimeIndex, part: str) -> pd.Index:
    if part == "hour":
        return moments.hour + moments.minute / 60
    return moments.day_of_week if part == "weekday" else getattr(moments, part)


def parse_dates(table: Table, name: Any, order: str) -> tuple[pd.DatetimeIndex, np.ndarray, str]:
    """Each cell's time on its own clock, which cells are neither that nor empty, and the order in use."""
    cells = table.frame[name]
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(cells).tz_localize(None), np.zeros(len(cells), bool), order
    codes, distinct = distinct_texts(cells)
    # Anything else, such as a bare number, pandas would make a date of too.
    texts = pd.Series([text if _is_date(text) else "" for text in distinct], dtype=str)
    if len(found := texts.str.extract(_NEEDS_ORDER).dropna(subset="last")):
        order = _order(table, name, found, codes, order)
        day, month, year = (found[place].str.zfill(2) for place in _ORDERS[order])
        century = np.where(year.str.len() == 4, "", np.where(year < "69", "20", "19"))
        texts[found.index] = (
            pd.Series(century, found.index, str) + year + "-" + month + "-" + day + found["time"]
        )
    texts = texts.str.replace(_ZONE, r"\1", regex=True).str.replace(_TIME_ALONE, r"2000-01-01 \1", regex=True)
    moments = pd.DatetimeIndex(pd.to_datetime(texts, format="mixed", errors="coerce", utc=True))
    unread = moments.isna() & [text.lower() not in NO_NUMBER for text in distinct]
    return moments.tz_localize(None)[codes], unread[codes], order


def _order(table: Table, name: Any, found: pd.DataFrame, codes: np.ndarray, known: str) -> str:
    """Which part comes first. `found` holds the pieces of the distinct cells that need an order."""
    numbers = found[["first", "second", "last"]].astype(int)
    fits = {
        order: numbers[day].between(1, 31) & numbers[month].between(1, 12)
        for order, (day, month, _) in _ORDERS.items()
    }
    most = max(fit.sum() for fit in fits.values())
    orders = [known] if known else [order for order, fit in fits.items() if fit.sum() == most]
    # A short year seldom comes first, so it is suspected only where the last number varies as days do.
    if "year-first" in orders[1:] and numbers["last"].nunique() <= numbers["first"].nunique():
        orders.remove("year-first")
    # No country writes the month first with dots.
    if "month-first" in orders[1:] and (found["mark"] == ".").all():
        orders.remove("month-first")

    def cell(among: pd.Index) -> str:
        row = int(np.isin(codes, among).argmax())
        return f"{table.place(row)}, column {name!r}: {table.frame[name].iloc[row]!r}"

    if len(against := found.index[~fits[orders[0]]]):
        raise InputError(
            f"{cell(against)} is not {orders[0]}, as the column's dates are: write it as YYYY-MM-DD, "
            "or leave the column out"
        )
    if len(orders) > 1:
        parts = " or the ".join(order.removesuffix("-first") for order in orders)
        raise InputError(
            f"{cell(found.index)} may have the {parts} first: write the dates as YYYY-MM-DD, "
            f"or train with --date-order {' or --date-order '.join(orders)}"
        )
    return orders[0]
