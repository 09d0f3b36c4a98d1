"""The made-up rows against which an answer is explained. A run stores no training rows."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.inference.sized import SizedByData

BACKGROUND_ROWS = 32
_LEAST_ROWS = 20
"""Classes with fewer rows are summarised together, since their quantiles would come close to a real row."""


class Background(SizedByData):
    """Each class has its share of the rows. Each field of those rows holds that class's quantiles.

    The quantiles are shuffled, each field on its own, so a row here is none of the training rows.
    """

    rows: Tensor
    """[BACKGROUND_ROWS, fields], encoded. It has no rows for images, and if the run did not save any."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.num_fields = len(schema.fields) if isinstance(schema, TableSchema) else None
        self.register_buffer("rows", torch.zeros(0, 0))

    @property
    def is_fitted(self) -> bool:
        return len(self.rows) > 0

    def fit(self, sample: Tensor, strata: Tensor) -> None:
        """Summarises encoded rows [N, D], whose classes or strata are [N]."""
        if self.num_fields is None:
            return
        cells = sample.numpy()[:, : self.num_fields]
        _, stratum_of_row, counts = np.unique(strata.numpy(), return_inverse=True, return_counts=True)
        stratum_of_row = np.where(counts[stratum_of_row] < _LEAST_ROWS, -1, stratum_of_row)
        if (stratum_of_row == -1).sum() < _LEAST_ROWS:
            stratum_of_row[stratum_of_row == -1] = stratum_of_row.max()
        stratum_of_summary = np.sort(stratum_of_row)[_midpoints(len(cells), BACKGROUND_ROWS)]
        rng = np.random.default_rng(0)
        parts = []
        for stratum, num_rows in zip(*np.unique(stratum_of_summary, return_counts=True), strict=True):
            # Sorting codes and NaN as if they were numbers gives each category, and empty cells, their share.
            ordered = np.sort(cells[stratum_of_row == stratum], axis=0)
            parts.append(rng.permuted(ordered[_midpoints(len(ordered), num_rows)], axis=0))
        self.rows = self.rows.new_tensor(np.concatenate(parts))


def _midpoints(length: int, parts: int) -> np.ndarray:
    """The middle position of each of so many equal parts."""
    return ((np.arange(parts) + 0.5) * length / parts).astype(int)
