"""Tables and feature matrices -> rows of numbers and category codes."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.cells import distinct_texts, name_key, parse_numbers
from pyro_vbc.data.columns import Column, infer_column, not_a_number
from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.limits import MAX_COLUMNS, MAX_SPARSE_COLUMNS
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import InputError, listing, warn

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class Oddities:
    """Cells that were handled as in training, counted for one warning."""

    empty: int = 0
    unseen: Counter[str] = field(default_factory=Counter)

    def report(self) -> None:
        parts = [f"{self.empty} empty cells"] if self.empty else []
        if self.unseen:
            parts.append(
                f"{self.unseen.total()} cells with a category not learnt (in {listing(self.unseen)})"
            )
        if parts:
            warn(f"{' and '.join(parts)}: each was read as a missing value, and no row was dropped")


@dataclass(frozen=True)
class TableSchema:
    """An encoded row holds the number columns, then the category codes. NaN is an empty cell."""

    columns: list[Column]
    named: bool
    """False for a bare matrix, whose columns match by position."""
    decimal: str | None = None
    """The decimal mark that the training table showed, if it held numbers as text."""

    @classmethod
    def fit(cls, inputs: Inputs) -> "TableSchema":
        if isinstance(inputs, Table):
            _check_width(inputs.frame.shape[1], MAX_COLUMNS if not _is_sparse(inputs) else MAX_SPARSE_COLUMNS)
            if _is_sparse(inputs):
                gaps = set(_matrix_gaps(_sparse_values(inputs.frame)))
                columns = [Column(n, "number", has_gaps=i in gaps) for i, n in enumerate(inputs.frame)]
                return cls(columns, named=True)
            schema = cls([infer_column(inputs, name) for name in inputs.frame], True, inputs.decimal)
            if not schema.used:
                found = "; ".join(f"{c.name!r} is {c.note}" for c in schema.columns[:8]) or "it has none"
                raise InputError(f"{inputs.name} has no column to learn from: {found}")
            return schema
        assert not isinstance(inputs, ImageFiles)
        matrix = inputs.input(0)[None] if isinstance(inputs, DatasetItems) else inputs
        _check_width(matrix.shape[1], MAX_SPARSE_COLUMNS if sparse.issparse(matrix) else MAX_COLUMNS)
        gaps = set(_matrix_gaps(matrix))
        columns = [Column(f"x{i}", "number", has_gaps=i in gaps) for i in range(matrix.shape[1])]
        return cls(columns, named=False)

    @property
    def used(self) -> list[Column]:
        """The columns in the order of an encoded row."""
        return [c for kind in ("number", "category") for c in self.columns if c.kind == kind]

    def encode(self, inputs: Inputs, oddities: Oddities) -> Rows:
        if isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim != 2):
            raise InputError(f"the model was trained on rows of {len(self.columns)} columns, not on images")
        if isinstance(inputs, DatasetItems):
            return Rows(len(inputs), lambda rows: self._items(inputs[rows]), on_disk=True)
        if isinstance(inputs, Table):
            return self._table(inputs, oddities)
        self._check_matrix_width(inputs.shape[1])
        if self.named and self.used != self.columns:
            dense = inputs.toarray() if isinstance(inputs, sparse.csr_array) else inputs
            return self._table(Table(pd.DataFrame(dense, columns=[c.name for c in self.columns])), oddities)
        return _matrix_rows(inputs, oddities)

    def summary(self) -> list[str]:
        """How each column was read, as lines for the user."""
        groups: dict[str, list[str]] = {}
        for column in self.columns:
            groups.setdefault(column.describe(), []).append(column.name)
        return (
            [f"{how}: {listing(names, 30 if how != 'number' else 10)}" for how, names in groups.items()]
            if self.named
            else []
        )

    def _check_matrix_width(self, width: int) -> None:
        if width != len(self.columns):
            # scikit-learn's own wording, which its estimator checks look for
            raise InputError(
                f"X has {width} features, but VBClassifier is expecting "
                f"{len(self.columns)} features as input."
            )

    def _items(self, items: DatasetItems) -> np.ndarray:
        batch = np.stack([items.input(i) for i in range(len(items))])
        self._check_matrix_width(batch[0].size)
        _check_finite(batch, lambda row: f"item {items.indices[row]}")
        return batch

    def _table(self, table: Table, oddities: Oddities) -> Rows:
        used, names = self.used, self._match(table)
        if self.decimal and not table.decimal and table.usual != self.decimal:
            # A DataFrame's few rows are read as in training. A file may come from another locale: ask.
            from_text_file = table.unit == "line"
            table = replace(table, usual=None if from_text_file or table.usual else self.decimal)
        if _is_sparse(table) and all(column.kind == "number" for column in used):
            return _matrix_rows(_sparse_values(table.frame[names]), oddities)
        encoded = np.empty((len(table), len(used)), np.float32)
        for i, (column, name) in enumerate(zip(used, names, strict=True)):
            if column.kind == "category":
                encoded[:, i] = _codes(table.frame[name], column, oddities)
                continue
            values, other = parse_numbers(table, name)
            if other.any():
                raise not_a_number(table, name, other)
            _check_finite(values[:, None], lambda row, name=name: f"{table.place(row)}, column {name!r}")
            oddities.empty += int(np.isnan(values).sum())
            encoded[:, i] = values
        return Rows.of(encoded)

    def _match(self, table: Table) -> list[Any]:
        """The table's name for each used column."""
        if not self.named:
            self._check_matrix_width(table.frame.shape[1])
            return list(table.frame)
        loose = {name_key(name): name for name in table.frame}
        trained = {column.name for column in self.columns}
        names = []
        for column in self.used:
            near = loose.get(name_key(column.name))
            # A name that is another trained column's own must not stand in for this one.
            names.append(column.name if column.name in table.frame else None if near in trained else near)
        if missing := [column.name for column, name in zip(self.used, names, strict=True) if name is None]:
            raise InputError(
                f"{table.name} lacks the columns {listing(missing)}; it has {listing(table.frame)}"
            )
        return names


