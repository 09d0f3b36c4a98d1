"""A column of categories."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.privacy import hashed, is_free_text, units_per_code
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import (
    ERROR_CELLS,
    category_text,
    commonest_spellings,
    distinct_texts,
    loose_text,
    name_key,
    positions_by,
)
from pyro_vbc.data.tables.columns.base import Column, Ignored

NEW_CATEGORY = -1
"""The code of a category that was not learnt. The network reads it as it reads an empty cell."""


@dataclass(frozen=True)
class Category(Column):
    kind = "category"

    levels: list[str] = field(default_factory=list)
    """The learnt categories. A category's code is its position here. A private one is given as its hash."""
    private_spellings: dict[str, int] = field(default_factory=dict)
    """The code of each private category, by the hash of its `loose_text`."""

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        counts = text_counts(table, name)
        spellings = commonest_spellings(counts.to_dict())
        column = cls._detect_among(table, name, counts.groupby(spellings).sum())
        merged = len(spellings) - len(set(spellings.values()))
        if merged and isinstance(column, Category):
            return replace(column, note=f"{column.note}; {merged} other spellings are merged with them")
        return column

    @classmethod
    def _detect_among(cls, table: Table, name: str, counts: pd.Series) -> Column | None:
        num_filled = int(counts.sum())
        if not num_filled:
            return Ignored(name, "empty")
        if len(counts) == 1 and num_filled == len(table):
            return Ignored(name, "constant")
        kept = counts.sort_values(ascending=False, kind="stable").head(table.max_levels)
        if len(counts) > 10:
            kept = kept[kept > 1]
            # Values that seldom recur are names or IDs, not categories.
            if len(counts) > num_filled / 2 or kept.sum() < num_filled / 4:
                return None
        return cls._from_counts(name, kept, counts)

    @classmethod
    def stated(cls, table: Table, name: str) -> Column:
        """Fits a column that the user says is categorical, however many or rare its values are.

        Values that differ only in case stay apart.
        """
        column = cls._detect_among(table, name, text_counts(table, name))
        if column is not None:
            return column
        counts = text_counts(table, name).sort_values(ascending=False, kind="stable")
        return cls._from_counts(name, counts.head(table.max_levels), counts)

    @classmethod
    def _from_counts(cls, name: str, kept: pd.Series, counts: pd.Series) -> Column:
        note = f"; {len(counts) - len(kept)} rarer ones count as empty" if len(kept) < len(counts) else ""
        return cls(name, note, sorted(kept.index))

    def without_private_values(self, table: Table, units: np.ndarray | None) -> Column:
        """Hashes free text. Unless the user stated the kind, it also hashes a value of only one unit."""
        is_private = np.array(list(map(is_free_text, self.levels)), bool)
        if table.stated.get(self.name) != "categorical":
            (codes,) = self.encode(table, self.name, Missing())
            is_learnt = codes >= 0
            is_private |= (
                units_per_code(codes[is_learnt].astype(int), None if units is None else units[is_learnt]) < 2
            )
        return self.with_hashes(is_private.tolist())

    def with_hashes(self, is_private: list[bool]) -> "Category":
        """The same column, with a hash in place of each category that `is_private` marks."""
        levels = [
            hashed(level) if private else level
            for level, private in zip(self.levels, is_private, strict=True)
        ]
        spellings = {hashed(key): code for key, code in self._loose_codes.items() if is_private[code]}
        return replace(self, levels=levels, private_spellings=spellings)

    @property
    def fields(self) -> list[Column]:
        return [self]

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes = {level: code for code, level in enumerate(self.levels)}
        # Spreadsheets and pandas turn "007" into "7", so that spelling gets the code too if it is unique.
        unpadded = [level.lstrip("0") or "0" for level in self.levels]
        counts = Counter(unpadded)
        for code, level in enumerate(self.levels):
            if level.isdigit() and counts[unpadded[code]] == 1:
                codes.setdefault(unpadded[code], code)
        return codes

    @cached_property
    def _loose_codes(self) -> dict[str, int]:
        """The codes by `loose_text`, to match other spellings. A key that categories share is left out."""
        return positions_by(loose_text, self.levels)

    def _code_of_other_spelling(self, text: str) -> float:
        """The code of a text that is not among the `levels` as it stands, or NaN."""
        matches = (
            self._codes.get(hashed(text)),
            self._caseless_codes.get(name_key(text)),
            self._loose_codes.get(loose_text(text)),
            self.private_spellings.get(hashed(loose_text(text))),
        )
        return next((code for code in matches if code is not None), np.nan)

    @cached_property
    def _caseless_codes(self) -> dict[str, int]:
        return positions_by(name_key, self.levels)

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        codes, texts = distinct_texts(table.frame[name])
        text_values = np.array([self._codes.get(text, np.nan) for text in texts], float)
        for unseen in np.flatnonzero(np.isnan(text_values)):
            text_values[unseen] = self._code_of_other_spelling(texts[unseen])
        is_filled = np.array([bool(text) and text not in ERROR_CELLS for text in texts], bool)
        text_values[np.isnan(text_values) & is_filled] = NEW_CATEGORY
        values = text_values[codes]
        missing["empty", self.name] += int(np.isnan(values).sum())
        missing["unseen", self.name] += int((values == NEW_CATEGORY).sum())
        return [values]

    def encode_cell(self, cell: Any) -> float | None:
        if isinstance(cell, float) and abs(cell) >= 2**53:  # pandas may have rounded it to another code
            return None
        text = category_text(cell)
        return self._codes.get(text) if text else np.nan

    def describe(self) -> str:
        return f"{len(self.levels)} categories{self.note}"


def text_counts(table: Table, name: str) -> pd.Series:
    """How many cells of the column hold each text. Empty cells are left out."""
    codes, texts = distinct_texts(table.frame[name])
    counts = Counter[str]()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        if text and text not in ERROR_CELLS:
            counts[text] += count
    return pd.Series(dict(sorted(counts.items())), dtype=int)
