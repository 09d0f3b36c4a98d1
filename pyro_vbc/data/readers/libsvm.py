"""Reads LIBSVM's format, with one class or several labels a row."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers.compression import format_suffix, read_bytes
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.data.tables.overrides import check_width
from pyro_vbc.data.tags import with_tags
from pyro_vbc.errors import InputError, warn

_LINE = re.compile(rb"([-+\d.,eE]+(?!\S))?\s*(qid:\d+\s*)?(\d+:[-+\w.]+(\s+|$))*(#.*)?")


def is_libsvm(path: Path) -> bool:
    """LIBSVM files often have no telling suffix, and then the first lines decide."""
    suffix = format_suffix(path)
    if suffix in (".libsvm", ".svm", ".svmlight"):
        return True
    if suffix in (".csv", ".tsv"):
        return False
    text = read_bytes(path, 20_000).removeprefix(b"\xef\xbb\xbf")
    if len(text) > 19_000:
        text = text.rpartition(b" ")[0]  # the last entry may be cut off
    lines = text.splitlines()[:20]
    return all(_LINE.fullmatch(line.strip()) for line in lines) and any(b":" in line for line in lines)


def read_libsvm(path: Path, options: ReadOptions) -> Examples:
    from sklearn.datasets import load_svmlight_file

    with open_text(path, encoding_of(path, options)) as file:
        data = io.BytesIO("\n".join(file.read().splitlines()).encode())
    try:
        x, labels = load_svmlight_file(data, multilabel=True, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is not valid LIBSVM: {error}") from error
    if not x.shape[0]:
        raise InputError(f"{path} has no rows of data")
    first_index = _first_index(path, x, options)
    width = len(options.inputs) or max(x.shape[1] - first_index, 1)
    num_unknown = np.count_nonzero((x.indices < first_index) | (x.indices >= first_index + width))
    if num_unknown:
        warn(f"{path}: {num_unknown} values of features that the model does not know are left out")
    check_width(sparse.coo_array((1, width)))
    x.resize(x.shape[0], first_index + width)
    examples = Examples(
        sparse.csr_array(x[:, first_index:]), name=str(path), layout={"first_index": first_index}
    )
    if not options.labelled or not any(labels):
        return examples
    if options.tags or max(map(len, labels)) > 1:
        return with_tags(examples, labels, "|")
    classes = np.array([row_labels[0] if row_labels else np.nan for row_labels in labels])
    are_integers = (np.abs(classes) < 2**53).all() and not (classes % 1).any()
    return replace(examples, labels=classes.astype(int) if are_integers else classes)


def _first_index(path: Path, x: sparse.csr_matrix, options: ReadOptions) -> int:
    """The index of the file's first feature. LIBSVM counts from 1, and scikit-learn from 0."""
    if "first_index" in options.training_layout:
        return options.training_layout["first_index"]
    if (x.indices == 0).any():
        return 0
    if options.inputs and x.shape[1] <= len(options.inputs):
        raise InputError(
            f"the features of {path} may be counted from 0 or from 1, and the model was not trained on "
            "such a file: write out the first or the last feature in one row"
        )
    return 1
