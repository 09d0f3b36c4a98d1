"""A column of categories."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import ERROR_CELLS, category_text, distinct_texts, loose_text
from pyro_vbc.data.tables.columns.base import Column, Ignored

NEW_CATEGORY = -1
"""The code of a category that was not learnt. The network reads it as it reads an empty cell."""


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
        return cls._of(name, kept, counts)

    @classmethod
    def stated(cls, table: Table, name: str) -> Column:
        """The user says that it holds categories, however many and however rare."""
        if (column := cls.detect(table, name)) is not None:
            return column
        counts = text_counts(table, name).sort_values(ascending=False, kind="stable")
        return cls._of(name, counts.head(table.max_levels), counts)

    @classmethod
    def _of(cls, name: str, kept: pd.Series, counts: pd.Series) -> Column:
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

    @cached_property
    def _loose_codes(self) -> dict[str, int]:
        """For other spellings, such as another case, that only one category has."""
        times = Counter(keys := [loose_text(level) for level in self.levels])
        return {key: code for code, key in enumerate(keys) if times[key] == 1}

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        codes, texts = distinct_texts(table.frame[name])
        each = np.array([self._codes.get(text, np.nan) for text in texts], float)
        for unseen in np.flatnonzero(np.isnan(each)):
            each[unseen] = self._loose_codes.get(loose_text(texts[unseen]), np.nan)
        is_filled = np.array([bool(text) and text not in ERROR_CELLS for text in texts], bool)
        each[np.isnan(each) & is_filled] = NEW_CATEGORY
        values = each[codes]
        missing["empty", self.name] += int(np.isnan(values).sum())
        missing["unseen", self.name] += int((values == NEW_CATEGORY).sum())
        return [values]

    def encode_cell(self, cell: Any) -> float | None:
        if isinstance(cell, float) and abs(cell) >= 2**53:  # pandas may have rounded it to another code
            return None
        return self._codes.get(text) if (text := category_text(cell)) else np.nan

    def describe(self) -> str:
        return f"{len(self.levels)} categories{self.note}"


def text_counts(table: Table, name: str) -> pd.Series:
    """How many cells of the column hold each text, apart from the empty ones."""
    codes, texts = distinct_texts(table.frame[name])
    counts = Counter[str]()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        if text and text not in ERROR_CELLS:
            counts[text] += count
    return pd.Series(dict(sorted(counts.items())), dtype=int)
