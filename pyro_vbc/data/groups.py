"""Finds the rows that must stay together in every split.

Such a set of rows is called a unit. The rows of one group form a unit, and so do a row and its duplicates.
"""

import pickle
import re
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, Examples, ImageFiles, Inputs, Table, count
from pyro_vbc.data.images.decode import Embedded
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import LISTS, as_text
from pyro_vbc.data.tables.columns import detect_column, is_row_index
from pyro_vbc.data.tables.columns.text import Text, cell_texts
from pyro_vbc.data.tables.dates import is_date
from pyro_vbc.errors import InputError, warn

_MAX_COUNTED_COLUMNS = 64
"""Up to this many columns, the frequencies of their values tell whether a row recurs by chance."""
_SAMPLED_CELLS = 20
_UNIX_TIME = re.compile(r"(1\d|2[01])\d{8}(\d{3})?(\.\d+)?")


def group_duplicates(examples: Examples, min_units: int = 3) -> Examples:
    """Sets each row's `unit`, `is_common` and `is_common_undated` in the examples' metadata.

    A common row is one that new data will repeat by chance, with or without its dates.
    Each row's time becomes the latest time in its unit.
    Grouped data with fewer than `min_units` units is refused.
    """
    metadata = examples.metadata
    if metadata.unit is not None:
        return examples
    rows = np.arange(len(examples))
    inputs = examples.inputs
    originals, is_common = _find_originals(inputs, examples.labels)
    _warn_of_duplicates(originals != rows, is_common, examples.name)
    # Copies of a row often differ in the time at which they were exported.
    undated = _without_times(inputs)
    undated_originals, is_common_undated = originals, is_common
    if undated is not inputs:
        undated_originals, is_common_undated = _find_originals(undated, examples.labels)
        _warn_of_dated_copies(
            (undated_originals != rows) & (originals == rows) & ~is_common_undated, examples.name
        )

    # Each row is linked to the rows that it duplicates, and to the first row of its group.
    partners = [
        np.where(is_common, rows, originals),
        np.where(is_common_undated, rows, undated_originals),
        rows if metadata.group is None else _first_occurrence(metadata.group),
    ]
    ends = (np.tile(rows, len(partners)), np.concatenate(partners))
    links = sparse.coo_array((np.ones(len(ends[0])), ends), (len(rows), len(rows)))
    num_units, units = sparse.csgraph.connected_components(links, directed=False)
    if metadata.group is not None:
        _check_unit_count(examples.name, len(np.unique(metadata.group)), num_units, min_units)
    times = metadata.time
    if times is not None:
        times = pd.Series(times).groupby(units).transform("max").to_numpy()
    return examples.with_metadata(
        unit=units, time=times, is_common=is_common, is_common_undated=is_common_undated
    )


def _check_unit_count(source: str, num_groups: int, num_units: int, min_units: int) -> None:
    """Refuses too few units to split, and warns if duplicates have merged many groups."""
    merged = f"identical rows in different groups join the {num_groups} groups of {source} into {num_units}"
    if num_units < min_units:
        if num_units < num_groups:
            cause = f"{merged}; remove those copies"
        else:
            cause = f"the rows of {source} form {num_units} separate groups"
        raise InputError(f"{cause}: splitting needs {min_units} or more")
    if num_units < 0.9 * num_groups:
        warn(merged)


