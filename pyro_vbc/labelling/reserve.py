"""Keeps the random rows of every round a sample of the whole pool.

Choosing takes the hard rows out of a pool, so a random draw from what is left would be too easy.
A quarter of the pool is therefore a reserve, from which rows are only ever drawn at random.
A hash of its cells decides whether a row is in the reserve, so every round finds the same reserve.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_vbc.data.digests import row_keys
from pyro_vbc.data.examples import Inputs

RESERVED_SHARE = 0.25


class Labelled(NamedTuple):
    """A hash for each row that has a label already. A row with several labelled copies has several."""

    at_random: np.ndarray
    chosen: np.ndarray


class OpenRows(NamedTuple):
    """The positions of a pool's rows that have no label yet."""

    reserved: np.ndarray
    others: np.ndarray


def open_rows(inputs: Inputs, hashes: np.ndarray, labelled: Labelled) -> OpenRows:
    """`hashes` [N] are those of the encoded inputs. Each labelled row closes one copy in the pool."""
    keys = row_keys(inputs)
    lots = pd.util.hash_pandas_object(pd.DataFrame({"key": keys, "copy": _copy_numbers(keys)}), index=False)
    is_reserved = lots.to_numpy() < RESERVED_SHARE * 2**64
    is_open = np.ones(len(hashes), bool)
    # Random rows came from the reserve, and chosen rows from the rest, as long as those had a copy.
    for closing, was_preferred in ((labelled.at_random, is_reserved), (labelled.chosen, ~is_reserved)):
        order = np.flatnonzero(is_open)
        order = order[np.argsort(~was_preferred[order], kind="stable")]
        labelled_copies = pd.Series(closing).value_counts().reindex(hashes[order], fill_value=0).to_numpy()
        is_open[order[_copy_numbers(hashes[order]) < labelled_copies]] = False
    return OpenRows(np.flatnonzero(is_open & is_reserved), np.flatnonzero(is_open & ~is_reserved))


def drawn_from(rows: np.ndarray, hashes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `size` of the rows, at random. Of equal rows it takes the first, as `open_rows` will assume."""
    drawn_copies = pd.Series(rng.permutation(hashes[rows])[:size]).value_counts()
    return rows[_copy_numbers(hashes[rows]) < drawn_copies.reindex(hashes[rows], fill_value=0).to_numpy()]


def _copy_numbers(values: np.ndarray) -> np.ndarray:
    """[N], how many earlier values equal each one."""
    return pd.Series(values).groupby(values).cumcount().to_numpy()
