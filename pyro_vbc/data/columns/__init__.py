"""The kinds of column, one a file. A column's kind is decided once, on training rows."""

from typing import Any

from pyro_vbc.data.columns.base import Column, Ignored
from pyro_vbc.data.columns.category import Category
from pyro_vbc.data.columns.date import Date
from pyro_vbc.data.columns.number import Number
from pyro_vbc.data.examples import Table

KINDS: list[type[Column]] = [Number, Date, Category, Ignored]
"""The first kind that recognises a column takes it."""


def detect_column(table: Table, name: str) -> Column:
    return next(column for kind in KINDS if (column := kind.detect(table, name)) is not None)


def column_from_json(saved: dict[str, Any]) -> Column:
    settings = dict(saved)
    return {kind.kind: kind for kind in KINDS}[settings.pop("kind")](**settings)
