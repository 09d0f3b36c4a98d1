"""The training distribution of each column of a table. It shows which columns have drifted or are unusual."""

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
    """The profile is empty for images, for very wide tables, and if the run did not save one."""

    marks: Tensor
    """[fields, 11]: a number's quantiles, or a category's commonest codes."""
    shares: Tensor
    """[fields, 12]: the share of rows up to each quantile or with each code, and the share that is empty."""
    rare: Tensor
    """[n, 2]: the field and the code of each rare category."""
    rows: Tensor
    """The number of rows that the profile was fitted to."""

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
        """Learns the profile from encoded rows [N, fields]."""
        if not self.names:
            return
        cells = self._cells(sample.numpy())
        device = self.rows.device
        self.rare = torch.tensor(self._rare_categories(cells), dtype=torch.float32, device=device).view(-1, 2)
        self.marks = torch.from_numpy(self._quantiles_or_commonest(cells)).to(device)
        self.shares = torch.from_numpy(self.counts_in(Rows.of(cells)) / len(cells)).to(self.marks)
        self.rows.fill_(len(cells))

    def _quantiles_or_commonest(self, cells: np.ndarray) -> np.ndarray:
        """[fields, 11], the values of `marks`. A number that is always empty gets -1."""
        width = len(_QUANTILES)
        marks = np.full((len(self.names), width), -1, np.float32)
        for field, column in enumerate(cells.T):
            filled = column[~np.isnan(column)]
            if not self.is_number[field]:
                counts = np.bincount(filled.astype(int), minlength=width)
                marks[field] = (-counts).argsort(kind="stable")[:width]
            elif len(filled):
                marks[field] = np.quantile(filled, _QUANTILES, method="inverted_cdf")
        return marks

    def _rare_categories(self, cells: np.ndarray) -> list[tuple[int, int]]:
        """The field and the code of each category that less than the share RARE of the rows have."""
        rare: list[tuple[int, int]] = []
        for field, levels in enumerate(self.levels):
            if not levels:
                continue
            # Empty cells are counted under one extra code, which is then dropped.
            codes = np.nan_to_num(cells[:, field], nan=levels).astype(int)
            counts = np.bincount(codes, minlength=levels)[:levels]
            rare += [(field, code) for code in np.flatnonzero(counts < RARE * len(cells)).tolist()]
        return rare

    def counts_in(self, rows: Rows) -> np.ndarray:
        """[fields, 12], the numbers of rows behind `shares`."""
        return np.sum([self._hits(batch.numpy()).sum(0) for batch in rows.batches(1024)], 0)

    def _cells(self, x: np.ndarray) -> np.ndarray:
        """The fields of encoded rows. A new category counts as empty."""
        cells = x[:, : len(self.names)]
        return np.where(~self.is_number & (cells == NEW_CATEGORY), np.float32("nan"), cells)

    def _hits(self, x: np.ndarray) -> np.ndarray:
        """[B, fields, 12] booleans: the entries of `shares` toward which each cell counts."""
        cells = self._cells(x)[..., None]
        marks = self.marks.cpu().numpy()
        matches = np.where(self.is_number[:, None], cells <= marks, cells == marks)
        return np.concatenate([matches, np.isnan(cells)], -1)

    def unusual(self, x: Tensor, most: int = 3) -> list[list[str]]:
        """For each encoded row, the columns whose value is rarer than 1 in 200, the most extreme first."""
        if not len(self.marks):
            return [[] for _ in x]
        oddness = self._oddness(self._cells(x.numpy()))
        ranked = np.argsort(-oddness, 1, kind="stable")[:, :most]
        return [
            [self.names[field] for field in fields if row_oddness[field] > 0]
            for fields, row_oddness in zip(ranked, oddness, strict=True)
        ]

    def _oddness(self, cells: np.ndarray) -> np.ndarray:
        """[B, fields], positive for an unusual cell.

        For a number it is the distance beyond the outer quantiles, in units of their range.
        A rare category gets 1, and so does an empty cell in a column that was rarely empty.
        """
        low, high = self.marks.cpu().numpy()[:, [0, -1]].T
        oddness = np.fmax(low - cells, cells - high) / np.maximum(high - low, 1e-9)
        rare_fields, rare_codes = self.rare.cpu().numpy().T
        for field in np.flatnonzero(~self.is_number):
            oddness[:, field] = np.isin(cells[:, field], rare_codes[rare_fields == field])
        rarely_empty = self.shares.cpu().numpy()[:, -1] < RARE
        return np.where(np.isnan(cells), rarely_empty, oddness)
