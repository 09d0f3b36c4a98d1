"""Text as TF-IDF weights of hashed word and character n-grams."""

import base64
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Table
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import UNSPACED, name_key
from pyro_vbc.data.tables.columns.base import Column, Ignored
from pyro_vbc.data.tables.columns.text import Text, cell_texts, in_chunks

BUCKETS = 1 << 22
"""Word n-grams hash into the first half of the buckets, and character n-grams into the second half."""
MAX_VOCABULARY = 40_000
MAX_NGRAMS_PER_ROW = 1024
_MAX_FITTED_TEXTS = 100_000
_TOKEN_PATTERN = rf"[{UNSPACED}]|[^\s{UNSPACED}!-/:-@\[-`{{-~]+|\S"
"""A token is one character of a script without spaces, a word, or one ASCII punctuation mark."""


@dataclass(frozen=True)
class Ngrams(Text):
    """A row's slots hold `length` n-gram codes, and then their `length` weights.

    Codes start at 1, and 0 is padding. A run saves only hashes and counts, and none of the text.
    """

    kind = "n-grams"

    length: int = 0
    """The most n-grams that a row keeps."""
    texts: int = 0
    """How many texts the vocabulary was fitted on."""
    vocabulary: str = field(default="", repr=False)
    """Base64 of little-endian uint32 [2, size]: the kept buckets in order, and their document frequencies."""

    @classmethod
    def fit(cls, table: Table, name: str) -> Column:
        """Keeps the n-grams that occur in the most texts."""
        _, all_texts = cell_texts(table, name)
        texts = subsample_evenly(np.array(all_texts, object), _MAX_FITTED_TEXTS).tolist()
        document_frequency = np.zeros(BUCKETS, np.int64)
        longest_row = 0
        for counts in map(count_ngrams, in_chunks(texts)):
            document_frequency += np.bincount(counts.indices, minlength=BUCKETS)
            longest_row = max(longest_row, int(np.diff(counts.indptr).max()))
        min_frequency = 2 if len(texts) >= 50 else 1
        candidates = np.flatnonzero(document_frequency >= min_frequency)
        most_frequent_first = np.argsort(-document_frequency[candidates], kind="stable")
        buckets = np.sort(candidates[most_frequent_first[:MAX_VOCABULARY]])
        if not len(buckets):
            return Ignored(name, "empty")
        vocabulary = np.stack([buckets, document_frequency[buckets]]).astype("<u4")
        return cls(
            name,
            length=min(longest_row + 32, MAX_NGRAMS_PER_ROW),
            texts=len(texts),
            vocabulary=base64.b64encode(vocabulary.tobytes()).decode(),
        )

    @cached_property
    def _decoded_vocabulary(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.vocabulary), "<u4").reshape(2, -1)

    @property
    def size(self) -> int:
        """The number of n-grams in the vocabulary."""
        return self._decoded_vocabulary.shape[1]

    @property
    def slots(self) -> int:
        return 2 * self.length

    def encode_texts(self, texts: list[str]) -> sparse.csr_array:
        # The arrays below have one entry for each distinct n-gram of each text.
        counts = count_ngrams(texts).tocoo()
        buckets, document_frequency = self._decoded_vocabulary
        codes = buckets.searchsorted(counts.col).clip(max=self.size - 1)
        is_known = buckets[codes] == counts.col
        weights = self._tf_idf(counts, document_frequency[codes] * is_known)

        # Each text keeps its `length` heaviest known n-grams, with the heaviest first.
        entries = np.flatnonzero(is_known)[np.lexsort((-weights[is_known], counts.row[is_known]))]
        ranks = np.arange(len(entries)) - counts.row[entries].searchsorted(counts.row[entries])
        is_kept = ranks < self.length
        entries = entries[is_kept]
        ranks = ranks[is_kept]

        values = np.concatenate([codes[entries] + 1, weights[entries]]).astype(np.float32)
        rows = np.tile(counts.row[entries], 2)
        slots = np.concatenate([ranks, ranks + self.length])
        return sparse.csr_array((values, (rows, slots)), (len(texts), self.slots))

    def as_if_new(self, slots: np.ndarray) -> np.ndarray:
        """The slots [B, 2 × length] of fitted texts, as they would be had each been left out of the fit.

        The rarest n-grams are in the vocabulary only because that very text has them.
        """
        _, document_frequency = self._decoded_vocabulary
        is_kept = np.append(False, document_frequency > document_frequency.min())
        codes, weights = np.split(slots, 2, 1)
        return np.hstack([codes, weights * is_kept[codes.astype(int)]])

    def _tf_idf(self, counts: sparse.coo_array, document_frequency: np.ndarray) -> np.ndarray:
        """The weight of each entry of `counts`. A text's word and character n-grams get equal norms.

        Unknown n-grams count towards those norms, so an unfamiliar text gets small weights.
        """
        weights = (1 + np.log(counts.data)) * (1 + np.log((1 + self.texts) / (1 + document_frequency)))
        is_character_ngram = counts.col >= BUCKETS // 2
        norm_group = 2 * counts.row + is_character_ngram
        return weights / np.sqrt(2 * np.bincount(norm_group, weights**2)[norm_group])

    def describe(self) -> str:
        return f"text, as {self.size:,} word and character n-grams"


def count_ngrams(texts: list[str]) -> sparse.csr_array:
    """Counts [len(texts), BUCKETS]. Saved runs depend on exactly these n-grams and on their MurmurHash3."""
    # This import takes a second, which a table without text should not pay.
    from sklearn.feature_extraction.text import HashingVectorizer

    settings = {"n_features": BUCKETS // 2, "lowercase": False, "alternate_sign": False, "norm": None}
    words = HashingVectorizer(token_pattern=_TOKEN_PATTERN, ngram_range=(1, 2), **settings)
    characters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **settings)
    normalised = [name_key(text).replace("’", "'") for text in texts]
    halves = [words.transform(normalised), characters.transform(normalised)]
    return sparse.csr_array(sparse.hstack(halves, "csr"))
