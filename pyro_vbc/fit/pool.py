"""Encodes the unlabelled rows that a fit learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import warn
from pyro_vbc.fit.stem_output import through_stem
from pyro_vbc.predictor.predictor import Predictor

MOST_ROWS = 50_000
"""A larger pool is sampled, since the time to find neighbours grows with the square of the rows."""


class Pool(NamedTuple):
    rows: Rows
    """Encoded as the fit's labelled rows are."""
    total: int
    """How many unlabelled rows there were before any sampling."""


def encode_pool(
    predictor: Predictor,
    examples: Examples,
    rows: Rows,
    progress: bool = False,
    held_out: Sequence[Rows] = (),
) -> Pool | None:
    """The examples' pools, without the rows that are also among the labelled `rows` or the `held_out` ones.

    A held-out row must be as new to the network as the rows that it will be given later.
    """
    if not examples.pools:
        return None
    if not predictor.task.is_multiclass or predictor.network.likelihood.has_label_noise():
        count = sum(map(len, examples.pools))
        warn(f"{count:,} rows have no label and are left out: label sets and noisy labels cannot use them")
        return None
    pool = Rows.joined([predictor.schema.encode(part.inputs, Missing()) for part in examples.pools])
    labelled = np.concatenate([part.hashes() for part in (rows.source or rows, *held_out)])
    sampled = np.sort(np.random.default_rng(predictor.config.seed).permutation(len(pool))[:MOST_ROWS])
    kept = sampled[~np.isin(pool.subset(sampled).hashes(), labelled)]
    if not len(kept):
        return None
    total = len(pool) - len(sampled) + len(kept)
    pool = pool.subset(kept)
    return Pool(through_stem(predictor, pool, progress) if rows.prepared else pool, total)
