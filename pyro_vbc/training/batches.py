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
"""Prepared inputs, their labels, the number of rows of all ranks and members, and under mixup the part of
each input that comes from the row before it."""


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
    size, rng = max(min(map(len, indices)) // steps, 2 * ranks), np.random.default_rng(seed)
    order = np.stack(
        [np.resize(rng.permutation(_repeated(own, weights, rng)), (steps, size)) for own in indices], 1
    )
    shards = order[..., distributed.rank() :: ranks].reshape(steps, -1)
    crops = rows.random_crops if plan.augment == "resized-crop" else None
    kind = "flip" if crops else plan.augment

    def load(shard: np.ndarray) -> Tensor:
        return to_tensor(crops(shard, seed)) if crops else rows.take(shard)

    loaded = _ahead(load, shards) if rows.on_disk or crops else map(load, shards)
    for shard, batch in zip(shards, loaded, strict=True):
        x = to_device(batch, device)
        x = augmixed(x, plan.augmix) if plan.augmix else x
        if kind != "none":
            turn = torch.from_numpy((shard + epoch) % 2 == 1)
            x = augmented(x, kind, plan.shift, to_device(turn, device) if plan.alternate_flips else None)
        members, mixup_share = (len(indices), -1) if len(indices) > 1 else (-1,), None
        if plan.mixup:
            x, mixup_share = blended(x.unflatten(0, members), plan.mixup)
            x = x.flatten(0, -4)
        x, labels = x if rows.prepared else stem(x), to_device(y[shard], device)
        yield x.unflatten(0, members), labels.unflatten(0, members), size * len(indices), mixup_share


def _repeated(rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As many rows, each in proportion to its weight. A heavy row comes often, so no one step is large."""
    if not len(weights):
        return rows
    rows = rng.permutation(rows)
    ends = weights[rows].cumsum(dtype=float)
    return rows[ends.searchsorted((np.arange(len(rows)) + rng.random()) / len(rows) * ends[-1])]


def _ahead(load: Callable[[np.ndarray], Tensor], shards: np.ndarray) -> Iterator[Tensor]:
    """Reads the next batch from disk while this one trains."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(load, shards[0])
        for shard in shards[1:]:
            ready, coming = coming.result(), pool.submit(load, shard)
            yield ready
        yield coming.result()
