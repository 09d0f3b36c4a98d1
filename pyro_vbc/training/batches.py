"""Shuffled, sharded and augmented training batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows, to_tensor
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.augment import augmented, blended
from pyro_vbc.training.augmix import augmixed
from pyro_vbc.utils.devices import to_device

Batch = tuple[Tensor, Tensor, int, Tensor | None]
"""The stem's output, the labels, the number of rows over all ranks and members, and the mixup shares.

A mixup share is the part of an input that comes from the row before it. Without mixup, the shares are None.
"""


def batches(
    rows: Rows,
    y: Tensor,
    indices: list[np.ndarray],
    steps: int,
    plan: Plan,
    stem: nn.Module,
    device: torch.device,
    weights: np.ndarray,
    seed: int,
    epoch: int,
) -> Iterator[Batch]:
    """One epoch of this rank's batches.

    `indices` are each member's training rows. With several members, inputs and labels have a member axis.
    `weights` are [N], or empty if all rows count alike.

    All batches have one size, so there is never a last batch of one row, and nothing to recompile.
    The few rows left over differ from epoch to epoch.
    """
    ranks = distributed.world_size()
    batch_size = max(min(map(len, indices)) // steps, 2 * ranks)
    rng = np.random.default_rng(seed)
    shuffled = [rng.permutation(_resampled(positions, weights, rng)) for positions in indices]
    order = np.stack([np.resize(positions, (steps, batch_size)) for positions in shuffled], 1)
    shards = order[..., distributed.rank() :: ranks].reshape(steps, -1)
    batch_shape = (len(indices), -1) if len(indices) > 1 else (-1,)
    # Rows that can crop while they are read leave only the flip to do.
    crops = rows.random_crops if plan.augment == "resized-crop" else None
    augment = "flip" if crops else plan.augment

    def load(shard: np.ndarray) -> Tensor:
        return to_tensor(crops(shard, seed)) if crops else rows.take(shard)

    loaded = _prefetched(load, shards) if rows.on_disk or crops else map(load, shards)
    for shard, batch in zip(shards, loaded, strict=True):
        x = to_device(batch, device)
        if plan.augmix:
            x = augmixed(x, plan.augmix)
        if augment != "none":
            mirrored = None
            if plan.alternate_flips:
                mirrored = to_device(torch.from_numpy((shard + epoch) % 2 == 1), device)
            x = augmented(x, augment, plan.shift, mirrored)
        mixup_share = None
        if plan.mixup:
            x, mixup_share = blended(x.unflatten(0, batch_shape), plan.mixup)
            x = x.flatten(0, -4)
        if not rows.prepared:
            x = stem(x)
        labels = to_device(y[shard], device).unflatten(0, batch_shape)
        yield x.unflatten(0, batch_shape), labels, batch_size * len(indices), mixup_share


def _resampled(rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: the same number of rows, each repeated in proportion to its weight.

    A heavy row comes often and is not scaled up, so no single step is large.
    """
    if not len(weights):
        return rows
    rows = rng.permutation(rows)
    cumulative = weights[rows].cumsum(dtype=float)
    points = (np.arange(len(rows)) + rng.random()) / len(rows) * cumulative[-1]
    return rows[cumulative.searchsorted(points)]


def _prefetched(load: Callable[[np.ndarray], Tensor], shards: np.ndarray) -> Iterator[Tensor]:
    """Reads the next batch from disk while this one trains."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(load, shards[0])
        for shard in shards[1:]:
            ready = pending.result()
            pending = pool.submit(load, shard)
            yield ready
        yield pending.result()
