"""Subgroups: the rows that share their values in some columns, such as the women of one region."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pyro_vbc.data.tables.cells import ERROR_CELLS, distinct_texts, loose_text
from pyro_vbc.errors import InputError, listing

MAX_SUBGROUPS = 200
UNSEEN = -1
"""The code of a row that is in no known subgroup. As an index, it picks a table's last row."""


@dataclass(frozen=True)
class Subgroups:
    """Each combination of values is one subgroup, and an empty cell is a value like any other."""

    columns: list[str]
    values: list[list[str]]
    """For each subgroup, its value in each column. A subgroup's code is its position here."""

    @classmethod
    def fit(cls, cells: pd.DataFrame) -> Self:
        """The subgroups that occur in these columns. Spellings of one value are merged."""
        _, combinations = _combinations(cells)
        by_key = {_key(values): list(values) for values in reversed(combinations)}
        if len(by_key) > MAX_SUBGROUPS:
            raise InputError(
                f"the values of {listing(cells)} make {len(by_key):,} subgroups, and the limit is "
                f"{MAX_SUBGROUPS}: name fewer columns, or cut a column of numbers into bands"
            )
        return cls(list(cells), sorted(by_key.values()))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def names(self) -> list[str]:
        """Such as "sex = Female, region = North"."""
        pairs = (zip(self.columns, values, strict=True) for values in self.values)
        return [", ".join(f"{column} = {value or '(empty)'}" for column, value in pair) for pair in pairs]

    @cached_property
    def _codes(self) -> dict[tuple[str, ...], int]:
        return {_key(values): code for code, values in enumerate(self.values)}

    def encode(self, cells: pd.DataFrame) -> np.ndarray:
        """[N], each row's code. `cells` has the subgroups' columns, in order."""
        combination_of_row, combinations = _combinations(cells)
        codes = [self._codes.get(_key(values), UNSEEN) for values in combinations]
        return np.array(codes, np.int16)[combination_of_row]


def _combinations(cells: pd.DataFrame) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each row's position [N] among the distinct rows, and those distinct rows as text."""
    columns = []
    for _, column in cells.items():
        codes, texts = distinct_texts(column)
        texts = np.array(["" if text in ERROR_CELLS else text for text in texts], object)
        columns.append(texts[codes])
    positions: dict[tuple[str, ...], int] = {}
    of_rows = [positions.setdefault(values, len(positions)) for values in zip(*columns, strict=True)]
    return np.array(of_rows, int), list(positions)


def _key(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(loose_text, values))
