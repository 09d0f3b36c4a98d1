"""Finds numbers in the wrong unit by their orders of magnitude.

A range cannot do that. A number that is divided by 1,000 lands near 0, which is within or near most ranges.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.privacy import LEAST_ROWS, power_of_two_above
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.inference.sized import SizedByData

_TAIL_ROWS = 10
"""This many of a column's smallest magnitudes show whether still smaller ones are to be expected."""
_ROOM_BELOW = 5
"""A new magnitude may be at least this many times smaller than the smallest in training."""
_LEAST_SPREAD = 0.5
"""No column counts for more than one whose log magnitudes have this standard deviation."""
_LEAST_SHIFT = math.log(10)
"""A row may always be this far from the usual magnitudes, on average over its numbers."""
_TAIL_SHARE = 0.002
"""At each end, at most this share of the training rows lies beyond the limits of the shift."""


class Magnitudes(SizedByData):
    """The sizes that a table's numbers had in training. Zeros and empty cells have no size."""

    smallest: Tensor
    """[numbers]. A number between this and 0 is far too small for its column."""
    centres: Tensor
    weights: Tensor
    """[numbers] each: the mean of a column's log magnitudes, and the column's weight in a row's shift."""
    shift_limits: Tensor
    """[2], the lowest and the highest shift of a usual row. It is empty until it is fitted."""
    offsets: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        numbers = schema.fields[: schema.layout.num_numbers] if isinstance(schema, TableSchema) else []
        self.has_unit = np.array([field.kind == "number" for field in numbers], bool)
        offsets = torch.tensor([field.offset for field in numbers], dtype=torch.float32)
        self.register_buffer("offsets", offsets, persistent=False)
        for name in ("smallest", "centres", "weights"):
            self.register_buffer(name, torch.zeros(len(numbers)))
        self.register_buffer("shift_limits", torch.zeros(0))

    @property
    def is_fitted(self) -> bool:
        return len(self.shift_limits) > 0

    def fit(self, rows: Rows) -> None:
        """Learns from encoded training rows."""
        if not len(self.offsets):
            return
        sample = rows.take(subsample_evenly(np.arange(len(rows)), rows.sample_size))
        sample = sample.to(self.offsets.device)
        numbers = self._numbers(sample).cpu().numpy()
        magnitudes = np.ma.masked_equal(np.abs(np.nan_to_num(numbers), dtype=float), 0)

        ordered = np.sort(np.ma.filled(magnitudes, np.inf), axis=0)
        changes_sign = (numbers < 0).any(0) & (numbers > 0).any(0)
        if len(ordered) >= _TAIL_ROWS:
            self.set_smallest(np.where(changes_sign, 0, ordered[0]), ordered[_TAIL_ROWS - 1])

        logs = np.ma.log(magnitudes)
        spreads = logs.std(0).filled(0)
        # A flag or a constant has one magnitude, and keeps it when the measurements change their unit.
        counts = self.has_unit & (spreads > 1e-6) & (logs.count(0) >= LEAST_ROWS)
        self.centres = self.centres.new_tensor(logs.mean(0).filled(0) * counts)
        self.weights = self.weights.new_tensor(counts / (spreads**2 + _LEAST_SPREAD**2))
        low, high = np.quantile(self._shifts(sample).cpu().numpy(), [_TAIL_SHARE, 1 - _TAIL_SHARE])
        # With the margin, a repeat of a training row does not lie on a limit.
        limits = [min(low - 0.05, -_LEAST_SHIFT), max(high + 0.05, _LEAST_SHIFT)]
        self.shift_limits = self.shift_limits.new_tensor(limits)

    def set_smallest(self, lowest: np.ndarray, end_of_tail: np.ndarray) -> None:
        """Sets `smallest` from each column's lowest magnitude and a slightly higher one, [numbers] each.

        The further apart those two are, the more the column's values thin out toward 0.
        """
        # Among hundreds of columns of measurements, one is often a little smaller than ever before.
        room = np.where(lowest == end_of_tail, _ROOM_BELOW, max(_ROOM_BELOW, len(lowest) / 10))
        with np.errstate(invalid="ignore", divide="ignore"):
            limits = lowest * (lowest / end_of_tail) ** 2 / room
        limits = np.where(self.has_unit & (limits > 0), limits, 0)
        self.smallest = self.smallest.new_tensor(power_of_two_above(limits) / 2)

    def are_too_small(self, batch: Tensor) -> Tensor:
        """[B, numbers] booleans for encoded rows."""
        magnitudes = self._numbers(batch).abs()
        return (magnitudes > 0) & (magnitudes < self.smallest)

    def are_shifted(self, batch: Tensor) -> Tensor:
        """[B] booleans that mark the rows whose numbers are far too large together, or far too small."""
        shifts = self._shifts(batch)
        return (shifts < self.shift_limits[0]) | (shifts > self.shift_limits[1])

    def _numbers(self, batch: Tensor) -> Tensor:
        return batch[:, : len(self.offsets)] + self.offsets

    def _shifts(self, batch: Tensor) -> Tensor:
        """[B], the weighted mean of how much larger than usual a row's numbers are, as a logarithm."""
        magnitudes = self._numbers(batch).abs()
        has_size = magnitudes > 0
        excess = (magnitudes.where(has_size, 1.0).log() - self.centres) * has_size
        return excess @ self.weights / (has_size.float() @ self.weights).clamp(min=1e-9)
