"""Encodes tables and feature matrices as rows of numbers and category codes."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from pyro_vbc.data import privacy
from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Missing, Schema, warn_of_missing_cells
from pyro_vbc.data.subgroups import Subgroups
from pyro_vbc.data.tables.cells import name_key, near_duplicate_names
from pyro_vbc.data.tables.columns import column_from_json, detect_column
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY, Category
from pyro_vbc.data.tables.columns.date import CalendarPart
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.columns.number import Number, check_finite, offset_of
from pyro_vbc.data.tables.columns.text import Text
from pyro_vbc.data.tables.overrides import check_width, column_by_name_or_position, with_column_types
from pyro_vbc.errors import InputError, listing, warn

TextReader = Callable[[Table, str], Column | None]
_FEW_CELLS = 512
"""Tables of up to this many cells are encoded cell by cell, because each pandas call has a fixed cost."""


class RowLayout(NamedTuple):
    """The numbers and category codes at the start of an encoded row."""

    num_numbers: int
    numbers_with_gaps: list[int]
    """The positions of the numbers that had empty cells in training."""
    category_sizes: list[int]
    """The number of categories of each categorical field."""


@dataclass(frozen=True)
class TableSchema(Schema):
    """How a table is encoded.

    An encoded row holds the numbers, then the category codes, then the slots of each text column.
    Each number or code is called a field. NaN in a field is an empty cell.
    """

    kind = "table"

    columns: list[Column]
    named: bool
    """False for a bare matrix, whose columns match by position."""
    decimal: str | None = None
    """For the summary: the decimal mark of the training table, if it held numbers as text."""
    subgroups: Subgroups | None = None

    @classmethod
    def fit(
        cls,
        inputs: Inputs,
        max_levels: int = 500,
        may_shift: bool = True,
        read_text: TextReader = Ngrams.fit,
        labels: np.ndarray | None = None,
        units: np.ndarray | None = None,
    ) -> "TableSchema":
        """Detects each column's type from the training rows.

        With `may_shift`, an offset is subtracted from a column whose values float32 could not tell apart.
        `read_text` fits a text column, and returns None if the encoder does not read text.
        The rows' `labels` and `units` show whether a column of strings is an ID.
        """
        assert not isinstance(inputs, ImageFiles)
        check_width(inputs)
        if isinstance(inputs, Table) and not (inputs.is_sparse or inputs.is_matrix):
            table = replace(with_column_types(inputs), max_levels=max_levels)
            columns = [detect_column(table, name, labels, units).fitted(table) for name in table.frame]
            schema = cls._of_columns(table, columns, read_text, units)
        else:
            schema = cls(_matrix_columns(inputs), named=isinstance(inputs, Table) and inputs.named)
        if may_shift:
            return schema
        unshifted = [
            replace(column, offset=0.0) if isinstance(column, Number) else column for column in schema.columns
        ]
        return replace(schema, columns=unshifted)

    @classmethod
    def _of_columns(
        cls, table: Table, columns: list[Column], read_text: TextReader, units: np.ndarray | None
    ) -> "TableSchema":
        for position, column in enumerate(columns):
            if isinstance(column, Text):
                columns[position] = read_text(table, column.name) or column
        if not any(column.learnt for column in columns):
            reasons = "; ".join(f"{column.name!r} is {column.note}" for column in columns[:8])
            advice = "; --text overrules that" if any(column.left_out_by_guess for column in columns) else ""
            raise InputError(f"{table.name} has no column to learn from: {reasons or 'it has none'}{advice}")
        for column in columns:
            alike = near_duplicate_names(column.levels) if isinstance(column, Category) else []
            if alike and table.stated.get(column.name) != "categorical":
                warn(
                    f"the categories {listing(alike)} of column {column.name!r} are spelt almost alike, "
                    "and are kept apart: if they mean the same, spell them alike"
                )
        columns = [column.without_private_values(table, units) for column in columns]
        return cls(columns, table.named, table.decimal or table.common_decimal)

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
        """The `Number` or `Category` at each position of an encoded row."""
        fields = [field for column in self.used for field in column.fields]
        return sorted(fields, key=lambda field: isinstance(field, Category))

    @cached_property
    def _field_positions(self) -> dict[str, int]:
        return {field.name: position for position, field in enumerate(self.fields)}

    @cached_property
    def all_numbers(self) -> bool:
        """Whether every column is a plain number, so that a matrix can be encoded without parsing."""
        return all(type(column) is Number for column in self.columns)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The offset that is subtracted at each position of an encoded row."""
        return np.array([getattr(field, "offset", 0.0) for field in self.fields] + [0.0] * self.slots)

    @cached_property
    def date_bounds(self) -> dict[int, list[float]]:
        """The training range of each calendar part that is clipped to it, by the part's position."""
        return {
            position: field.bounds
            for position, field in enumerate(self.fields)
            if isinstance(field, CalendarPart) and field.bounds
        }

    @cached_property
    def field_columns(self) -> list[str]:
        """The name of the table's column behind each field."""
        owners = {field.name: column.name for column in self.used for field in column.fields}
        return [owners[field.name] for field in self.fields]

    @property
    def slots(self) -> int:
        """How many values the text columns take at the end of an encoded row."""
        return sum(column.slots for column in self.texts)

    @cached_property
    def layout(self) -> RowLayout:
        numbers = [field for field in self.fields if isinstance(field, Number)]
        categories = self.fields[len(numbers) :]
        return RowLayout(
            num_numbers=len(numbers),
            numbers_with_gaps=[position for position, field in enumerate(numbers) if field.has_gaps],
            category_sizes=[len(field.levels) for field in categories],
        )

    def to_json(self) -> dict[str, Any]:
        columns = [column.to_json() for column in self.columns]
        saved: dict[str, Any] = {"columns": columns, "named": self.named, "decimal": self.decimal}
        if self.subgroups is not None:
            saved["subgroups"] = asdict(self.subgroups)
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        columns = [column_from_json(column) for column in saved["columns"]]
        subgroups = Subgroups(**saved["subgroups"]) if "subgroups" in saved else None
        return cls(columns, saved["named"], saved["decimal"], subgroups)

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        if missing is None:
            missing = Missing()
            rows = self.encode(inputs, missing)
            warn_of_missing_cells(missing)
            return rows
        rows = self._encode_inputs(inputs, missing)
        if self.subgroups is None:
            return rows
        # Only the sets and the error bound need the subgroups, so their columns may be absent.
        cells = self.cells_of(inputs, self.subgroups.columns)
        if cells.shape[1] < len(self.subgroups.columns):
            return rows
        return replace(rows, subgroups=self.subgroups.encode(cells))

    def cells_of(self, inputs: Inputs, names: list[str]) -> pd.DataFrame:
        """The named columns of new inputs, under those names. Any that the inputs lack are left out."""
        if isinstance(inputs, Table) and self._can_match_by_name(inputs):
            given = {name_key(name): name for name in inputs.column_names}
            found = {name: name if name in inputs.frame else given.get(name_key(name)) for name in names}
            return pd.DataFrame({name: inputs.frame[own] for name, own in found.items() if own is not None})
        positions = {column.name: position for position, column in enumerate(self.columns)}
        names = [name for name in names if name in positions]
        chosen = [positions[name] for name in names]
        if isinstance(inputs, Table):
            return inputs.frame.iloc[:, chosen].set_axis(names, axis=1)
        if isinstance(inputs, sparse.csr_array):
            return pd.DataFrame(inputs[:, chosen].toarray(), columns=names)
        return (
            pd.DataFrame(inputs[:, chosen], columns=names)
            if isinstance(inputs, np.ndarray)
            else pd.DataFrame()
        )

    def _encode_inputs(self, inputs: Inputs, missing: Missing) -> Rows:
        if isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim != 2):
            raise InputError(f"the model was trained on rows of {len(self.columns)} columns, not on images")
        if isinstance(inputs, DatasetItems):
            return Rows(len(inputs), lambda rows: self._encode_items(inputs[rows]), on_disk=True)
        if isinstance(inputs, Table):
            return self._encode_table(inputs, missing)
        self._check_matrix_width(inputs.shape[1])
        if not self.all_numbers:
            dense = inputs.toarray() if isinstance(inputs, sparse.csr_array) else inputs
            return self._encode_table(Table.of_matrix(dense), missing)
        return self._encode_matrix(inputs, missing)

    def without_new_categories(self, batch: np.ndarray) -> np.ndarray:
        """Encoded rows [B, D] with NaN for each new category, which the network reads as an empty cell."""
        num_categories = len(self.layout.category_sizes)
        if not num_categories:
            return batch
        batch = batch.copy()
        start = self.layout.num_numbers
        codes = batch[:, start : start + num_categories]
        codes[codes == NEW_CATEGORY] = np.nan
        return batch

    def digest(self, rows: Rows, y: Tensor) -> str:
        return Rows(len(rows), lambda indices: self.without_new_categories(rows.fetch(indices))).digest(y)

    def undated(self, rows: Rows) -> Rows:
        is_date = np.array([isinstance(field, CalendarPart) for field in self.fields] + [False] * self.slots)
        if not is_date.any():
            return rows
        return Rows(len(rows), lambda indices: np.where(is_date, np.float32(-1), rows.fetch(indices)))

    def averaged(self, sample: Tensor, units: np.ndarray | None = None) -> Tensor:
        numbers, others = sample.tensor_split([self.layout.num_numbers], 1)
        return torch.cat([torch.from_numpy(privacy.averaged(numbers.numpy(), units)), others], 1)

    def summary(self) -> list[str]:
        if not self.named and self.all_numbers:
            return []
        names_by_description: dict[str, list[str]] = {}
        for column in self.columns:
            names_by_description.setdefault(column.describe(), []).append(column.name)
        lines = []
        for description, names in names_by_description.items():
            max_names = 10 if description == "number" else 30
            lines.append(f"{description}: {listing(names, max_names)}")
        if self.subgroups is not None:
            lines.append(f"subgroups: {listing(self.subgroups.names, 5)}")
        if self.decimal == ",":
            lines.append("numbers have a decimal comma")
        if any(column.left_out_by_guess for column in self.columns):
            lines.append("--numeric, --categorical and --text overrule how a column is read")
        return lines

    def _check_matrix_width(self, width: int) -> None:
        if width != len(self.columns):
            # This is scikit-learn's wording, which its estimator checks look for.
            raise InputError(
                f"X has {width} features, but VBClassifier is expecting "
                f"{len(self.columns)} features as input."
            )

    def _encode_items(self, items: DatasetItems) -> np.ndarray:
        batch = np.stack([items.input(i) for i in range(len(items))])
        self._check_matrix_width(batch[0].size)
        check_finite(batch, lambda row: f"item {items.indices[row]}")
        return batch - self.offsets if self.offsets.any() else batch

    def _encode_matrix(self, matrix: Any, missing: Missing) -> Rows:
        """Encodes a dense or CSR matrix [N, D] of the used columns, which must all be numbers."""
        if sparse.issparse(matrix):
            num_gaps = check_finite(
                matrix.data[:, None],
                "row {}".format,
                rows_of=lambda entries: np.searchsorted(matrix.indptr, entries, side="right") - 1,
            )
            rows = Rows(matrix.shape[0], lambda indices: matrix[indices].toarray())
        else:
            num_gaps = check_finite(matrix, "row {}".format)
            rows = Rows.of(matrix)
        if num_gaps:
            counts = _gap_counts(matrix)
            missing.update({("empty", self.used[i].name): int(counts[i]) for i in counts.nonzero()[0]})
        if not self.offsets.any():
            return rows
        return Rows(len(rows), lambda indices: rows.fetch(indices) - self.offsets)

    def _encode_table(self, table: Table, missing: Missing) -> Rows:
        names = self.match(table)
        if 0 < len(table) * len(table.frame.columns) <= _FEW_CELLS:
            encoded = self._encode_cell_by_cell(table, names, missing)
            if encoded is not None:
                return Rows.of(encoded)
        table = replace(table, frame=table.frame[names])
        if all(type(column) is Number for column in self.used):
            if table.is_sparse:
                return self._encode_matrix(table.sparse_values(), missing)
            if table.is_matrix:
                return self._encode_matrix(table.frame.to_numpy(float, na_value=np.nan), missing)
        return self._encode_column_by_column(table, names, missing)

    def _encode_column_by_column(self, table: Table, names: list[Any], missing: Missing) -> Rows:
        columns = list(zip(self.used, names, strict=True))
        encoded = np.full((len(table), len(self.fields)), np.nan, np.float32)
        for column, name in columns:
            for field, values in zip(column.fields, column.encode(table, name, missing), strict=True):
                encoded[:, self._field_positions[field.name]] = values
        if not self.texts:
            return Rows.of(encoded)
        texts = [column.encode_slots(table, name) for column, name in columns if isinstance(column, Text)]

        def fetch(indices: np.ndarray | slice) -> np.ndarray:
            return np.hstack([encoded[indices], *(slots[indices].toarray() for slots in texts)])

        return Rows(len(table), fetch)

    def _encode_cell_by_cell(self, table: Table, names: list[Any], missing: Missing) -> np.ndarray | None:
        """The encoded rows [N, D], or None if any cell needs its whole column to be understood."""
        frame = table.frame
        cells = frame.iloc[0].to_numpy(object)[:, None] if len(frame) == 1 else frame.to_numpy(object).T
        cells_by_name = dict(zip(table.column_names, cells.tolist(), strict=True))
        positions = self._field_positions
        field_values: list[Any] = [None] * len(self.fields)
        for column, name in zip(self.used, names, strict=True):
            values = list(map(column.encode_cell, cells_by_name[name]))
            if None in values:
                return None
            field_values[positions[column.name]] = values
        encoded = np.array(field_values, np.float32)
        is_empty = np.isnan(encoded)
        if is_empty.any():
            for column in self.used:
                missing["empty", column.name] += int(is_empty[positions[column.name]].sum())
        return encoded.T.copy()

    def match(self, table: Table) -> list[Any]:
        """The table's name for each used column."""
        trained_names = {column.name for column in self.columns}
        if trained_names.issubset(table.column_names):
            return [column.name for column in self.used]
        if self._can_match_by_name(table):
            return self._match_by_name(table, trained_names)
        return self._match_by_position(table.column_names)

    def _can_match_by_name(self, table: Table) -> bool:
        if self.named or table.named:
            return self.named and table.named
        if self.columns[0].name.startswith("x"):  # trained on a bare matrix
            return False
        # Both tables have numbers as column names. Those identify columns, unless they are only positions.
        width = len(table.column_names)
        return table.column_names not in (Table.positions(width), list(map(str, range(width))))

    def _match_by_position(self, given_names: list[Any]) -> list[Any]:
        self._check_matrix_width(len(given_names))
        positions = list(map(str, range(len(given_names))))
        if set(given_names) == set(positions) and given_names != positions:
            warn(
                "the columns are numbered out of order, and the model was trained on a bare matrix: "
                "they match by position"
            )
        return [name for name, column in zip(given_names, self.columns, strict=True) if column.learnt]

    def _match_by_name(self, table: Table, trained_names: set[str]) -> list[Any]:
        """Prefers the exact name, and otherwise ignores case and spacing."""
        exact_names = set(table.column_names)
        names_by_key = {name_key(name): name for name in table.column_names}
        names = []
        absent = []
        for column in self.used:
            similar_name = names_by_key.get(name_key(column.name))
            if column.name in exact_names:
                names.append(column.name)
            # The exact name of another trained column must not stand in for this column.
            elif similar_name is not None and similar_name not in trained_names:
                names.append(similar_name)
            else:
                absent.append(column.name)
        if absent:
            raise InputError(
                f"{table.name} lacks the columns {listing(absent)}; it has {listing(table.column_names)}"
            )
        return names


