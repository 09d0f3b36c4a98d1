"""Shuffled, sharded and augmented training batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows, to_tensor
from pyro_vbc.devices import to_device
from pyro_vbc.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.augment import augmented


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
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """One epoch: this rank's prepared inputs, their labels, and the number of rows of all ranks and members.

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
        if kind != "none":
            x = augmented(x, kind, plan.shift)
        x, labels = x if rows.prepared else stem(x), to_device(y[shard], device)
        if len(indices) > 1:
            x, labels = (tensor.unflatten(0, (len(indices), -1)) for tensor in (x, labels))
        yield x, labels, size * len(indices)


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
