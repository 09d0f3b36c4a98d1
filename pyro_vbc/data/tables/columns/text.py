"""A column of free text. The encoder decides whether it is read as n-grams, as tokens or not at all."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Table
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import ERROR_CELLS, distinct_texts
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import Category, text_counts

MOST_CHARACTERS = 20_000
"""The rest of a longer cell is not read."""
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts that put no space between words: Thai, Lao, Burmese, Khmer, kana and Han."""
UNREAD = "free text, which this encoder does not read"
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|(?<!\S)[^\w\s]*[^\W\d_]\S*")


@dataclass(frozen=True)
class Text(Column):
    """As it is detected, it is not learnt from. Its subclasses fill `slots` places of each encoded row."""

    kind = "text"

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        texts = subsample_evenly(text_counts(table, name).index.to_numpy(object), 500)
        if len(texts) <= 10:
            return None
        words = np.mean([len(_WORD.findall(text[:1000])) for text in texts])
        # "Patient record 17" names a row, and its digits could give a sorted file's classes away.
        if words < 2 or len({re.sub(r"\S*\d\S*", "", text[:1000]) for text in texts}) < len(texts) / 2:
            return None
        # Phrases that recur are categories, unless there are many and they are as long as sentences.
        if (words < 5 or len(texts) <= 100) and Category.detect(table, name):
            return None
        return cls(name, UNREAD)

    def encode_slots(self, table: Table, name: Any) -> sparse.csr_array:
        """[N, slots]. An empty text is an ordinary one."""
        codes, texts = cell_texts(table, name)
        return sparse.csr_array(sparse.vstack([self.filled(part) for part in in_parts(texts)], "csr"))[codes]

    @cached_property
    def blank(self) -> np.ndarray:
        """[1, slots], what an empty cell is encoded as."""
        return self.filled([""]).toarray()

    def filled(self, texts: list[str]) -> sparse.csr_array:
        """[len(texts), slots]."""
        raise NotImplementedError


def cell_texts(table: Table, name: Any) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the text of each code."""
    codes, texts = distinct_texts(table.frame[name])
    return codes, ["" if text in ERROR_CELLS else text[:MOST_CHARACTERS] for text in texts]


def in_parts(texts: list[str], size: int = 2048) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]
