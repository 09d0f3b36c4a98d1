"""Tables and feature matrices -> rows of numbers and category codes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from torch import Tensor

from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Missing, Schema, warn_of
from pyro_vbc.data.tables.cells import alike_names, name_key
from pyro_vbc.data.tables.columns import column_from_json, detect_column
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY, Category
from pyro_vbc.data.tables.columns.date import CalendarPart
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.columns.number import Number, check_finite, offset_of
from pyro_vbc.data.tables.columns.text import Text
from pyro_vbc.data.tables.numbers import with_shown_mark
from pyro_vbc.data.tables.overrides import check_width, with_kinds
from pyro_vbc.errors import InputError, listing, warn

TextReader = Callable[[Table, str], Column | None]
_FEW_CELLS = 512
"""Up to this many cells are quicker one by one, because each pandas call on a column has a fixed cost."""


@dataclass(frozen=True)
class TableSchema(Schema):
    """An encoded row holds the numbers, the category codes and the texts' slots. NaN is an empty cell."""

    kind = "table"

    columns: list[Column]
    named: bool
    """False for a bare matrix, whose columns match by position."""
    decimal: str | None = None
    """The decimal mark that the training table showed, if it held numbers as text."""

    @classmethod
    def fit(
        cls, inputs: Inputs, max_levels: int = 500, may_shift: bool = True, read_text: TextReader = Ngrams.fit
    ) -> "TableSchema":
        """Without `may_shift`, numbers reach the network as they are, whatever float32 loses of them."""
        assert not isinstance(inputs, ImageFiles)
        check_width(inputs)
        if isinstance(inputs, Table) and not (inputs.is_sparse or inputs.is_matrix):
            schema = cls._of_table(replace(with_kinds(inputs), max_levels=max_levels), read_text)
        else:
            schema = cls(_matrix_columns(inputs), isinstance(inputs, Table) and inputs.named)
        if may_shift:
            return schema
        return replace(
            schema, columns=[replace(c, offset=0.0) if isinstance(c, Number) else c for c in schema.columns]
        )

    @classmethod
    def _of_table(cls, table: Table, read_text: TextReader) -> "TableSchema":
        columns = [detect_column(table, name).fitted(table) for name in table.frame]
        columns = [(isinstance(c, Text) and read_text(table, c.name)) or c for c in columns]
        if not any(column.learnt for column in columns):
            found = "; ".join(f"{c.name!r} is {c.note}" for c in columns[:8]) or "it has none"
            raise InputError(f"{table.name} has no column to learn from: {found}")
        for column in columns:
            if isinstance(column, Category) and (alike := alike_names(column.levels)):
                warn(
                    f"the categories {listing(alike)} of column {column.name!r} differ only in case or "
                    "spacing, and are kept apart: if they mean the same, spell them alike"
                )
        return cls(columns, table.named, table.decimal or table.shown)

    @cached_property
    def used(self) -> list[Column]:
        """The columns that the network learns from."""
        return [column for column in self.columns if column.learnt]

    @cached_property
    def texts(self) -> list[Text]:
        return [column for column in self.used if isinstance(column, Text)]

    @property
    def only_text(self) -> str:
        return self.texts[0].name if len(self.texts) == len(self.used) == 1 else ""

    @cached_property
    def fields(self) -> list[Any]:
        """The `Number` or `Category` at each place of an encoded row."""
        every = [field for column in self.used for field in column.fields]
        return sorted(every, key=lambda field: isinstance(field, Category))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {field.name: i for i, field in enumerate(self.fields)}

    @cached_property
    def all_numbers(self) -> bool:
        """Whether a matrix of the table's columns is an encoded row as it stands."""
        return all(type(column) is Number for column in self.columns)

    @cached_property
    def offsets(self) -> np.ndarray:
        """What is taken off each field."""
        return np.array([getattr(field, "offset", 0.0) for field in self.fields] + [0.0] * self.slots)

    @cached_property
    def date_bounds(self) -> dict[int, list[float]]:
        """The places of the calendar parts that are held within their training range, with that range."""
        parts = {place: field for place, field in enumerate(self.fields) if isinstance(field, CalendarPart)}
        return {place: part.bounds for place, part in parts.items() if part.bounds}

    @cached_property
    def field_columns(self) -> list[str]:
        """The name of the table's column behind each field."""
        owners = {field.name: column.name for column in self.used for field in column.fields}
        return [owners[field.name] for field in self.fields]

    @property
    def slots(self) -> int:
        return sum(column.slots for column in self.texts)

    @cached_property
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
            return self._table(Table.of_matrix(dense), missing)
        return self._matrix(inputs, missing)

    def without_new_categories(self, batch: np.ndarray) -> np.ndarray:
        """Encoded rows with NaN in place of each new category, which is how the network reads one."""
        numbers, _, levels = self.layout
        if not levels:
            return batch
        batch = batch.copy()
        codes = batch[:, numbers : numbers + len(levels)]
        codes[codes == NEW_CATEGORY] = np.nan
        return batch

    def digest(self, rows: Rows, y: Tensor) -> str:
        return Rows(len(rows), lambda some: self.without_new_categories(rows.fetch(some))).digest(y)

    def summary(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for column in self.columns:
            groups.setdefault(column.describe(), []).append(column.name)
        lines = [f"{how}: {listing(names, 30 if how != 'number' else 10)}" for how, names in groups.items()]
        lines += ["numbers have a decimal comma"] * (self.decimal == ",")
        if any(column.left_out_by_guess for column in self.columns):
            lines.append("--numeric, --categorical and --text overrule how a column is read")
        return lines if self.named or not self.all_numbers else []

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
        return batch - self.offsets if self.offsets.any() else batch

    def _matrix(self, matrix: Any, missing: Missing) -> Rows:
        if sparse.issparse(matrix):
            gaps = check_finite(
                matrix.data[:, None], lambda at: f"row {np.searchsorted(matrix.indptr, at, side='right') - 1}"
            )
            rows = Rows(matrix.shape[0], lambda rows: matrix[rows].toarray())
        else:
            gaps, rows = check_finite(matrix, "row {}".format), Rows.of(matrix)
        if gaps:
            counts = _gap_counts(matrix)
            missing.update({("empty", self.used[i].name): int(counts[i]) for i in counts.nonzero()[0]})
        return Rows(len(rows), lambda some: rows.fetch(some) - self.offsets) if self.offsets.any() else rows

    def _table(self, table: Table, missing: Missing) -> Rows:
        used, names = self.used, self.match(table)
        if (
            0 < len(table) * len(table.frame.columns) <= _FEW_CELLS
            and (few := self._cell_by_cell(table, names, missing)) is not None
        ):
            return Rows.of(few)
        table = replace(table, frame=table.frame[names], trained=self.decimal)
        if all(type(column) is Number for column in used):
            if table.is_sparse:
                return self._matrix(table.sparse_values(), missing)
            if table.is_matrix:
                return self._matrix(table.frame.to_numpy(float, na_value=np.nan), missing)
        pairs = list(zip(used, names, strict=True))
        table = with_shown_mark(table, [n for c, n in pairs if isinstance(c, Number)])
        encoded = np.full((len(table), len(self.fields)), np.nan, np.float32)
        for column, name in pairs:
            for field, values in zip(column.fields, column.encode(table, name, missing), strict=True):
                encoded[:, self._places[field.name]] = values
        if not self.texts:
            return Rows.of(encoded)
        texts = [column.encode_slots(table, name) for column, name in pairs if isinstance(column, Text)]
        return Rows(len(table), lambda rows: np.hstack([encoded[rows], *(t[rows].toarray() for t in texts)]))

    def _cell_by_cell(self, table: Table, names: list[Any], missing: Missing) -> np.ndarray | None:
        """The encoded rows, or None if any cell needs its whole column to be understood."""
        frame = table.frame
        cells = frame.iloc[0].to_numpy(object)[:, None] if len(frame) == 1 else frame.to_numpy(object).T
        given = dict(zip(table.column_names, cells.tolist(), strict=True))
        fields: list[Any] = [None] * len(self.fields)
        for column, name in zip(self.used, names, strict=True):
            if None in (values := list(map(column.encode_cell, given[name]))):
                return None
            fields[self._places[column.name]] = values
        encoded = np.array(fields, np.float32)
        if (empty := np.isnan(encoded)).any():
            missing.update({("empty", c.name): int(empty[self._places[c.name]].sum()) for c in self.used})
        return encoded.T.copy()

    def match(self, table: Table) -> list[Any]:
        """The table's name for each used column."""
        given, trained = table.column_names, {column.name for column in self.columns}
        if trained.issubset(given):
            return [column.name for column in self.used]
        numbered = not self.named and not table.named and not self.columns[0].name.startswith("x")
        by_name = numbered and given not in (Table.positions(len(given)), list(map(str, range(len(given)))))
        if not (self.named and table.named) and not by_name:
            self._check_matrix_width(len(given))
            if set(given) == set(positions := list(map(str, range(len(given))))) and given != positions:
                warn(
                    "the columns are numbered out of order, and the model was trained on a bare matrix: "
                    "they match by position"
                )
            return [name for name, column in zip(given, self.columns, strict=True) if column.learnt]
        loose, exact, names = {name_key(name): name for name in given}, set(given), []
        for column in self.used:
            near = loose.get(name_key(column.name))
            # A name that is another trained column's own must not stand in for this one.
            names.append(column.name if column.name in exact else None if near in trained else near)
        if missing := [column.name for column, name in zip(self.used, names, strict=True) if name is None]:
            raise InputError(f"{table.name} lacks the columns {listing(missing)}; it has {listing(given)}")
        return names


def _matrix_columns(inputs: Any) -> list[Column]:
    """Every column is a number, with no guess made."""
    if isinstance(inputs, Table):
        matrix = inputs.sparse_values() if inputs.is_sparse else inputs.frame.to_numpy(float, na_value=np.nan)
    elif isinstance(inputs, DatasetItems):
        matrix = np.stack([inputs.input(i) for i in subsample_evenly(np.arange(len(inputs)), 64)])
    else:
        matrix = inputs
    names = list(inputs.frame) if isinstance(inputs, Table) else Table.positions(matrix.shape[1])
    gaps, offsets = _gap_counts(matrix), np.zeros(len(names))
    if matrix.dtype.itemsize > 2 and matrix.dtype != np.float32:
        some: Any = matrix[subsample_evenly(np.arange(matrix.shape[0]), 500)]
        if sparse.issparse(some):
            mostly_there = np.bincount(some.indices, minlength=len(names)) > some.shape[0] / 2
            places, some = np.flatnonzero(mostly_there), some[:, mostly_there].toarray()
        else:
            places = np.arange(len(names))
        offsets[places] = [offset_of(column) for column in some.T]
    return [
        Number(n, "", bool(gap), offset) for n, gap, offset in zip(names, gaps, offsets.tolist(), strict=True)
    ]


def _gap_counts(matrix: Any) -> np.ndarray:
    if sparse.issparse(matrix):
        return np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=matrix.shape[1])
    counts, gapped = np.zeros(matrix.shape[1], int), np.isnan(matrix.min(0))
    counts[gapped] = np.isnan(matrix[:, gapped]).sum(0)
    return counts
