"""The kinds of column, each in its own file. A column's kind is decided once, on the training rows."""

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
"""The kinds are tried in this order. The first one that recognises a column is used."""


def detect_column(table: Table, name: str) -> Column:
    """Decides a column's kind. A kind that the user has stated overrides detection."""
    match table.stated.get(name):
        case "numeric":
            return Number.stated(table, name)
        case "categorical":
            return Category.stated(table, name)
        case "text":
            return Text(name, UNREAD)
    if is_row_index(table, name) or is_named_id(table, name):
        return Ignored(name, "an ID")
    detected = (kind.detect(table, name) for kind in KINDS)
    return next(column for column in detected if column is not None)


def column_from_json(saved: dict[str, Any]) -> Column:
    fields = dict(saved)
    column_classes: list[type[Column]] = [*KINDS, Ngrams, Tokens]
    class_by_kind = {column_class.kind: column_class for column_class in column_classes}
    column_class = class_by_kind[fields.pop("kind")]
    return column_class(**fields)
