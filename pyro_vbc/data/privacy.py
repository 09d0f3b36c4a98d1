"""The one rule for what a saved or exported file may hold of the training rows.

- A value is kept as it is only if several rows share it. Rows that belong together count as one row.
- Any other number is averaged with its neighbours, or rounded to a power of two.
- Any other text is kept only as a hash. So is free text, however many rows share it.
"""

import hashlib
import re

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from pyro_vbc.data.tables.cells import UNSPACED

LEAST_ROWS = 3
"""A saved quantile or centre is the mean of at least this many rows."""
_MOST_WORDS = 4
_MOST_CHARACTERS = 40
_HASH_PREFIX = "sha256:"
_WORD = re.compile(rf"[{UNSPACED}]{{1,3}}|[^\s{UNSPACED}]*[^\W\d_{UNSPACED}][^\s{UNSPACED}]*")


def is_free_text(text: str) -> bool:
    """Whether the text is longer than the name of a category."""
    return len(text) > _MOST_CHARACTERS or len(_WORD.findall(text)) > _MOST_WORDS


def hashed(text: str) -> str:
    """What a file holds in place of a private text. docs/runs.md gives this rule to the callers of ONNX."""
    return _HASH_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]


def is_hashed(text: str) -> bool:
    return text.startswith(_HASH_PREFIX)


def units_per_code(codes: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """How many `units` [N] have each of the `codes` [N], which count from 0. By default a row is a unit."""
    if units is None:
        return np.bincount(codes)
    num_codes = codes.max() + 1
    return np.bincount(pd.unique(units.astype(np.int64) * num_codes + codes) % num_codes)


def averaged(numbers: np.ndarray, units: np.ndarray | None = None) -> np.ndarray:
    """The columns of `numbers` [N, D], with each rare value replaced by the mean of the values around it.

    This is microaggregation. A quantile of the result is shared by several rows, or is the mean of several.
    """
    if units is not None and len(pd.unique(units)) == len(units):
        units = None
    result = numbers.copy()
    is_flag = ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all(0)
    for position in np.flatnonzero(~is_flag):
        rows = np.flatnonzero(~np.isnan(numbers[:, position]))
        values, codes = np.unique(numbers[rows, position], return_inverse=True)
        counts = units_per_code(codes, None if units is None else units[rows])
        result[rows, position] = averaged_at(values.repeat(counts), counts.cumsum() - counts)[codes]
    return result


def averaged_at(ordered: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The sorted values [..., N] at these positions. A rare one becomes the mean of its block of values."""
    size = min(LEAST_ROWS, ordered.shape[-1])
    runs = sliding_window_view(ordered, size, axis=-1)
    last_run = runs.shape[-2] - 1
    means = runs[..., np.minimum(positions // size * size, last_run), :].mean(-1, dtype=float)
    runs_around = runs[..., (positions[:, None] - np.arange(size)).clip(0, last_run), :]
    is_shared = (runs_around[..., 0] == runs_around[..., -1]).any(-1)
    return np.where(is_shared, ordered[..., positions], means).astype(ordered.dtype)


def power_of_two_above(magnitudes: np.ndarray | float) -> np.ndarray:
    """The least power of two that reaches each magnitude. 0 stays 0."""
    with np.errstate(divide="ignore"):
        return 2.0 ** np.ceil(np.log2(magnitudes))
