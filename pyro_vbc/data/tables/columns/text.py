"""A column of free text. The encoder decides whether it is read as n-grams, as tokens or not at all."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Table
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import ERROR_CELLS, UNSPACED, distinct_texts
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.category import Category, text_counts

MAX_CHARACTERS = 20_000
"""The rest of a longer cell is not read."""
UNREAD = "free text, which this encoder does not read"
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|(?<!\S)[^\w\s]*[^\W\d_]\S*")


@dataclass(frozen=True)
class Text(Column):
    """A text column that is detected but not read. Each subclass encodes a text as `slots` values."""

    kind = "text"

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        texts = subsample_evenly(text_counts(table, name).index.to_numpy(object), 500)
        # A table may have very few rows, as when only five of each class have a label.
        never_recurs = len(texts) == len(table) > 1
        if len(texts) <= 10 and not never_recurs:
            return None
        mean_words = np.mean([len(_WORD.findall(text[:1000])) for text in texts])
        # "Patient record 17" names a row, and its digits could give a sorted file's classes away.
        without_numbers = {re.sub(r"\S*\d\S*", "", text[:1000]) for text in texts}
        if mean_words < 2 or len(without_numbers) < len(texts) / 2:
            return None
        # Phrases that recur are categories, unless there are many and they are as long as sentences.
        if not never_recurs and (mean_words < 5 or len(texts) <= 100) and Category.detect(table, name):
            return None
        return cls(name, UNREAD)

    def encode_slots(self, table: Table, name: Any) -> sparse.csr_array:
        """Encodes the column as [N, slots]. An empty cell is an empty text, and does not count as missing."""
        codes, texts = cell_texts(table, name)
        chunks = [self.encode_texts(chunk) for chunk in in_chunks(texts)]
        return sparse.csr_array(sparse.vstack(chunks, "csr"))[codes]

    @cached_property
    def blank(self) -> np.ndarray:
        """[1, slots], the encoding of an empty cell."""
        return self.encode_texts([""]).toarray()

    def encode_texts(self, texts: list[str]) -> sparse.csr_array:
        """Encodes the texts as [len(texts), slots]."""
        raise NotImplementedError


def cell_texts(table: Table, name: Any) -> tuple[np.ndarray, list[str]]:
    """A code for each cell [N], and the text of each code, cut to MAX_CHARACTERS."""
    codes, texts = distinct_texts(table.frame[name])
    return codes, ["" if text in ERROR_CELLS else text[:MAX_CHARACTERS] for text in texts]


def in_chunks(texts: list[str], size: int = 2048) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]
