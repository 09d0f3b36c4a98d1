"""A column whose cells are equally long lists of numbers, such as embeddings."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import NO_NUMBER, as_text
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.number import Number, check_finite
from pyro_vbc.errors import InputError, MalformedRows

_BRACKETS = re.compile(r"(?:array\(|tensor\()?[\[({](.*?)[\])}]\)?", re.DOTALL)
_SAMPLE_CELLS = 50


@dataclass(frozen=True)
class Vector(Column):
    kind = "vector"
    size: int = 0
    has_gaps: bool = False

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        cells = table.frame[name]
        if cells.dtype.kind not in "OU":
            return None
        first_cell = cells.iloc[0]
        if isinstance(first_cell, str) and first_cell[:1].isdigit():  # a quick way out for wide tables
            return None
        vectors = [_numbers(cell) for cell in cells.iloc[:: len(cells) // _SAMPLE_CELLS + 1]]
        if any(vector is None for vector in vectors):
            return None
        filled = [vector for vector in vectors if vector is not None and len(vector)]
        if len(set(map(len, filled))) != 1:
            return None
        # A few pairs such as [18, 25] are intervals, and so categories.
        if len({vector.tobytes() for vector in filled}) <= len(filled) / 4 and len(filled[0]) == 2:
            return None
        if len(filled[0]) > MAX_COLUMNS:
            raise InputError(
                f"the column {name!r} has {len(filled[0]):,} numbers, and the limit is {MAX_COLUMNS:,}"
            )
        return cls(name, size=len(filled[0]))

    def fitted(self, table: Table) -> Column:
        matrix = self.matrix(table, self.name)
        if (matrix == matrix[0]).all():
            return Ignored(self.name, "constant")
        return Vector(self.name, size=self.size, has_gaps=bool(np.isnan(matrix).any()))

    @property
    def learnt(self) -> bool:
        return True

    @property
    def fields(self) -> list[Column]:
        # One flag serves for an empty cell, since all its numbers are empty together.
        return [Number(f"{self.name}[{i}]", has_gaps=self.has_gaps and i == 0) for i in range(self.size)]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        matrix = self.matrix(table, name)
        check_finite(matrix, lambda row: f"{table.place(row)}, column {name!r}", f"the column {name!r}")
        missing["empty", self.name] += int(np.isnan(matrix).any(1).sum())
        return list(matrix.T)

    def matrix(self, table: Table, name: Any) -> np.ndarray:
        """[N, size], with NaN for an empty cell."""
        matrix = np.full((len(table), self.size), np.nan)
        misfits = []
        for row, cell in enumerate(table.frame[name]):
            numbers = _numbers(cell)
            if numbers is None or len(numbers) not in (0, self.size):
                misfits.append(row)
            elif len(numbers):
                matrix[row] = numbers
        if misfits:
            raise MalformedRows(
                f"{table.place(misfits[0])}, column {name!r}: the cell is not a list of {self.size} numbers, "
                "as the column's other cells are",
                misfits,
                f"the column {name!r} is not a list of {self.size} numbers",
            )
        return matrix

    def describe(self) -> str:
        return f"lists of {self.size} numbers"


def _numbers(cell: Any) -> np.ndarray | None:
    """The numbers of a list, or of a list's text. An empty cell has none, and any other cell gives None."""
    if pd.api.types.is_scalar(cell):
        text = as_text(cell)
        if text.lower() in NO_NUMBER:
            return np.zeros(0)
        inside = _BRACKETS.fullmatch(text)
        if not inside:
            return None
        cell = inside[1].replace(",", " ").split()
        if "..." in cell:
            raise InputError(
                f"the list {text[:40]!r} was shortened with ... when it was saved: save it as Parquet"
            )
    elif not isinstance(cell, list | tuple | np.ndarray) or (len(cell) and isinstance(cell[0], str)):
        return None
    try:
        numbers = np.asarray(cell, float)
    except (ValueError, TypeError, OverflowError):
        return None
    return numbers if numbers.ndim == 1 else None
