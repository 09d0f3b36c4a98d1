"""Tells whether a column of strings that seldom recur, such as URLs or codes, says anything of the labels."""

import re

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.index import numbers_the_rows
from pyro_vbc.data.tables.columns.ngrams import count_ngrams
from pyro_vbc.data.tables.columns.text import cell_texts

_MOST_ROWS = 2000
_LEAST_Z = 4.0
"""Chance passes this for at most about one column in a hundred."""
_FILE_NAME = re.compile(
    r"(?!\w+://).*\.(png|jpe?g|gif|bmp|tiff?|webp|wav|mp3|flac|mp4|dcm|npy|txt|pdf)", re.I
)


def predicts_labels(table: Table, name: str, labels: np.ndarray, units: np.ndarray | None = None) -> bool:
    """Whether a row's n-grams predict its label from the other rows' labels, by more than chance would.

    `labels` are [N] classes or a matrix [N, C]. Rows that share one of the `units` [N] count once.
    This is the HSIC test of independence, with each row's pairing with itself left out.
    """
    codes, texts = cell_texts(table, name)
    if _names_the_rows([texts[code] for code in codes[:100_000] if texts[code]]):
        return False
    # A repeated text, or another row of the same group, would predict by being memorised.
    rows = pd.DataFrame({"text": codes, "unit": np.arange(len(codes)) if units is None else units})
    rows = rows.sample(frac=1, random_state=0).drop_duplicates("unit").drop_duplicates("text")
    chosen = rows.index.to_numpy()[:_MOST_ROWS]
    products = _centred(_text_similarity([texts[code][:300] for code in codes[chosen]]))
    products *= _centred(_label_similarity(labels[chosen]))
    return bool(products.sum() > _LEAST_Z * np.sqrt(2 * np.square(products).sum()) + 1e-9)


def _names_the_rows(texts: list[str]) -> bool:
    """Whether the texts are running numbers such as T-00123, or names of files.

    Both predict the labels of a file that is sorted by class, and of no new row.
    """
    if sum(bool(_FILE_NAME.fullmatch(text[-200:])) for text in texts[:200]) > 0.9 * len(texts[:200]):
        return True
    if len({re.sub(r"\d+", "0", text) for text in texts}) > 1:
        return False
    numbers = [re.findall("[0-9]{1,15}", text) for text in dict.fromkeys(texts)]
    return all(numbers) and numbers_the_rows("", np.array([int(found[-1]) for found in numbers]))


def _text_similarity(texts: list[str]) -> np.ndarray:
    """[n, n], the cosines between the texts' TF-IDF vectors."""
    from sklearn.feature_extraction.text import TfidfTransformer

    counts = count_ngrams(texts)
    vectors = TfidfTransformer(sublinear_tf=True).fit_transform(counts[:, np.unique(counts.indices)])
    return (vectors @ vectors.T).toarray()


def _label_similarity(labels: np.ndarray) -> np.ndarray:
    """[n, n], how many labels two rows share."""
    if labels.ndim == 2:
        present = (labels == 1).astype(np.float32)
        return present @ present.T
    classes = pd.factorize(labels)[0]
    return (classes[:, None] == classes).astype(np.float32)


def _centred(similarity: np.ndarray) -> np.ndarray:
    """Takes each row's and each column's mean off a symmetric matrix. The diagonal does not count."""
    np.fill_diagonal(similarity, 0)
    means = similarity.sum(0) / max(len(similarity) - 1, 1)
    centred = similarity - means - means[:, None] + means.mean()
    np.fill_diagonal(centred, 0)
    return centred