def _codes(cells: pd.Series, column: Column, oddities: Oddities) -> np.ndarray:
    codes, texts = distinct_texts(cells)
    known = {level: code for code, level in enumerate(column.levels)}
    # Spreadsheets and pandas drop the zeros of "007" on the way.
    bare = Counter(level.lstrip("0") or "0" for level in column.levels)
    for level, code in list(known.items()):
        if level.isdigit() and bare[short := level.lstrip("0") or "0"] == 1:
            known.setdefault(short, code)
    values = np.array([known.get(text, np.nan) for text in texts])[codes]
    empty = int((texts == "")[codes].sum())
    oddities.empty += empty
    if unseen := int(np.isnan(values).sum()) - empty:
        oddities.unseen[column.name] += unseen
    return values


def _is_sparse(table: Table) -> bool:
    return bool(len(table.frame.columns)) and all(
        isinstance(t, pd.SparseDtype) and t.fill_value == 0 for t in table.frame.dtypes
    )


def _sparse_values(frame: pd.DataFrame) -> sparse.csr_array:
    return sparse.csr_array(frame.sparse.to_coo())


def _matrix_gaps(matrix: Any) -> list[int]:
    if sparse.issparse(matrix):
        return np.unique(matrix.indices[np.isnan(matrix.data)]).tolist()
    return np.flatnonzero(np.isnan(matrix.min(0))).tolist()


def _matrix_rows(matrix: Any, oddities: Oddities) -> Rows:
    if not sparse.issparse(matrix):
        oddities.empty += _check_finite(matrix, "row {}".format)
        return Rows.of(matrix)
    oddities.empty += _check_finite(
        matrix.data[:, None], lambda at: f"row {np.searchsorted(matrix.indptr, at, side='right') - 1}"
    )
    return Rows(matrix.shape[0], lambda rows: matrix[rows].toarray())


def _check_finite(values: np.ndarray, place: Any) -> int:
    """Refuse infinity, and count the NaNs."""
    if values.dtype.kind != "f" or not values.size:
        return 0
    with np.errstate(all="ignore"):
        # One quick pass settles the usual case.
        flat = values.reshape(-1) if values.flags.c_contiguous else None
        if flat is not None and np.einsum("i,i->", flat, flat) < _FLOAT32_MAX:
            return 0
        rows = np.flatnonzero(((values > _FLOAT32_MAX) | (values < -_FLOAT32_MAX) | np.isinf(values)).any(1))
    if len(rows):
        raise InputError(
            f"{place(rows[0])} holds infinity or a value too large for float32: correct or empty it"
        )
    return int(np.isnan(values).sum())


def _check_width(width: int, limit: int) -> None:
    if width > limit:
        raise InputError(
            f"the data has {width:,} columns, and the limit is {limit:,}: select or project them first"
        )
