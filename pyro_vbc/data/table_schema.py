"""Tables and feature matrices -> rows of numbers and category codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.cells import name_key
from pyro_vbc.data.columns import column_from_json, detect_column
from pyro_vbc.data.columns.base import Column
from pyro_vbc.data.columns.category import Category
from pyro_vbc.data.columns.number import Number, check_finite
from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.limits import MAX_COLUMNS, MAX_SPARSE_COLUMNS
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, Schema, warn_of
from pyro_vbc.errors import InputError, listing


@dataclass(frozen=True)
class TableSchema(Schema):
    """An encoded row holds the numbers, then the category codes. NaN is an empty cell."""

    kind = "table"

    columns: list[Column]
    named: bool
    """False for a bare matrix, whose columns match by position."""
    decimal: str | None = None
    """The decimal mark that the training table showed, if it held numbers as text."""

    @classmethod
    def fit(cls, inputs: Inputs, max_levels: int = 500) -> "TableSchema":
        if isinstance(inputs, Table):
            _check_width(inputs.frame.shape[1], MAX_SPARSE_COLUMNS if inputs.is_sparse else MAX_COLUMNS)
            if inputs.is_sparse:
                gaps = set(_matrix_gaps(inputs.sparse_values()))
                columns: list[Column] = [Number(n, has_gaps=i in gaps) for i, n in enumerate(inputs.frame)]
                return cls(columns, named=True)
            table = replace(inputs, max_levels=max_levels)
            schema = cls([detect_column(table, name) for name in table.frame], True, table.decimal)
            if not schema.used:
                found = "; ".join(f"{c.name!r} is {c.note}" for c in schema.columns[:8]) or "it has none"
                raise InputError(f"{inputs.name} has no column to learn from: {found}")
            return schema
        assert not isinstance(inputs, ImageFiles)
        matrix = inputs.input(0)[None] if isinstance(inputs, DatasetItems) else inputs
        _check_width(matrix.shape[1], MAX_SPARSE_COLUMNS if sparse.issparse(matrix) else MAX_COLUMNS)
        gaps = set(_matrix_gaps(matrix))
        columns = [Number(f"x{i}", has_gaps=i in gaps) for i in range(matrix.shape[1])]
        return cls(columns, named=False)

    @cached_property
    def used(self) -> list[Column]:
        """The columns that the network learns from."""
        return [column for column in self.columns if column.fields]

    @cached_property
    def fields(self) -> list[Any]:
        """The `Number` or `Category` at each place of an encoded row."""
        every = [field for column in self.used for field in column.fields]
        return sorted(every, key=lambda field: isinstance(field, Category))

    @cached_property
    def all_numbers(self) -> bool:
        """Whether a matrix of the table's columns is an encoded row as it stands."""
        return all(type(column) is Number for column in self.columns)

    @property
    def layout(self) -> tuple[int, list[int], list[int]]:
        """How many numbers a row has, which of them had gaps in training, and each category's size."""
        numbers = [field for field in self.fields if isinstance(field, Number)]
        gaps = [i for i, field in enumerate(numbers) if field.has_gaps]
        return len(numbers), gaps, [len(field.levels) for field in self.fields[len(numbers) :]]

    def to_json(self) -> dict[str, Any]:
        return {"columns": [c.to_json() for c in self.columns], "named": self.named, "decimal": self.decimal}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(
            [column_from_json(column) for column in saved["columns"]], saved["named"], saved["decimal"]
        )

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        if missing is None:
            rows = self.encode(inputs, counted := Missing())
            warn_of(counted)
            return rows
        if isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim != 2):
            raise InputError(f"the model was trained on rows of {len(self.columns)} columns, not on images")
        if isinstance(inputs, DatasetItems):
            return Rows(len(inputs), lambda rows: self._items(inputs[rows]), on_disk=True)
        if isinstance(inputs, Table):
            return self._table(inputs, missing)
        self._check_matrix_width(inputs.shape[1])
        if not self.all_numbers:
            dense = inputs.toarray() if isinstance(inputs, sparse.csr_array) else inputs
            return self._table(Table(pd.DataFrame(dense, columns=[c.name for c in self.columns])), missing)
        return _matrix_rows(inputs, missing)

    def summary(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for column in self.columns:
            groups.setdefault(column.describe(), []).append(column.name)
        lines = [f"{how}: {listing(names, 30 if how != 'number' else 10)}" for how, names in groups.items()]
        return lines if self.named else []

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
        check_finite(batch, lambda row: f"item {items.indices[row]}")
        return batch

    def _table(self, table: Table, missing: Missing) -> Rows:
        used, names = self.used, self._match(table)
        if self.decimal and not table.decimal and table.usual != self.decimal:
            # A DataFrame's few rows are read as in training. A file may come from another locale: ask.
            from_text_file = table.unit == "line"
            table = replace(table, usual=None if from_text_file or table.usual else self.decimal)
        if table.is_sparse and all(type(column) is Number for column in used):
            return _matrix_rows(table.sparse_values(names), missing)
        encoded = np.empty((len(table), len(self.fields)), np.float32)
        place = {field.name: i for i, field in enumerate(self.fields)}
        for column, name in zip(used, names, strict=True):
            for field, values in zip(column.fields, column.encode(table, name, missing), strict=True):
                encoded[:, place[field.name]] = values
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


def _matrix_gaps(matrix: Any) -> list[int]:
    if sparse.issparse(matrix):
        return np.unique(matrix.indices[np.isnan(matrix.data)]).tolist()
    return np.flatnonzero(np.isnan(matrix.min(0))).tolist()


def _matrix_rows(matrix: Any, missing: Missing) -> Rows:
    if not sparse.issparse(matrix):
        missing["empty", ""] += check_finite(matrix, "row {}".format)
        return Rows.of(matrix)
    missing["empty", ""] += check_finite(
        matrix.data[:, None], lambda at: f"row {np.searchsorted(matrix.indptr, at, side='right') - 1}"
    )
    return Rows(matrix.shape[0], lambda rows: matrix[rows].toarray())


def _check_width(width: int, limit: int) -> None:
    if width > limit:
        raise InputError(
            f"the data has {width:,} columns, and the limit is {limit:,}: select or project them first"
        )
