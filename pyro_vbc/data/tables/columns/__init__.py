"""The kinds of column, one a file. A column's kind is decided once, on training rows."""

from typing import Any

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.category import Category
from pyro_vbc.data.tables.columns.date import Date
from pyro_vbc.data.tables.columns.index import is_named_id, is_row_index
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.columns.number import Number
from pyro_vbc.data.tables.columns.text import UNREAD, Text
from pyro_vbc.data.tables.columns.tokens import Tokens

KINDS: list[type[Column]] = [Number, Date, Text, Category, Ignored]
"""The first kind that recognises a column takes it."""


def detect_column(table: Table, name: str) -> Column:
    """What the user has stated beats any guess."""
    match table.stated.get(name):
        case "numeric":
            return Number.stated(table, name)
        case "categorical":
            return Category.stated(table, name)
        case "text":
            return Text(name, UNREAD)
    if is_row_index(table, name) or is_named_id(table, name):
        return Ignored(name, "an ID")
    return next(column for kind in KINDS if (column := kind.detect(table, name)) is not None)


def column_from_json(saved: dict[str, Any]) -> Column:
    settings = dict(saved)
    kinds: list[type[Column]] = [*KINDS, Ngrams, Tokens]
    return {kind.kind: kind for kind in kinds}[settings.pop("kind")](**settings)