def with_subgroups(schema: Schema, inputs: Inputs, columns: tuple[str | int, ...]) -> Schema:
    """The schema with the subgroups that these columns have in `inputs`, or with none if none is named."""
    if not columns:
        return replace(schema, subgroups=None) if isinstance(schema, TableSchema) else schema
    if not isinstance(schema, TableSchema) or not isinstance(inputs, Table | np.ndarray):
        raise InputError("subgroups names the columns of a table or a dense matrix")
    table = inputs if isinstance(inputs, Table) else Table.of_matrix(inputs)
    names = list(dict.fromkeys(column_by_name_or_position(table, column) for column in columns))
    return replace(schema, subgroups=Subgroups.fit(table.frame[names]))


def _matrix_columns(inputs: Any) -> list[Column]:
    """The columns of a dense or sparse matrix. Each is a number, and no type is guessed."""
    if isinstance(inputs, Table):
        matrix = inputs.sparse_values() if inputs.is_sparse else inputs.frame.to_numpy(float, na_value=np.nan)
    elif isinstance(inputs, DatasetItems):
        matrix = np.stack([inputs.input(i) for i in subsample_evenly(np.arange(len(inputs)), 64)])
    else:
        matrix = inputs
    names = list(inputs.frame) if isinstance(inputs, Table) else Table.positions(matrix.shape[1])
    return [
        Number(name, has_gaps=bool(num_gaps), offset=offset)
        for name, num_gaps, offset in zip(
            names, _gap_counts(matrix), _matrix_offsets(matrix).tolist(), strict=True
        )
    ]


def _matrix_offsets(matrix: Any) -> np.ndarray:
    """[D], the `offset_of` each column, from a sample of the rows. A mostly zero sparse column gets 0."""
    num_rows, width = matrix.shape[:2]
    offsets = np.zeros(width)
    if matrix.dtype.itemsize <= 2 or matrix.dtype == np.float32:  # float32 holds these values exactly
        return offsets
    sample = matrix[subsample_evenly(np.arange(num_rows), 500)]
    if sparse.issparse(sample):
        is_mostly_filled = np.bincount(sample.indices, minlength=width) > sample.shape[0] / 2
        positions = np.flatnonzero(is_mostly_filled)
        sample = sample[:, is_mostly_filled].toarray()
    else:
        positions = np.arange(width)
    offsets[positions] = [offset_of(column) for column in sample.T]
    return offsets


def _gap_counts(matrix: Any) -> np.ndarray:
    """[D], the number of NaNs in each column."""
    if sparse.issparse(matrix):
        return np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=matrix.shape[1])
    counts = np.zeros(matrix.shape[1], int)
    has_gaps = np.isnan(matrix.min(0))
    counts[has_gaps] = np.isnan(matrix[:, has_gaps]).sum(0)
    return counts
