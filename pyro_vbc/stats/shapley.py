"""Shapley values of one row against background rows: exact for few features, and sampled for many.

A feature is present if it has the row's own value, and absent if it has a background row's.
Shapes: K background rows, F features, C outputs.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

Model = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps positions of background rows [n], and which features are present [n, F], to the outputs [n, C]."""

_CHUNK_VALUES = 1 << 22


def exact_values(model: Model, differs: np.ndarray, absent: np.ndarray, present: np.ndarray) -> np.ndarray:
    """[F, C], from every subset of the features.

    `differs` [K, F] marks where a background row differs from the row.
    `absent` [K, C] is the output for each background row, and `present` [C] the output for the row.
    """
    num_background, num_features = differs.shape
    bits = 1 << np.arange(num_features)
    subsets = np.arange(1 << num_features)
    is_member = (subsets[:, None] & bits) > 0
    # A feature that is the same in both rows changes nothing, so many subsets give the same input.
    effective = subsets & (differs @ bits)[:, None]
    is_whole_row = effective == effective[:, -1:]
    outputs = np.where(is_whole_row[..., None], present, absent[:, None])
    background, subset = np.nonzero((effective == subsets) & (effective > 0) & ~is_whole_row)
    if len(subset):
        outputs[background, subset] = model(background, is_member[subset])
    mean_outputs = outputs[np.arange(num_background)[:, None], effective].mean(0, dtype=float)

    weights = np.array(
        [1 / (num_features * math.comb(num_features - 1, size)) for size in range(num_features)]
    )
    values = []
    for bit, has_feature in zip(bits, is_member.T, strict=True):
        without = subsets[~has_feature]
        gains = mean_outputs[without | bit] - mean_outputs[without]
        values.append(weights[is_member[without].sum(1)] @ gains)
    return np.array(values)


def sampled_values(
    model: Model, differs: np.ndarray, absent: np.ndarray, present: np.ndarray, pairs: int
) -> np.ndarray:
    """[F, C], from paths that turn a background row into the row, one feature at a time.

    Each background row gets `pairs` random orders, and their reverses. A path's steps add up to the whole
    change, so the values do too. The other arguments are as in `exact_values`.
    """
    num_background, num_features = differs.shape
    orders, ranks = _orders(num_background * pairs, num_features)
    background_of_path = np.arange(len(orders)) % num_background
    # A step that changes nothing is left out. In a sparse table that is nearly every step.
    path, step = np.nonzero(differs[background_of_path[:, None], orders])
    values = np.zeros((num_features, len(present)))
    if not len(path):
        return values
    is_first = np.diff(path, prepend=-1) > 0
    is_last = np.roll(is_first, -1)
    after = np.tile(present, (len(path), 1))
    midway = np.flatnonzero(~is_last)
    chunk_steps = max(1, _CHUNK_VALUES // num_features)
    for start in range(0, len(midway), chunk_steps):
        chunk = midway[start : start + chunk_steps]
        after[chunk] = model(background_of_path[path[chunk]], ranks[path[chunk]] <= step[chunk, None])
    before = np.where(is_first[:, None], absent[background_of_path[path]], np.roll(after, 1, 0))
    np.add.at(values, orders[path, step], after.astype(float) - before)
    return values / len(orders)


@lru_cache(4)
def _orders(pairs: int, num_features: int) -> tuple[np.ndarray, np.ndarray]:
    """[2 × pairs, F] twice: the features in each path's order, and each feature's place in that order.

    All rows share the orders, so a row's values do not depend on its batch.
    """
    in_order = np.tile(np.arange(num_features, dtype=np.int32), (pairs, 1))
    orders = np.random.default_rng(0).permuted(in_order, axis=1)
    orders = np.concatenate([orders, orders[:, ::-1]])
    return orders, orders.argsort(1).astype(np.int32)
