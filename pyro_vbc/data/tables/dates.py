"""Parses dates and times. pandas reads each cell, once its order and its time zone are settled."""

import re
from datetime import timedelta, timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.cells import NO_NUMBER, distinct_texts
from pyro_vbc.errors import MalformedRows

_MONTH = (
    r"(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|nov(ember)?|dec(ember)?)\.?"
)
_WEEKDAY = r"(?i:(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_CLOCK = r"\d\d?:\d\d"
_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(T?([01]\d|2[0-3])[0-5]\d([0-5]\d)?Z?)?"
_DATE = re.compile(
    rf"{_WEEKDAY}?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{2,4}}"
    rf"|{_DAY}[-/ ]?([^\W\d]{{3,9}}\.?[- ,]+|{_MONTH}/?)\d{{2,4}}|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?"
    rf"|([^\W\d]{{3,9}}\.? \d\d?,|{_MONTH} {_DAY},?) \d{{4}})([ T].*)?"
    rf"|{_WEEKDAY}?{_MONTH} +\d\d? {_CLOCK}.{{0,12}} \d{{4}}"  # as C's ctime writes it
    rf"|([01]?\d|2[0-3]):\d\d(:\d\d)?.{{0,10}}|{_COMPACT}"
)
_BEFORE_CLOCK = re.compile(rf"(?<=\d\d)(,? at |, ?|(?<=/\d{{4}}):|_| - )(?={_CLOCK})")
"""What e-mails, phones and web logs put between the date and the time."""
_DOTTED_CLOCK = re.compile(r"(?<=\d\d[ T])(\d\d?)\.(\d\d)(\.\d\d)?(?=( ?[AaPp][Mm])?$)")
"""A time after a date, as in 24-02-2024 11.35."""
_MARKED_PARTS = re.compile(
    r"^(\d{4}) ?[年년.] ?(\d\d?) ?[月월.] ?(\d\d?)(?: ?[日일]|\.(?!\S)) ?(?:[(（]\w[)）] ?)?"
    r"(?=$|\D{0,3}\d\d?[:時时시].{0,12}$)"
)
"""A date as Chinese, Japanese, Korean and Hungarian write it, with a mark after each part."""
_NEEDS_ORDER = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<last>\d{4}|\d\d)(?P<time>[ T].*|)$"
"""A date such as 03/04/2022, whose text does not say which number is the day."""
_ORDERS = {
    "day-first": ("first", "second", "last"),
    "month-first": ("second", "first", "last"),
    "year-first": ("last", "second", "first"),
}
"""For each order, the groups of _NEEDS_ORDER that hold the day, the month and the year."""
_ZONE = re.compile(
    r"(?P<clock>(\d:\d\d(:\d\d)?([.,]\d+)?|T\d{4,6})( ?[AaPp][Mm])?+) ?(?P<name>Z|[A-Z]{3,4})? ?"
    r"((?P<sign>[+-])(?P<hours>\d\d?)(:?(?P<minutes>\d\d))?)?( ?[(\[].*[)\]])?(?P<year> \d{4})?$"
)
_UTC_NAMES = ("Z", "UTC", "GMT")
_TIME_ALONE = rf"^({_CLOCK})"
_LONG_NUMBER = re.compile(r"(?!(\d)\1*$)\d{5,}([.,]\d+)?")
"""A count of days or seconds. 99999 and its like are placeholders."""


class Dates(NamedTuple):
    """A parsed column."""

    clock: pd.DatetimeIndex
    """[N], each cell's time on its own clock."""
    offsets: pd.TimedeltaIndex
    """[N], how far that clock is ahead of UTC. NaT where a cell does not say."""
    is_unreadable: np.ndarray
    """[N], marks the cells that are neither a date nor empty."""
    zone: str
    """The column's time zone, or its commonest offset from UTC. Empty if no cell has one."""
    zone_names: np.ndarray
    """[N], each cell's abbreviation such as CST, which stands for several offsets. Otherwise empty."""

    def on_clock_of(self, zone: str) -> pd.DatetimeIndex:
        """[N], the times in this zone. A cell with no offset is taken to be in that zone already."""
        if not zone:
            return self.clock
        converted = (self.clock - self.offsets).tz_localize("UTC").tz_convert(zone).tz_localize(None)
        return converted.where(self.offsets.notna(), self.clock)


def _tidied(text: str) -> str:
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    text = _MARKED_PARTS.sub(r"\1-\2-\3 ", text).rstrip()
    text = _DOTTED_CLOCK.sub(lambda clock: clock[0].replace(".", ":"), text)
    return _BEFORE_CLOCK.sub(" ", text, count=1)


