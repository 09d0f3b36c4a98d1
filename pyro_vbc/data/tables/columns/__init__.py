"""The kinds of column, each in its own file. A column's kind is decided once, on the training rows."""

from typing import Any

import numpy as np

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.base import OF_ANSWERS, ONLY_FOR_SUBGROUPS, Column, Ignored
from pyro_vbc.data.tables.columns.category import Category
from pyro_vbc.data.tables.columns.date import Date
from pyro_vbc.data.tables.columns.index import is_named_id, is_row_index
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.columns.number import Number
from pyro_vbc.data.tables.columns.quantity import Duration, Quantity
from pyro_vbc.data.tables.columns.strings import predicts_labels
from pyro_vbc.data.tables.columns.text import UNREAD, Text
from pyro_vbc.data.tables.columns.tokens import Tokens
from pyro_vbc.data.tables.columns.vector import Vector

KINDS: list[type[Column]] = [Vector, Number, Duration, Date, Quantity, Text, Category]
"""The kinds are tried in this order. The first one that recognises a column is used."""


def detect_column(
    table: Table, name: str, labels: np.ndarray | None = None, units: np.ndarray | None = None
) -> Column:
    """Decides a column's kind. A kind that the user has stated overrides detection.

    Strings of no other kind are text if they predict the `labels`, and otherwise an ID.
    """
    match table.stated.get(name):
        case "numeric":
            return Duration.detect(table, name) or Quantity.detect(table, name) or Number.stated(table, name)
        case "categorical":
            return Category.stated(table, name)
        case "text":
            return Text(name, UNREAD)
        case "subgroup":
            return Ignored(name, ONLY_FOR_SUBGROUPS)
        case "answer":
            return Ignored(name, OF_ANSWERS)
    if is_row_index(table, name) or is_named_id(table, name):
        return Ignored(name, "an ID")
    for kind in KINDS:
        column = kind.detect(table, name)
        if column is not None:
            return column
    if labels is not None and predicts_labels(table, name, labels, units):
        return Text(name, UNREAD)
    return Ignored(name, "an ID, or strings that do not predict the label")


def column_from_json(saved: dict[str, Any]) -> Column:
    fields = dict(saved)
    column_classes: list[type[Column]] = [*KINDS, Ignored, Ngrams, Tokens]
    class_by_kind = {column_class.kind: column_class for column_class in column_classes}
    column_class = class_by_kind[fields.pop("kind")]
    return column_class(**fields)
