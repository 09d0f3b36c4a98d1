"""Finds the columns that the user names, and notes what the user says of them."""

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
    found = [name] if name in table.frame else [c for c in table.frame if name_key(c) == name_key(name)]
    if len(found) != 1:
        raise InputError(f"{table.name} has no column {name!r}; its columns are {listing(table.frame, 30)}")
    return found[0]


def apply_column_overrides(examples: Examples, config: Config) -> Examples:
    """The examples with what the config says of their columns. It may name the target too, which is none."""
    inputs, header = examples.inputs, examples.layout.get("header", ())
    present = inputs.frame if isinstance(inputs, Table) else ()
    others = {name_key(name) for name in header if name not in present}
    kinds = {
        kind: tuple(name for name in getattr(config, kind) if name_key(name) not in others)
        for kind in ("numeric", "categorical", "text")
    }
    if isinstance(inputs := with_kinds(inputs, **kinds), Table) and config.date_order:
        inputs = replace(inputs, date_order=config.date_order)
    return replace(examples, inputs=inputs)


def with_kinds(inputs: Any, **kinds: tuple[Any, ...]) -> Any:
    """The inputs with the stated kinds of their columns, and with the decimal mark that the numbers show."""
    if any(kinds.values()) and not isinstance(inputs, Table):
        if not isinstance(inputs, np.ndarray) or inputs.ndim != 2:
            raise InputError("numeric, categorical and text name the columns of a table or a dense matrix")
        inputs = Table.of_matrix(inputs)
    if not isinstance(inputs, Table):
        return inputs
    check_width(inputs)
    stated: dict[str, str] = {}
    for kind, names in kinds.items():
        for name in names:
            by_position = (
                isinstance(name, int) and str(name) not in inputs.frame and 0 <= name < inputs.frame.shape[1]
            )
            found = inputs.frame.columns[name] if by_position else find_column(inputs, str(name))
            if stated.setdefault(found, kind) != kind:
                raise InputError(f"the column {found!r} is said to be both {stated[found]} and {kind}")
    table = replace(inputs, stated=inputs.stated | stated) if stated else inputs
    if table.is_matrix or table.is_sparse:
        return table
    return with_shown_mark(
        table, [name for name in table.frame if table.stated.get(name, "numeric") == "numeric"]
    )


def check_width(inputs: Any) -> None:
    if isinstance(inputs, Table):
        width, is_sparse = inputs.frame.shape[1], inputs.frame.shape[1] > MAX_COLUMNS and inputs.is_sparse
    else:
        width = inputs.input(0).size if isinstance(inputs, DatasetItems) else inputs.shape[1]
        is_sparse = sparse.issparse(inputs)
    if width > (limit := MAX_SPARSE_COLUMNS if is_sparse else MAX_COLUMNS):
        raise InputError(
            f"the data has {width:,} columns, and the limit is {limit:,}: select or project them first"
        )
