"""A column of categories."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.cells import distinct_texts
from pyro_vbc.data.columns.base import Column, Ignored
from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import InputError


@dataclass(frozen=True)
class Category(Column):
    kind = "category"

    levels: list[str] = field(default_factory=list)

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        counts = text_counts(table, name)
        filled = int(counts.sum())
        if not filled:
            return Ignored(name, "empty")
        if len(counts) == 1 and filled == len(table):
            return Ignored(name, "constant")
        kept = counts.sort_values(ascending=False, kind="stable").head(table.max_levels)
        if len(counts) > 10:
            kept = kept[kept > 1]
            if len(counts) > filled / 2 or kept.sum() < filled / 4:
                return None
        note = f"; {len(counts) - len(kept)} rarer ones count as empty" if len(kept) < len(counts) else ""
        return cls(name, note, sorted(kept.index))

    @property
    def fields(self) -> list[Column]:
        return [self]

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes = {level: code for code, level in enumerate(self.levels)}
        # Spreadsheets and pandas drop the zeros of "007" on the way.
        unpadded = Counter(level.lstrip("0") or "0" for level in self.levels)
        for code, level in enumerate(self.levels):
            if level.isdigit() and unpadded[short := level.lstrip("0") or "0"] == 1:
                codes.setdefault(short, code)
        return codes

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        codes, texts = distinct_texts(table.frame[name])
        values = np.array([self._codes.get(text, np.nan) for text in texts])[codes]
        empty = int((texts == "")[codes].sum())
        missing["empty", self.name] += empty
        missing["unseen", self.name] += int(np.isnan(values).sum()) - empty
        return [values]

    def describe(self) -> str:
        return f"{len(self.levels)} categories{self.note}"


def text_counts(table: Table, name: str) -> pd.Series:
    """How many cells of the column hold each text, apart from the empty ones."""
    try:
        codes, texts = distinct_texts(table.frame[name])
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists or other objects: give one value a cell") from error
    return pd.Series(np.bincount(codes), index=texts).groupby(level=0).sum().drop("", errors="ignore")
