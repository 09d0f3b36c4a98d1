"""Shuffled, sharded and augmented training batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import to_tensor
from pyro_vbc.data.targets import Targets
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.augment import augmented, blended
from pyro_vbc.training.augmix import augmixed
from pyro_vbc.utils.devices import to_device

Batch = tuple[Tensor, Targets, int]
"""The stem's output, its targets, and the number of rows over all ranks and members."""


def batches(
    data: TrainingSet, steps: int, plan: Plan, stem: nn.Module, device: torch.device, seed: int, epoch: int
) -> Iterator[Batch]:
    """One epoch of this rank's batches. With several members, inputs and targets have a member axis.

    All batches have one size, so there is never a last batch of one row, and nothing to recompile.
    The few rows left over differ from epoch to epoch.
    """
    rows = data.rows
    indices = data.epoch_rows(plan.members)
    ranks = distributed.world_size()
    batch_size = max(min(map(len, indices)) // steps, 2 * ranks)
    rng = np.random.default_rng(seed)
    shuffled = [rng.permutation(_resampled(positions, data.weights, rng)) for positions in indices]
    order = np.stack([np.resize(positions, (steps, batch_size)) for positions in shuffled], 1)
    shards = order[..., distributed.rank() :: ranks].reshape(steps, -1)
    batch_shape = (len(indices), -1) if len(indices) > 1 else (-1,)
    # Rows that can crop while they are read leave only the flip to do.
    crops = rows.random_crops if plan.augment == "resized-crop" else None
    augment = "flip" if crops else plan.augment

    def load(shard: np.ndarray) -> Tensor:
        return to_tensor(crops(shard, seed)) if crops else rows.take(shard)

    loaded = _prefetched(load, shards) if rows.on_disk or crops else map(load, shards)
    for step, (shard, batch) in enumerate(zip(shards, loaded, strict=True)):
        x = to_device(batch, device)
        if plan.augmix:
            x = augmixed(x, plan.augmix)
        if augment != "none":
            mirrored = None
            if plan.alternate_flips:
                mirrored = to_device(torch.from_numpy((shard + epoch) % 2 == 1), device)
            x = augmented(x, augment, plan.shift, mirrored)
        positions = shard.reshape(batch_shape)
        if plan.mixup:
            x, shares = blended(x.unflatten(0, batch_shape), plan.mixup)
            x = x.flatten(0, -4)
            targets = _blended_targets(data, positions, shares)
        else:
            targets = data.targets(positions, device)
        if epoch + step / steps < plan.balancing * plan.epochs:
            targets = replace(targets, keeps_shares=True)
        if not rows.prepared:
            x = stem(x)
        yield x.unflatten(0, batch_shape), targets, batch_size * len(indices)


def _blended_targets(data: TrainingSet, positions: np.ndarray, shares: Tensor) -> Targets:
    """Each row's own target, and then that of the row before it, of which its input has this share.

    Under a Gaussian prior, the two weighted terms are the KL term toward the blend of the two means,
    up to a constant.
    """
    both = np.concatenate([positions, np.roll(positions, 1, -1)], -1)
    weights = torch.cat([1 - shares, shares], -1).clamp(min=1e-9)  # Pyro refuses a scale of 0
    return replace(data.targets(both, shares.device), weights=weights)


def _resampled(rows: np.ndarray, weights: Tensor | None, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: the same number of rows, each repeated in proportion to its weight.

    A heavy row comes often and is not scaled up, so no single step is large.
    """
    if weights is None:
        return rows
    rows = rng.permutation(rows)
    cumulative = weights.numpy()[rows].cumsum(dtype=float)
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
