"""A column of dates or times. The network gets its calendar parts, such as the month and the weekday."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import NO_NUMBER
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import text_counts
from pyro_vbc.data.tables.columns.number import Number
from pyro_vbc.data.tables.dates import Dates, column_order, is_date, is_day_number, parse_dates
from pyro_vbc.errors import MalformedRows, warn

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
    """Such as "day-first", if the user gave one or the training cells needed one."""
    has_gaps: bool = False
    bounds: dict[str, list[float]] = field(default_factory=dict)
    """The training range of each part but the hour. New values are clipped to it.

    Otherwise the mere passing of time would move every new row away from the training rows.
    """
    zone: str = ""
    """The time zone to which cells with an offset are converted. Empty if it is not known."""

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        if table.frame[name].dtype.kind != "M":
            counts = text_counts(table, name)
            sample = subsample_evenly(counts.index.to_numpy(object), 200)
            # A spreadsheet may have saved some of the dates as day numbers, which `parse_dates` then names.
            texts = [
                text
                for text in sample
                if text.lower() not in NO_NUMBER and (is_date(text) or not is_day_number(text))
            ]
            if not texts or counts.max() == len(table):  # empty or constant
                return None
            if np.mean([is_date(text) for text in texts]) <= 0.9:
                return None
        return cls(name, "dates or times")

    def fitted(self, table: Table) -> Column:
        order = table.date_order or column_order(table, self.name)
        dates = parse_dates(table, self.name, order)
        zone = "" if any(dates.zone_names) else dates.zone
        timestamps = dates.on_clock_of(zone)
        if dates.is_unreadable.sum() > timestamps.notna().sum() / 10:
            return Date(self.name, "dates in a form that cannot be read")
        values = {part: _calendar_part(timestamps, part) for part in PARTS}
        parts = [part for part in PARTS if values[part].nunique() > 1]
        bounds = {
            part: [float(values[part].min()), float(values[part].max())] for part in parts if part != "hour"
        }
        note = "" if parts else "constant"
        has_gaps = bool(timestamps.isna().any())
        return Date(self.name, note, parts, order, has_gaps, bounds, zone)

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
        dates = parse_dates(table, name, table.date_order or self.order)
        self._check_zones(dates, table, name)
        timestamps = dates.on_clock_of(self.zone)
        missing["empty", self.name] += int(timestamps.isna().sum())
        unbounded = (-np.inf, np.inf)
        return [
            _calendar_part(timestamps, part).to_numpy(float).clip(*self.bounds.get(part, unbounded))
            for part in self.parts
        ]

    def _check_zones(self, dates: Dates, table: Table, name: Any) -> None:
        has_zone_name = dates.zone_names != ""
        if self.zone and has_zone_name.any():
            row = int(has_zone_name.argmax())
            raise MalformedRows(
                f"{table.place(row)}, column {name!r}: the time is in {dates.zone_names[row]!r}, and the "
                f"model reads times in {self.zone}; write each time's offset, such as +01:00",
                has_zone_name,
                f"the column {name!r} names a time zone without its offset",
            )
        if not self.zone and dates.zone and not has_zone_name.any():
            warn(
                f"the column {name!r} of {table.name} has a time zone, and the run knows none for it, "
                "so each time is read on its own clock: give the times on the clock of the training rows, "
                "or train again"
            )

    def describe(self) -> str:
        if not self.parts:
            return super().describe()
        order = f" ({self.order})" if self.order else ""
        zone = f" in {self.zone}" if self.zone else ""
        return f"dates{order}{zone}, as {', '.join(self.parts)}"


def _calendar_part(timestamps: pd.DatetimeIndex, part: str) -> pd.Index:
    if part == "hour":
        return timestamps.hour + timestamps.minute / 60
    return timestamps.day_of_week if part == "weekday" else getattr(timestamps, part)