def is_date(text: str) -> bool:
    """Whether the text has the shape of a date or a time. pandas would make a date even of a bare number."""
    if len(text) > 100:
        return False
    text = _tidied(text)
    match = re.match(_NEEDS_ORDER, text)
    if not match:
        return bool(_DATE.fullmatch(text))
    # Version numbers and bank codes have this shape too, but seldom a valid day and month.
    return any(
        1 <= int(match[day]) <= 31 and 1 <= int(match[month]) <= 12 for day, month, _ in _ORDERS.values()
    )


def are_compact_dates(values: np.ndarray) -> bool:
    """Whether the numbers are dates such as 20240305, with or without a time."""
    values = values[np.isfinite(values) & (values != 0)]
    if not len(values) or np.median(values) < 19000101 or (values % 1).any():
        return False
    distinct = np.unique(values[:: len(values) // 200 + 1])
    num_dates = sum(bool(re.fullmatch(_COMPACT, f"{value:.0f}")) for value in distinct)
    return len(distinct) > 1 and num_dates > 0.95 * len(distinct)


def is_day_number(text: str) -> bool:
    """Whether the text may be a date as a count of days or seconds."""
    # Among dates such as 20240305, a number of that length is only an impossible date.
    return bool(_LONG_NUMBER.fullmatch(text)) and not re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", text)


def _date_texts(cells: pd.Series) -> tuple[np.ndarray, np.ndarray, pd.Series]:
    """A code for each cell [N], each code's text, and that text tidied, or empty if it is no date."""
    codes, distinct = distinct_texts(cells)
    return (
        codes,
        distinct,
        pd.Series([_tidied(text) if is_date(text) else "" for text in distinct], dtype=object),
    )


def _pieces(texts: pd.Series) -> pd.DataFrame:
    """The groups of _NEEDS_ORDER for the texts that match it, indexed by their code."""
    return texts.str.extract(_NEEDS_ORDER).dropna(subset="last").astype(str)


def parse_dates(table: Table, name: Any, order: str) -> Dates:
    """Parses a column of dates or times. Without an `order`, a cell that needs one must show it by itself."""
    cells = table.frame[name]
    if cells.dtype.kind == "M":
        return _typed_dates(pd.DatetimeIndex(cells))
    codes, distinct, texts = _date_texts(cells)
    _refuse_day_numbers(table, name, codes, np.where(texts == "", distinct, ""))
    pieces = _pieces(texts)
    if len(pieces):
        texts[pieces.index] = _with_order(table, name, pieces, codes, order)
    zones = [_ZONE.search(text) for text in texts]
    offsets = pd.to_timedelta([_offset_minutes(zone) for zone in zones], "min")
    texts = texts.str.replace(_ZONE, r"\g<clock>\g<year>", regex=True)
    texts = texts.str.replace(_TIME_ALONE, r"2000-01-01 \1", regex=True)
    clock = pd.DatetimeIndex(pd.to_datetime(texts, format="mixed", errors="coerce", utc=True))
    is_unreadable = clock.isna() & [text.lower() not in NO_NUMBER for text in distinct]
    names = np.array(list(map(_ambiguous_name, zones)), object)
    return Dates(
        clock.tz_localize(None)[codes],
        offsets[codes],
        is_unreadable[codes],
        _commonest_zone(offsets[codes]),
        names[codes],
    )


def _typed_dates(times: pd.DatetimeIndex) -> Dates:
    clock = times.tz_localize(None)
    no_offsets = pd.TimedeltaIndex([pd.NaT]).repeat(len(times))
    offsets = no_offsets if times.tz is None else clock - times.tz_convert(None)
    # A named zone knows its summer time.
    zone = getattr(times.tz, "key", None) or getattr(times.tz, "zone", None) or _commonest_zone(offsets)
    return Dates(clock, offsets, np.zeros(len(times), bool), zone, np.full(len(times), "", object))


def _ambiguous_name(zone: re.Match[str] | None) -> str:
    if not zone or zone["sign"] or zone["name"] in _UTC_NAMES:
        return ""
    return zone["name"] or ""


def _offset_minutes(zone: re.Match[str] | None) -> float:
    if zone and zone["sign"]:
        minutes = 60 * int(zone["hours"]) + int(zone["minutes"] or 0)
        return int(f"{zone['sign']}{minutes}") if minutes < 24 * 60 else np.nan
    return 0 if zone and zone["name"] in _UTC_NAMES else np.nan


def _commonest_zone(offsets: pd.TimedeltaIndex) -> str:
    """A name such as UTC+09:00."""
    commonest = pd.Series(offsets).mode()
    return str(timezone(timedelta(minutes=commonest[0].total_seconds() // 60))) if len(commonest) else ""


def _refuse_day_numbers(table: Table, name: Any, codes: np.ndarray, other_texts: np.ndarray) -> None:
    """Spreadsheets count days from 1900 or from 1904, and programs count seconds: a number is unclear."""
    is_number = np.array(list(map(is_day_number, other_texts)), bool)
    if is_number.any():
        row = int(is_number[codes].argmax())
        raise MalformedRows(
            f"{table.place(row)}, column {name!r}: {other_texts[codes[row]]} is a number, and the column "
            "holds dates; write it as YYYY-MM-DD, or format the spreadsheet's cells as dates",
            is_number[codes],
            f"the column {name!r} holds a number, and not a date",
        )


def _to_iso(pieces: pd.DataFrame, order: str) -> pd.Series:
    """Writes the groups of _NEEDS_ORDER as YYYY-MM-DD. A two-digit year lies between 1969 and 2068."""
    day, month, year = (pieces[group].str.zfill(2) for group in _ORDERS[order])
    century = np.where(year < "69", "20", "19")
    prefix = pd.Series(np.where(year.str.len() == 4, "", century), pieces.index, str)
    return prefix + year + "-" + month + "-" + day + pieces["time"]


def _fitting_orders(pieces: pd.DataFrame) -> pd.DataFrame:
    """For each of the `pieces` and each order, whether that order gives a valid day and month."""
    numbers = pieces[["first", "second", "last"]].astype(int)
    fits = {
        order: numbers[day].between(1, 31) & numbers[month].between(1, 12)
        for order, (day, month, _) in _ORDERS.items()
    }
    return pd.DataFrame(fits)


def _with_order(table: Table, name: Any, pieces: pd.DataFrame, codes: np.ndarray, order: str) -> pd.Series:
    """The `pieces` as ISO dates. Without an `order`, all the orders that fit a cell must give one date."""
    fits = _fitting_orders(pieces)
    if order:
        misfits = pieces.index[~fits[order]]
        if len(misfits):
            raise MalformedRows(
                f"{_first_cell(table, name, codes, misfits)} is not {order}, as the column's dates are: "
                "write it as YYYY-MM-DD, or leave the column out",
                np.isin(codes, misfits),
                f"the column {name!r} is not a {order} date",
            )
        return _to_iso(pieces, order)
    # No country writes the month first with dots.
    fits["month-first"] &= (pieces["mark"] != ".") | ~fits["day-first"]
    readings = pd.DataFrame({order: _to_iso(pieces, order) for order in _ORDERS}).where(fits)
    first_reading = readings.bfill(axis=1).iloc[:, 0]
    unclear = pieces.index[(fits & readings.ne(first_reading, axis=0)).any(axis=1)]
    if len(unclear):
        orders = [order for order in _ORDERS if fits.loc[unclear[0], order]]
        raise _unclear_order(table, name, codes, unclear, orders)
    return first_reading


def column_order(table: Table, name: Any) -> str:
    """The order that fits the most cells of a training column. It is empty if no cell needs one."""
    if table.frame[name].dtype.kind == "M":
        return ""
    codes, _, texts = _date_texts(table.frame[name])
    pieces = _pieces(texts)
    if not len(pieces):
        return ""
    counts = _fitting_orders(pieces).sum()
    orders = counts.index[counts == counts.max()].tolist()
    # A short year seldom comes first, so it is suspected only where the last number varies as days do.
    distinct = pieces[["first", "last"]].astype(int).nunique()
    if "year-first" in orders[1:] and distinct["last"] <= distinct["first"]:
        orders.remove("year-first")
    if "month-first" in orders[1:] and (pieces["mark"] == ".").all():
        orders.remove("month-first")
    if len(orders) > 1:
        _with_order(table, name, pieces, codes, orders[0])  # cells of both orders are the graver fault
        raise _unclear_order(table, name, codes, pieces.index, orders)
    return orders[0]


def _unclear_order(
    table: Table, name: Any, codes: np.ndarray, unclear: pd.Index, orders: list[str]
) -> MalformedRows:
    parts = " or the ".join(order.removesuffix("-first") for order in orders)
    return MalformedRows(
        f"{_first_cell(table, name, codes, unclear)} may have the {parts} first: write the dates as "
        f"YYYY-MM-DD, or pass --date-order {' or --date-order '.join(orders)}",
        np.isin(codes, unclear),
        f"the column {name!r} does not show the order of day and month",
    )


def _first_cell(table: Table, name: Any, codes: np.ndarray, among_codes: pd.Index) -> str:
    row = int(np.isin(codes, among_codes).argmax())
    return f"{table.place(row)}, column {name!r}: {table.frame[name].iloc[row]!r}"
