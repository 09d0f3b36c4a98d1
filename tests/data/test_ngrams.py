"""Saved runs hold only the hashes of n-grams, so scikit-learn must keep making the same n-grams."""

import numpy as np
import pytest
from sklearn.utils import murmurhash3_32

from pyro_vbc.data.tables.columns.ngrams import BUCKETS, count_ngrams


@pytest.mark.parametrize(
    ("text", "tokens", "words"),
    [
        ("", [], []),
        ("I  a\nI", ["i", "a", "i"], ["i", "a", "i"]),
        ("Don’t PANIC!?", ["don", "'", "t", "panic", "!", "?"], ["don't", "panic!?"]),
        ("東京へ go", ["東", "京", "へ", "go"], ["東京へ", "go"]),
        ("ok😀 😀", ["ok😀", "😀"], ["ok😀", "😀"]),
    ],
)
def test_ngrams_fall_in_the_buckets_that_saved_runs_expect(text, tokens, words):
    word_ngrams = [" ".join(tokens[i : i + n]) for n in (1, 2) for i in range(len(tokens) - n + 1)]
    padded = [f" {word} " for word in words]
    character_ngrams = [
        word[i : i + n] for word in padded for n in (2, 3, 4, 5) for i in range(len(word) - n + 1)
    ]
    half = BUCKETS // 2
    expected = [abs(murmurhash3_32(ngram)) % half for ngram in word_ngrams]
    expected += [half + abs(murmurhash3_32(ngram)) % half for ngram in character_ngrams]

    counts = count_ngrams([text])

    assert sorted(np.repeat(counts.indices, counts.data.astype(int))) == sorted(expected)
