"""Hashes examples as they were read, so that a later command can tell whether they have changed."""

import hashlib
import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, Examples, ImageFiles, Inputs, Table, count
from pyro_vbc.data.groups import file_size
from pyro_vbc.data.rows import subsample_evenly

_MOST_CELLS = 2_000_000
"""Of larger inputs, only evenly spaced rows are hashed."""


def digest_of(examples: Examples) -> str:
    """A hash of the inputs, the labels, and any groups, times and weights."""
    digest = hashlib.sha256(_contents(examples.inputs))
    for values in (examples.labels, *examples.metadata.arrays().values()):
        if values is not None:
            digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
    digest.update(repr((len(examples), examples.label_names)).encode())
    return digest.hexdigest()[:16]


def _contents(inputs: Inputs) -> bytes:
    if isinstance(inputs, ImageFiles):
        return repr([file_size(path) for path in inputs.paths]).encode()
    shape = inputs.frame.shape if isinstance(inputs, Table) else getattr(inputs, "shape", ())
    max_rows = max(8, _MOST_CELLS // max(1, int(np.prod(shape[1:]))))
    sample = inputs[subsample_evenly(np.arange(count(inputs)), max_rows)]
    if isinstance(sample, Table) and sample.is_sparse:
        sample = sample.sparse_values()
    if isinstance(sample, Table):
        return repr((sample.column_names, sample.frame.to_numpy(object).tolist())).encode(errors="replace")
    if isinstance(sample, sparse.csr_array):
        return sample.indices.tobytes() + sample.data.tobytes()
    return np.asarray(sample).tobytes()


def row_keys(inputs: Inputs) -> np.ndarray:
    """[N] unsigned 64-bit hashes of the rows as they were read. They are the same in every process."""
    if isinstance(inputs, Table) and not inputs.is_sparse:
        cells = inputs.frame.apply(lambda column: column.astype(str) if column.dtype == object else column)
        return pd.util.hash_pandas_object(cells, index=False).to_numpy()
    contents: Iterable[bytes]
    if isinstance(inputs, ImageFiles):
        contents = (os.fsencode(f"{Path(str(path)).name} {file_size(path)}") for path in inputs.paths)
    elif isinstance(inputs, DatasetItems):  # reading an item twice may give two augmentations of it
        contents = (index.tobytes() for index in inputs.indices)
    elif isinstance(inputs, np.ndarray):
        contents = (row.tobytes() for row in inputs)
    else:
        matrix = inputs.sparse_values() if isinstance(inputs, Table) else inputs
        contents = (matrix.indices[start:end].tobytes() for start, end in pairwise(matrix.indptr))
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in contents), "<u8")
