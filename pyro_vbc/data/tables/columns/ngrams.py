"""Text as TF-IDF weights of hashed word and character n-grams."""

import base64
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Table
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.text import UNSPACED, Text, cell_texts, in_parts

BUCKETS = 1 << 22
"""Words hash into the first half of them, and characters into the second."""
MOST_NGRAMS, MOST_IN_A_ROW = 40_000, 1024
_FITTED_TEXTS = 100_000
_WORDS = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}!-/:-@\[-`{{-~]+|\S")


@dataclass(frozen=True)
class Ngrams(Text):
    """A row's slots are `length` codes from 1, with 0 for none, and then their weights.

    The run saves hashes and counts, and none of the text.
    """

    kind = "n-grams"

    length: int = 0
    texts: int = 0
    vocabulary: str = field(default="", repr=False)
    """Base64 of little-endian uint32 [2, size]: the kept buckets in order, and how many texts had each."""

    @classmethod
    def fit(cls, table: Table, name: str) -> Column:
        texts = subsample_evenly(np.array(cell_texts(table, name)[1], object), _FITTED_TEXTS).tolist()
        having, longest = np.zeros(BUCKETS, np.int64), 0
        for counts in map(_counts, in_parts(texts)):
            having += np.bincount(counts.indices, minlength=BUCKETS)
            longest = max(longest, int(np.diff(counts.indptr).max()))
        seen = np.flatnonzero(having >= min(2, len(texts) // 50 + 1))
        if not len(kept := np.sort(seen[np.argsort(-having[seen], kind="stable")[:MOST_NGRAMS]])):
            return Ignored(name, "empty")
        vocabulary = base64.b64encode(np.stack([kept, having[kept]]).astype("<u4").tobytes()).decode()
        return cls(name, length=min(longest + 32, MOST_IN_A_ROW), texts=len(texts), vocabulary=vocabulary)

    @cached_property
    def _known(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.vocabulary), "<u4").reshape(2, -1)

    @property
    def size(self) -> int:
        return self._known.shape[1]

    @property
    def slots(self) -> int:
        return 2 * self.length

    def filled(self, texts: list[str]) -> sparse.csr_array:
        counts, (buckets, having) = _counts(texts).tocoo(), self._known
        codes = buckets.searchsorted(counts.col).clip(max=self.size - 1)
        known = buckets[codes] == counts.col
        weights = (1 + np.log(counts.data)) * (1 + np.log((1 + self.texts) / (1 + having[codes] * known)))
        # Words and characters get equal lengths. Unknown n-grams count in those, so strange text is faint.
        half = 2 * counts.row + (counts.col >= BUCKETS // 2)
        weights /= np.sqrt(2 * np.bincount(half, weights**2)[half])
        order = np.flatnonzero(known)[np.lexsort((-weights[known], counts.row[known]))]
        places = np.arange(len(order)) - counts.row[order].searchsorted(counts.row[order])
        order, places = order[places < self.length], places[places < self.length]
        values = np.concatenate([codes[order] + 1, weights[order]]).astype(np.float32)
        at = np.tile(counts.row[order], 2), np.concatenate([places, places + self.length])
        return sparse.csr_array((values, at), (len(texts), self.slots))

    def describe(self) -> str:
        return f"text, as {self.size:,} word and character n-grams"


def _counts(texts: list[str]) -> sparse.csr_array:
    """[len(texts), BUCKETS]. Saved runs depend on these n-grams and on their MurmurHash3."""
    from sklearn.feature_extraction import FeatureHasher  # a second to import, which other tables can save

    hasher = FeatureHasher(BUCKETS // 2, input_type="string", alternate_sign=False)
    plain = [name_key(text).replace("’", "'") for text in texts]
    halves = [hasher.transform(map(ngrams, plain)) for ngrams in (_word_ngrams, _character_ngrams)]
    return sparse.csr_array(sparse.hstack(halves, "csr"))


def _word_ngrams(text: str) -> list[str]:
    words = _WORDS.findall(text)
    return words + [f"{a} {b}" for a, b in pairwise(words)]


def _character_ngrams(text: str) -> list[str]:
    words = [f" {word} " for word in text.split()]
    return [word[i : i + n] for word in words for n in (2, 3, 4, 5) for i in range(len(word) - n + 1)]
