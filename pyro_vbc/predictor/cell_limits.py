"""What a table's cells held in training, so that a row with a cell of a new kind is never automated."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.privacy import power_of_two_above
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.predictor.magnitudes import Magnitudes

NO_FAULT = -1
OTHER_UNIT = -2
"""The code of a row in which no single cell is at fault, but the sizes of all numbers together are."""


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
        self.magnitudes = Magnitudes(schema)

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
            allowed[:, Fault.EMPTY] |= self._empty(batch).any(0).numpy()
        allowed[:fields, Fault.NEW_CATEGORY] = lowest == NEW_CATEGORY
        self.set_to(lowest, highest, allowed, mostly_zero)
        self.magnitudes.fit(rows)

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
        # The limits are rounded outward, or they would give away the lowest and the highest value.
        step = np.where(has_limits, power_of_two_above(width) / 16, 1)
        self.low = self.low.new_tensor(
            np.where(has_limits, np.floor((lowest - width) / step) * step, -np.inf)
        )
        self.high = self.high.new_tensor(
            np.where(has_limits, np.ceil((highest + width) / step) * step, np.inf)
        )
        self.allowed = self.allowed.new_tensor(allowed)

    @property
    def is_fitted(self) -> bool:
        return len(self.allowed) > 0

    def faults(self, rows: Rows) -> np.ndarray:
        """[N]: a code for each encoded row's first faulty cell, which `describe` reads, or NO_FAULT."""
        if not self.is_fitted or not len(rows):
            return np.full(len(rows), NO_FAULT)
        return np.concatenate([self(batch.to(self.low.device)).cpu().numpy() for batch in rows.in_batches()])

    def describe(self, code: int) -> str:
        """The reason to show for a code from `faults`."""
        if code == OTHER_UNIT:
            return "its numbers are far larger or smaller than in training, as if in another unit"
        place, fault = divmod(code, len(Fault))
        names = [*self._table.field_columns, *(column.name for column in self._table.texts)]
        return _WORDING[Fault(fault)].format(f"the column {names[place]!r}")

    @property
    def _table(self) -> TableSchema:
        assert isinstance(self.schema, TableSchema)
        return self.schema

    def forward(self, batch: Tensor) -> Tensor:
        """The `faults` [B] of a batch of encoded rows."""
        num_numbers = self._table.layout.num_numbers
        numbers, categories = batch[:, :num_numbers], batch[:, num_numbers : len(self.low)]
        is_far = (numbers < self.low[:num_numbers]) | (numbers > self.high[:num_numbers])
        # Each fault's marks, and the place of the first cell that can have it.
        marks = {
            Fault.EMPTY: (self._empty(batch), 0),
            Fault.NEW_CATEGORY: (categories == NEW_CATEGORY, num_numbers),
            Fault.FAR_OUTSIDE: (is_far | self.magnitudes.are_too_small(batch), 0),
        }
        no_code = self.allowed.numel()
        first = torch.full_like(batch[:, 0], no_code, dtype=torch.int64)
        for fault, (is_present, start) in marks.items():
            if is_present.shape[1]:
                places = torch.arange(start, start + is_present.shape[1], device=batch.device)
                is_faulty = is_present & ~self.allowed[places, fault]
                first = first.minimum(torch.where(is_faulty, places * len(Fault) + fault, no_code).amin(1))
        codes = first.where(first < no_code, NO_FAULT)
        if self.magnitudes.is_fitted:
            codes = codes.where((codes != NO_FAULT) | ~self.magnitudes.are_shifted(batch), OTHER_UNIT)
        return codes

    def _empty(self, batch: Tensor) -> Tensor:
        """[B, fields + texts] booleans that mark the empty cells."""
        start = len(self._table.fields)
        columns = [batch[:, :start].isnan()]
        for text in self._table.texts:
            differences = batch[:, start : start + text.slots] != batch.new_tensor(text.blank)
            columns.append(differences.sum(1, keepdim=True) == 0)
            start += text.slots
        return torch.cat(columns, 1)
