"""Shuffled, sharded and augmented training batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows, to_tensor
from pyro_vbc.training import distributed
from pyro_vbc.training.augment import augmented
from pyro_vbc.training.devices import to_device
from pyro_vbc.training.recipe import Recipe


@dataclass(frozen=True)
class Batches:
    rows: Rows
    y: Tensor
    indices: np.ndarray
    """The rows to train on."""
    steps: int
    recipe: Recipe
    stem: Callable[[Tensor], Tensor]
    device: torch.device

    def __call__(self, seed: int) -> Iterator[tuple[Tensor, Tensor, int]]:
        """One epoch of (this rank's prepared inputs, their labels, the rows that all ranks have).

        All batches have one size, so there is never a last batch of one row, and nothing to recompile.
        The few rows left over differ from epoch to epoch.
        """
        ranks = distributed.world_size()
        size = max(len(self.indices) // self.steps, 2 * ranks)
        order = np.resize(np.random.default_rng(seed).permutation(self.indices), (self.steps, size))
        shards = order[:, distributed.rank() :: ranks]
        crops = self.rows.random_crops if self.recipe.augment == "resized-crop" else None
        kind = "flip" if crops else self.recipe.augment

        def load(shard: np.ndarray) -> Tensor:
            return to_tensor(crops(shard, seed)) if crops else self.rows.take(shard)

        loaded = _ahead(load, shards) if self.rows.on_disk or crops else map(load, shards)
        for shard, batch in zip(shards, loaded, strict=True):
            x = to_device(batch, self.device)
            if kind != "none":
                x = augmented(x, kind, self.recipe.shift)
            yield self.stem(x), to_device(self.y[shard], self.device), size


def _ahead(load: Callable[[np.ndarray], Tensor], shards: np.ndarray) -> Iterator[Tensor]:
    """Reads the next batch from disk while this one trains."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(load, shards[0])
        for shard in shards[1:]:
            ready, coming = coming.result(), pool.submit(load, shard)
            yield ready
        yield coming.result()
