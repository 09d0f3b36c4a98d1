"""Keeps a few labelled rows from settling a column's kind in a way that the work's other rows do not fit."""

from dataclasses import replace

import numpy as np

from pyro_vbc.data.examples import Examples, Inputs, Table
from pyro_vbc.data.tables.columns import Category, Column, Date, Ignored, Text, detect_column
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.errors import InputError
from pyro_vbc.settings.config import Config

_READ_ANY_CELL: dict[type, str] = {Category: "categorical", Text: "text", Ignored: "index"}
"""The kinds that refuse no cell, and how each is stated."""


def rows_to_fit(inputs: Inputs, ids: np.ndarray, config: Config) -> Inputs:
    """These rows. A column of codes such as 3 and A7 stays one, even if they hold only the numbers."""
    if not isinstance(inputs, Table):
        return inputs[ids]
    table = apply_column_overrides(Examples(inputs), config).inputs
    assert isinstance(table, Table)
    some = table[ids]
    stated, date_orders, lacks_an_order = dict(inputs.stated), set(), False
    for name in table.frame.select_dtypes(["object", "string"]).columns.difference(list(table.stated)):
        of_all, of_some = _detected(table, name), _detected(some, name)
        if type(of_all) in _READ_ANY_CELL and type(of_some) not in _READ_ANY_CELL:
            stated[name] = _READ_ANY_CELL[type(of_all)]
        elif isinstance(of_all, Date) and of_all.order:
            date_orders.add(of_all.order)
            lacks_an_order |= not isinstance(of_some, Date) or of_some.order != of_all.order
    date_order = date_orders.pop() if lacks_an_order and len(date_orders) == 1 else inputs.date_order
    return replace(inputs[ids], stated=stated, date_order=date_order)


def read_as(table: Table, name: str) -> Column:
    """The column's kind, and for dates their order. It raises if the cells leave either unclear."""
    column = detect_column(table, name)
    return column.fitted(table) if isinstance(column, Date) else column


def _detected(table: Table, name: str) -> Column | None:
    try:
        return read_as(table, name)
    except InputError:
        return None
