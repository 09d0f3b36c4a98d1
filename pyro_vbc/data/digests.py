"""Hashes examples as they were read, so that a later command can tell whether they have changed."""

import hashlib

import numpy as np
from scipy import sparse

from pyro_vbc.data.examples import Examples, ImageFiles, Inputs, Table, count
from pyro_vbc.data.groups import file_size
from pyro_vbc.data.rows import subsample_evenly

_MOST_CELLS = 2_000_000
"""Of larger inputs, only evenly spaced rows are hashed."""


def digest_of(examples: Examples) -> str:
    """A hash of the inputs, the labels, and any groups, times and weights."""
    digest = hashlib.sha256(_contents(examples.inputs))
    for values in (examples.labels, *examples.extras.values()):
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
