"""What a table's columns usually hold, to name those that have moved or are unusual."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.inference.sized import SizedByData

MAX_FIELDS = 2000
RARE = 0.005
_QUANTILES = (RARE, *(step / 10 for step in range(1, 10)), 1 - RARE)


class Profile(SizedByData):
    """It is empty for images, for very wide tables, and if the run did not save it."""

    marks: Tensor
    """[fields, 11]: a number's quantiles, or a category's commonest codes."""
    shares: Tensor
    """[fields, 12]: the share of rows up to each quantile or with each code, and the share that is empty."""
    rare: Tensor
    """[n, 2]: the field and the code of each rare category."""
    rows: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        fields = schema.fields if isinstance(schema, TableSchema) and len(schema.fields) <= MAX_FIELDS else []
        self.names = [field.name for field in fields]
        self.levels = [len(getattr(field, "levels", ())) for field in fields]
        self.is_number = np.array([field.kind != "category" for field in fields], bool)
        self.is_calendar = np.array([field.kind == "calendar" for field in fields], bool)
        for name in ("marks", "shares", "rare"):
            self.register_buffer(name, torch.zeros(0, 0))
        self.register_buffer("rows", torch.tensor(0))

    def fit(self, sample: Tensor) -> None:
        """From encoded rows [N, fields]."""
        if not self.names:
            return
        sample = torch.from_numpy(self._cells(sample.numpy()))
        marks = np.full((len(self.names), len(_QUANTILES)), -1, np.float32)
        for own, column, is_number in zip(marks, sample.numpy().T, self.is_number, strict=True):
            if len(present := column[~np.isnan(column)]) and is_number:
                own[:] = np.quantile(present, _QUANTILES, method="inverted_cdf")
            elif not is_number:
                own[:] = (-np.bincount(present.astype(int), minlength=len(own))).argsort(kind="stable")[
                    : len(own)
                ]
        rare = [
            (j, code)
            for j, levels in enumerate(self.levels)
            if levels
            for code in np.flatnonzero(
                np.bincount(sample[:, j].nan_to_num(levels).long(), minlength=levels)[:levels]
                < RARE * len(sample)
            )
        ]
        self.rare = torch.tensor(rare, dtype=torch.float32, device=self.rows.device).view(-1, 2)
        self.marks = torch.from_numpy(marks).to(self.rows.device)
        self.shares = torch.from_numpy(self.shares_in(Rows.of(sample.numpy()))).to(self.marks)
        self.rows.fill_(len(sample))

    def shares_in(self, rows: Rows) -> np.ndarray:
        return self.counts_in(rows) / len(rows)

    def counts_in(self, rows: Rows) -> np.ndarray:
        """[fields, 12], the numbers of rows behind `shares`."""
        return np.sum([self._hits(batch.numpy()).sum(0) for batch in rows.batches(1024)], 0)

    def _cells(self, x: np.ndarray) -> np.ndarray:
        """The fields of encoded rows. A new category counts as empty."""
        cells = x[:, : len(self.names)]
        return np.where(~self.is_number & (cells == NEW_CATEGORY), np.float32("nan"), cells)

    def _hits(self, x: np.ndarray) -> np.ndarray:
        cells, marks = self._cells(x)[..., None], self.marks.cpu().numpy()
        return np.concatenate(
            [np.where(self.is_number[:, None], cells <= marks, cells == marks), np.isnan(cells)], -1
        )

    def unusual(self, x: Tensor, most: int = 3) -> list[list[str]]:
        """For each encoded row, the columns whose value is rarer than 1 in 200, the most extreme first."""
        if not len(self.marks):
            return [[] for _ in x]
        cells, marks, shares = (
            self._cells(x.numpy()),
            self.marks.cpu().numpy(),
            self.shares.cpu().numpy(),
        )
        (low, high), (fields, codes) = marks[:, [0, -1]].T, self.rare.cpu().numpy().T
        oddness = np.fmax(low - cells, cells - high) / np.maximum(high - low, 1e-9)
        for j in np.flatnonzero(~self.is_number):
            oddness[:, j] = np.isin(cells[:, j], codes[fields == j])
        oddness = np.where(np.isnan(cells), shares[:, -1] < RARE, oddness)
        ranked = np.argsort(-oddness, 1, kind="stable")[:, :most]
        return [[self.names[j] for j in row if own[j] > 0] for row, own in zip(ranked, oddness, strict=True)]
