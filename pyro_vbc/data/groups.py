"""Finds the rows that must stay together in every split: those of one group, and copies of one row."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from pyro_vbc.data.examples import DatasetItems, Examples, ImageFiles, Inputs, Table, count
from pyro_vbc.data.images.decode import Embedded
from pyro_vbc.data.tables.columns import detect_column, is_row_index
from pyro_vbc.data.tables.columns.text import Text, cell_texts
from pyro_vbc.errors import InputError, warn

_COUNTED_COLUMNS = 64
"""Up to this width, the columns' own frequencies say whether a row recurs by chance."""


def group_duplicates(examples: Examples, least: int = 3) -> Examples:
    """The examples with each row's "unit" among their extras, and whether it is "common".

    A common row is one that new rows will repeat by chance. A unit's time is its last row's.
    """
    if "unit" in examples.extras:
        return examples
    extras, rows = dict(examples.extras), np.arange(len(examples))
    if isinstance(examples.inputs, DatasetItems):
        originals, extras["common"] = rows, np.zeros(len(rows), bool)
    else:
        originals, extras["common"] = _originals(examples.inputs, examples.name)
    partners = np.concatenate([originals, _first_alike(extras.get("group", rows))])
    links = sparse.coo_array((np.ones(len(partners)), (np.tile(rows, 2), partners)), (len(rows), len(rows)))
    units, extras["unit"] = sparse.csgraph.connected_components(links, directed=False)
    if "group" in extras:
        groups = len(np.unique(extras["group"]))
        joined = (
            f"identical rows in different groups join the {groups} groups of {examples.name} into {units}"
        )
        if units < least:
            cause = (
                f"{joined}; remove those copies"
                if units < groups
                else f"the rows of {examples.name} form {units} separate groups"
            )
            raise InputError(f"{cause}: splitting needs {least} or more")
        if units < 0.9 * groups:
            warn(joined)
    if "time" in extras:
        extras["time"] = pd.Series(extras["time"]).groupby(extras["unit"]).transform("max").to_numpy()
    return replace(examples, extras=extras)


def group_representatives(examples: Examples, grouped: bool) -> Tensor:
    """[N] booleans that mark a random row of each unit. `grouped` says whether training had groups."""
    if grouped and "group" not in examples.extras:
        warn(
            f"the training rows came in groups and {examples.name} names none: "
            "the error bound takes its rows to be independent"
        )
    is_representative = one_of_each(group_duplicates(examples, 1).extras["unit"], np.random.default_rng(0))
    return torch.from_numpy(np.isin(np.arange(len(examples)), is_representative))


def one_of_each(units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sorted positions of a random row of each unit."""
    order = rng.permutation(len(units))
    return np.sort(order[np.unique(units[order], return_index=True)[1]])


def _first_alike(values: np.ndarray) -> np.ndarray:
    """For each row, the position of the first row with its value."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]


def _originals(inputs: Inputs, name: str) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the position of the row that it copies or else its own, and whether it is common.

    A row that chance alone would repeat, or that fills a twentieth of the data, is no copy. It will come
    again among new rows, so holding all of it out would measure a task that nobody has.
    """
    cells: Any = _cell_codes(inputs) if isinstance(inputs, Table) else inputs
    first = _first_alike(np.array(_hashes(cells)))
    rows, times = np.arange(len(first)), np.bincount(first)[first]
    common = times > max(10, len(rows) / 20)
    if times.max() > 1 and not isinstance(cells, ImageFiles) and np.prod(cells.shape[1:]) <= _COUNTED_COLUMNS:
        columns = (cells.toarray() if sparse.issparse(cells) else cells).reshape(len(rows), -1).T
        shares = (np.bincount(alike)[alike] / len(rows) for alike in map(_first_alike, columns))
        by_chance = sum(map(np.log, shares)) + np.log(len(rows)) > -1e-9
        if by_chance.any():
            common |= by_chance & ~_has_text(inputs)
    if repeats := int((first != rows).sum()):
        usual = int((common & (first != rows)).sum())
        warn(
            f"{repeats:,} of the {len(rows):,} rows of {name} are identical to an earlier row: "
            + f"{repeats - usual:,} stay with their duplicates in every split"
            + f", and {usual:,} are so common that they are split like any others" * bool(usual)
        )
    return np.where(common, rows, first), common


def _has_text(inputs: Any) -> np.ndarray:
    """[N] booleans that mark the rows with free text, which chance does not repeat."""
    found = np.zeros(count(inputs), bool)
    for name in inputs.frame if isinstance(inputs, Table) else ():
        if inputs.frame[name].dtype.kind in "OU" and Text.detect(inputs, name):
            codes, texts = cell_texts(inputs, name)
            found |= np.array([bool(text) for text in texts])[codes]
    return found


def _cell_codes(table: Table) -> np.ndarray | sparse.csr_array:
    """[N, columns], equal where cells are. An ID is left out, since it does not make a copy a new row."""
    if table.is_sparse:
        return table.sparse_values()
    if table.is_matrix:
        return table.frame.to_numpy(float, na_value=np.nan)
    columns = [np.zeros(len(table), np.int32)]
    for name, cells in table.frame.items():
        try:
            codes, values = pd.factorize(cells)
        except (TypeError, NotImplementedError):  # the schema names the column of lists
            continue
        if is_row_index(table, name):
            continue
        if len(values) < len(table):
            columns.append(codes.astype(np.int32))
        elif (column := detect_column(table, name)).fields or column.kind in ("date", "text"):
            return codes[:, None]
    return np.stack(columns, 1)


def _hashes(cells: Any) -> list[int]:
    if isinstance(cells, ImageFiles):  # only files of one size are read
        sizes = pd.Series([_size(path) or -i for i, path in enumerate(cells.paths, 1)])
        each = zip(cells.paths, sizes, sizes.duplicated(keep=False), strict=True)
        return [hash(path.read_bytes()) if shared else size for path, size, shared in each]
    if sparse.issparse(cells):
        return [
            hash((cells.indices[a:b].tobytes(), cells.data[a:b].tobytes())) for a, b in pairwise(cells.indptr)
        ]
    return [hash(row.tobytes()) for row in cells]


def _size(path: Path | Embedded) -> int:
    return len(path.data) if isinstance(path, Embedded) else path.stat().st_size if path.is_file() else 0