def random_row_per_unit(units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sorted positions of one random row from each unit."""
    order = rng.permutation(len(units))
    _, first_in_unit = np.unique(units[order], return_index=True)
    return np.sort(order[first_in_unit])


def _first_occurrence(values: np.ndarray) -> np.ndarray:
    """[N]: for each row, the position of the first row with the same value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _find_originals(inputs: Inputs, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The position of the first row that equals each row [N], and whether each row is common [N].

    A common row is one that chance alone would repeat, or that fills a twentieth of the data. It will come
    again in new data, so holding out all its occurrences would make the held-out rows harder than new ones.
    """
    if isinstance(inputs, DatasetItems):
        return np.arange(len(inputs)), np.zeros(len(inputs), bool)
    cells: Any = _cell_codes(inputs, labels) if isinstance(inputs, Table) else inputs
    first = _first_occurrence(np.array(row_hashes(cells)))
    occurrences = np.bincount(first)[first]
    is_common = occurrences > max(10, len(first) / 20)
    is_narrow = not isinstance(cells, ImageFiles) and np.prod(cells.shape[1:]) <= _MAX_COUNTED_COLUMNS
    if occurrences.max() > 1 and is_narrow:
        by_chance = _recurs_by_chance(cells)
        if by_chance.any():
            is_common |= by_chance & ~_has_free_text(inputs)
    return first, is_common


def _without_times(inputs: Inputs) -> Inputs:
    """The table without its columns of dates and times. Inputs that have none are returned as they are."""
    if not isinstance(inputs, Table) or inputs.is_matrix or inputs.is_sparse:
        return inputs
    sample = inputs.frame.iloc[subsample_evenly(np.arange(len(inputs)), _SAMPLED_CELLS)]
    cells_by_column = zip(inputs.column_names, sample.to_numpy(object).T, strict=True)
    times = [name for name, cells in cells_by_column if _are_times(cells)]
    return replace(inputs, frame=inputs.frame.drop(columns=times)) if times else inputs


def _are_times(cells: np.ndarray) -> bool:
    """Whether the filled cells are all dates, or all Unix times in seconds or milliseconds."""
    texts = filter(None, (as_text(cell) for cell in cells if not isinstance(cell, LISTS)))
    first = next(texts, None)
    return first is not None and all(
        is_date(text) or _UNIX_TIME.fullmatch(text) for text in chain([first], texts)
    )


def _warn_of_dated_copies(is_copy: np.ndarray, source: str) -> None:
    if is_copy.any():
        warn(
            f"{is_copy.sum():,} of the {len(is_copy):,} rows of {source} differ from an earlier row only in "
            "their dates or times: they stay with that row in every split"
        )


def _recurs_by_chance(cells: Any) -> np.ndarray:
    """[N] booleans that mark the rows expected at least once in N, if the columns were independent."""
    num_rows = cells.shape[0]
    dense = cells.toarray() if sparse.issparse(cells) else cells
    log_probability = np.zeros(num_rows)
    for column in dense.reshape(num_rows, -1).T:
        first = _first_occurrence(column)
        log_probability += np.log(np.bincount(first)[first] / num_rows)
    return log_probability + np.log(num_rows) > -1e-9


def _warn_of_duplicates(is_repeat: np.ndarray, is_common: np.ndarray, source: str) -> None:
    repeats = int(is_repeat.sum())
    if not repeats:
        return
    common_repeats = int((is_common & is_repeat).sum())
    message = (
        f"{repeats:,} of the {len(is_repeat):,} rows of {source} are identical to an earlier row: "
        f"{repeats - common_repeats:,} stay with their duplicates in every split"
    )
    if common_repeats:
        message += f", and {common_repeats:,} are so common that they are split like any others"
    warn(message)


def _has_free_text(inputs: Inputs) -> np.ndarray:
    """[N] booleans that mark the rows with free text, which chance does not repeat."""
    has_text = np.zeros(count(inputs), bool)
    if not isinstance(inputs, Table):
        return has_text
    for name in inputs.frame:
        if inputs.frame[name].dtype.kind in "OU" and Text.detect(inputs, name):
            codes, texts = cell_texts(inputs, name)
            has_text |= np.array([bool(text) for text in texts])[codes]
    return has_text


def _cell_codes(table: Table, labels: np.ndarray | None) -> np.ndarray | sparse.csr_array:
    """Numbers [N, columns] that are equal where the cells are equal.

    ID columns are left out, because a duplicate with a new ID is still a duplicate.
    """
    if table.is_sparse:
        return table.sparse_values()
    if table.is_matrix:
        return table.frame.to_numpy(float, na_value=np.nan)
    columns = [np.zeros(len(table), np.int32)]
    for name, cells in table.frame.items():
        try:
            codes, values = pd.factorize(cells)
        except (TypeError, NotImplementedError):  # a column of lists
            codes, values = pd.factorize(np.array([pickle.dumps(cell) for cell in cells], object))
        if is_row_index(table, name):
            continue
        if len(values) < len(table):
            columns.append(codes.astype(np.int32))
            continue
        column = detect_column(table, name, labels)
        if column.fields or column.kind in ("date", "text"):
            # This feature differs in every row, so there are no duplicates.
            return codes[:, None]
    return np.stack(columns, 1)


def row_hashes(cells: Any) -> list[int]:
    """One integer for each row of a matrix, or for each image file. Equal rows get equal integers."""
    if isinstance(cells, ImageFiles):
        return _file_hashes(cells.paths)
    if sparse.issparse(cells):
        return [
            hash((cells.indices[start:end].tobytes(), cells.data[start:end].tobytes()))
            for start, end in pairwise(cells.indptr)
        ]
    return [hash(row.tobytes()) for row in cells]


def _file_hashes(paths: list[Path | Embedded]) -> list[int]:
    """A file is read only if another file has the same size. Otherwise its size serves as its hash."""
    # Each missing or empty file gets a different negative size, so that it matches no other.
    sizes = pd.Series([file_size(path) or -number for number, path in enumerate(paths, 1)])
    return [
        hash(path.read_bytes()) if is_size_shared else size
        for path, size, is_size_shared in zip(paths, sizes, sizes.duplicated(keep=False), strict=True)
    ]


def file_size(path: Path | Embedded) -> int:
    if isinstance(path, Embedded):
        return len(path.data)
    return path.stat().st_size if path.is_file() else 0
