"""Encoded inputs, from which batches are taken."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Whether they lie in memory, in a sparse matrix or on disk, rows become a tensor a batch at a time."""

    length: int
    fetch: Callable[[np.ndarray | slice], np.ndarray]
    random_crops: Callable[[np.ndarray, int], np.ndarray] | None = None
    """Image files only: ImageNet's random resized crops of the full-size pictures, for a seed."""
    on_disk: bool = False

    @classmethod
    def of(cls, array: np.ndarray) -> "Rows":
        return cls(len(array), array.__getitem__)

    def __len__(self) -> int:
        return self.length

    def take(self, indices: np.ndarray | slice) -> Tensor:
        return to_tensor(self.fetch(indices))

    def subset(self, indices: np.ndarray) -> "Rows":
        crops = self.random_crops
        return Rows(
            len(indices),
            lambda rows: self.fetch(indices[rows]),
            (lambda rows, seed: crops(indices[rows], seed)) if crops else None,
            self.on_disk,
        )

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.length, size):
            yield self.take(slice(start, start + size))


def to_tensor(batch: np.ndarray) -> Tensor:
    """Vectors [B, D] as they are; images [B, H, W, C] as [B, C, H, W] in channels-last memory."""
    if batch.dtype != np.uint8 or batch.ndim == 2:
        batch = batch.astype(np.float32, copy=False)
    batch = np.require(batch, requirements=["C", "W"])
    # NumPy calls a reversed axis of length 1 contiguous, and torch refuses it.
    tensor = torch.from_numpy(batch.copy() if min(batch.strides) < 0 else batch)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
