"""Finds the columns that the user names, and applies the types that the user states for them."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, Examples, Table
from pyro_vbc.data.limits import MAX_COLUMNS, MAX_SPARSE_COLUMNS
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.data.tables.numbers import with_shown_mark
from pyro_vbc.errors import InputError, listing
from pyro_vbc.settings.config import Config


def find_column(table: Table, name: str) -> str:
    """The table's spelling of a column name. Without an exact match, case and spacing are ignored."""
    if name in table.frame:
        return name
    matches = [column for column in table.frame if name_key(column) == name_key(name)]
    if len(matches) != 1:
        raise InputError(f"{table.name} has no column {name!r}; its columns are {listing(table.frame, 30)}")
    return matches[0]


def apply_column_overrides(examples: Examples, config: Config) -> Examples:
    """Applies the config's column types and date order to the examples.

    The config may also name columns of the file that are not inputs, such as the target. Those are skipped.
    """
    inputs = examples.inputs
    input_columns = inputs.frame if isinstance(inputs, Table) else ()
    header = examples.layout.get("header", ())
    non_inputs = {name_key(name) for name in header if name not in input_columns}
    names_by_type = {
        column_type: tuple(name for name in getattr(config, column_type) if name_key(name) not in non_inputs)
        for column_type in ("numeric", "categorical", "text")
    }
    inputs = with_column_types(inputs, **names_by_type)
    if isinstance(inputs, Table) and config.date_order:
        inputs = replace(inputs, date_order=config.date_order)
    targets = set(map(name_key, examples.layout.get("target", ()))) & non_inputs
    target_is_categorical = not targets.isdisjoint(map(name_key, config.categorical))
    return replace(
        examples, inputs=inputs, classes_are_stated=examples.classes_are_stated or target_is_categorical
    )


def with_column_types(inputs: Any, **names_by_type: tuple[str | int, ...]) -> Any:
    """The inputs with the stated column types, and with the decimal mark that their numbers use."""
    if any(names_by_type.values()) and not isinstance(inputs, Table):
        if not isinstance(inputs, np.ndarray) or inputs.ndim != 2:
            raise InputError("numeric, categorical and text name the columns of a table or a dense matrix")
        inputs = Table.of_matrix(inputs)
    if not isinstance(inputs, Table):
        return inputs
    check_width(inputs)
    stated: dict[str, str] = {}
    for column_type, names in names_by_type.items():
        for name in names:
            column = column_by_name_or_position(inputs, name)
            earlier_type = stated.setdefault(column, column_type)
            if earlier_type != column_type:
                raise InputError(f"the column {column!r} is said to be both {earlier_type} and {column_type}")
    table = replace(inputs, stated=inputs.stated | stated) if stated else inputs
    if table.is_matrix or table.is_sparse:
        return table
    possibly_numeric = [name for name in table.frame if table.stated.get(name, "numeric") == "numeric"]
    return with_shown_mark(table, possibly_numeric)


def column_by_name_or_position(table: Table, name: str | int) -> str:
    """An integer is a position, unless a column has that number as its name."""
    if isinstance(name, int) and str(name) not in table.frame and 0 <= name < table.frame.shape[1]:
        return table.frame.columns[name]
    return find_column(table, str(name))


def check_width(inputs: Any) -> None:
    """Refuses inputs with too many columns. Sparse inputs may have more."""
    if isinstance(inputs, Table):
        width = inputs.frame.shape[1]
        is_sparse = width > MAX_COLUMNS and inputs.is_sparse
    else:
        width = inputs.input(0).size if isinstance(inputs, DatasetItems) else inputs.shape[1]
        is_sparse = sparse.issparse(inputs)
    limit = MAX_SPARSE_COLUMNS if is_sparse else MAX_COLUMNS
    if width > limit:
        raise InputError(
            f"the data has {width:,} columns, and the limit is {limit:,}: select or project them first"
        )
