"""What a table's cells held in training, so that a row with a cell of a new kind is never automated."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.inference.sized import SizedByData

NO_FAULT = -1


class Fault(IntEnum):
    EMPTY = 0
    NEW_CATEGORY = 1
    FAR_OUTSIDE = 2


_WORDING = {
    Fault.EMPTY: "{} is empty, and never was in training",
    Fault.NEW_CATEGORY: "{} holds a category that training never had",
    Fault.FAR_OUTSIDE: "{} is far outside its training range",
}


class CellLimits(SizedByData):
    """What a new row may hold in each field of a table, and then in each text. Images have no limits."""

    low: Tensor
    high: Tensor
    """[fields] each. A number beyond them is far outside the training range."""
    allowed: Tensor
    """[fields + texts, 3] booleans: whether training had each `Fault`. It is empty until it is fitted."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.register_buffer("low", torch.zeros(0))
        self.register_buffer("high", torch.zeros(0))
        self.register_buffer("allowed", torch.zeros(0, len(Fault), dtype=torch.bool))

    def fit(self, rows: Rows, mostly_zero: bool = False) -> None:
        """Learns the limits from all encoded training rows.

        In a matrix that is `mostly_zero`, such as word counts, a column has too few values to show its range.
        """
        if not isinstance(self.schema, TableSchema):
            return
        fields = len(self.schema.fields)
        lowest, highest = np.full((2, fields), np.nan, np.float32)
        allowed = np.zeros((fields + len(self.schema.texts), len(Fault)), bool)
        for batch in rows.in_batches():
            values = batch.numpy()
            lowest = np.fmin(lowest, np.fmin.reduce(values[:, :fields]))
            highest = np.fmax(highest, np.fmax.reduce(values[:, :fields]))
            allowed[:, Fault.EMPTY] |= self._empty(values).any(0)
        allowed[:fields, Fault.NEW_CATEGORY] = lowest == NEW_CATEGORY
        self.set_to(lowest, highest, allowed, mostly_zero)

    def set_to(
        self, lowest: np.ndarray, highest: np.ndarray, allowed: np.ndarray, mostly_zero: bool = False
    ) -> None:
        """Sets the limits from each field's training range, which `lowest` and `highest` [fields] give.

        A number is far outside if it lies beyond the range by more than the width of the range.
        """
        lowest, highest = lowest.astype(float), highest.astype(float)
        width = np.nan_to_num(highest - lowest)
        if mostly_zero:
            width[:] = width.max()
        # Nothing is learnt from a constant, and a date is expected to move on.
        is_number = np.array([field.kind == "number" for field in self._table.fields], bool)
        has_limits = (width > 0) & is_number
        self.low = self.low.new_tensor(np.where(has_limits, lowest - width, -np.inf))
        self.high = self.high.new_tensor(np.where(has_limits, highest + width, np.inf))
        self.allowed = self.allowed.new_tensor(allowed)

    @property
    def is_fitted(self) -> bool:
        return len(self.allowed) > 0

    def faults(self, rows: Rows) -> np.ndarray:
        """[N]: a code for each encoded row's first faulty cell, which `describe` reads, or NO_FAULT."""
        if not self.is_fitted or not len(rows):
            return np.full(len(rows), NO_FAULT)
        return np.concatenate([self._first_faults(batch.numpy()) for batch in rows.in_batches()])

    def describe(self, code: int) -> str:
        """The reason to show for a code from `faults`."""
        place, fault = divmod(code, len(Fault))
        names = [*self._table.field_columns, *(column.name for column in self._table.texts)]
        return _WORDING[Fault(fault)].format(f"the column {names[place]!r}")

    @property
    def _table(self) -> TableSchema:
        assert isinstance(self.schema, TableSchema)
        return self.schema

    def _first_faults(self, batch: np.ndarray) -> np.ndarray:
        numbers = self._table.layout.num_numbers
        fields = len(self.low)
        low, high = self.low.cpu().numpy(), self.high.cpu().numpy()
        present = np.zeros((len(batch), *self.allowed.shape), bool)
        present[:, :, Fault.EMPTY] = self._empty(batch)
        present[:, numbers:fields, Fault.NEW_CATEGORY] = batch[:, numbers:fields] == NEW_CATEGORY
        present[:, :fields, Fault.FAR_OUTSIDE] = (batch[:, :fields] < low) | (batch[:, :fields] > high)
        faulty = (present & ~self.allowed.cpu().numpy()).reshape(len(batch), -1)
        return np.where(faulty.any(1), faulty.argmax(1), NO_FAULT)

    def _empty(self, batch: np.ndarray) -> np.ndarray:
        """[B, fields + texts] booleans that mark the empty cells."""
        start = len(self._table.fields)
        columns = [np.isnan(batch[:, :start])]
        for text in self._table.texts:
            columns.append((batch[:, start : start + text.slots] == text.blank).all(1, keepdims=True))
            start += text.slots
        return np.hstack(columns)
