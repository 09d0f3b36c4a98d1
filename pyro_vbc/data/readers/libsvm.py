"""Reads LIBSVM's format, with one class or several labels a row."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers.delimited import format_suffix, open_bytes, open_text
from pyro_vbc.data.tables.overrides import check_width
from pyro_vbc.data.tags import with_tags
from pyro_vbc.errors import InputError, warn

_LINE = re.compile(rb"([-+\d.,eE]+(?!\S))?\s*(qid:\d+\s*)?(\d+:[-+\w.]+(\s+|$))*(#.*)?")


def is_libsvm(path: Path) -> bool:
    """Its files often have no suffix of their own, so the first lines decide."""
    suffix = format_suffix(path)
    if suffix in (".libsvm", ".svm", ".svmlight", ".csv", ".tsv"):
        return "svm" in suffix
    with open_bytes(path) as file:
        text = file.read(20_000).removeprefix(b"\xef\xbb\xbf")
    lines = (text.rpartition(b" ")[0] if len(text) > 19_000 else text).splitlines()[:20]
    return all(_LINE.fullmatch(line.strip()) for line in lines) and any(b":" in line for line in lines)


def read_libsvm(path: Path, reading: ReadOptions) -> Examples:
    from sklearn.datasets import load_svmlight_file

    with open_text(path, reading) as file:
        data = io.BytesIO("\n".join(file.read().splitlines()).encode())
    try:
        x, labels = load_svmlight_file(data, multilabel=True, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is not valid LIBSVM: {error}") from error
    if not x.shape[0]:
        raise InputError(f"{path} has no rows of data")
    first = _first_index(path, x, reading)
    width = len(reading.inputs) or max(x.shape[1] - first, 1)
    if unknown := np.count_nonzero((x.indices < first) | (x.indices >= first + width)):
        warn(f"{path}: {unknown} values of features that the model does not know are left out")
    check_width(sparse.coo_array((1, width)))
    x.resize(x.shape[0], first + width)
    examples = Examples(sparse.csr_array(x[:, first:]), name=str(path), layout={"first_index": first})
    if not reading.labelled or not any(labels):
        return examples
    if reading.tags or max(map(len, labels)) > 1:
        return with_tags(examples, labels, "|")
    flat = np.array([own[0] if own else np.nan for own in labels])
    whole = (np.abs(flat) < 2**53).all() and not (flat % 1).any()
    return replace(examples, labels=flat.astype(int) if whole else flat)


def _first_index(path: Path, x: sparse.csr_matrix, reading: ReadOptions) -> int:
    """LIBSVM counts features from 1, and scikit-learn from 0."""
    if "first_index" in reading.trained:
        return reading.trained["first_index"]
    if (x.indices == 0).any():
        return 0
    if reading.inputs and x.shape[1] <= len(reading.inputs):
        raise InputError(
            f"the features of {path} may be counted from 0 or from 1, and the model was not trained on "
            "such a file: write out the first or the last feature in one row"
        )
    return 1
