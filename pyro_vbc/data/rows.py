"""Encoded inputs, from which batches are taken."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_BATCH_VALUES = 1 << 22


@dataclass(frozen=True)
class Rows:
    """Whether they lie in memory, in a sparse matrix or on disk, rows become a tensor a batch at a time."""

    length: int
    fetch: Callable[[np.ndarray | slice], np.ndarray]
    random_crops: Callable[[np.ndarray, int], np.ndarray] | None = None
    """Image files only: ImageNet's random resized crops of the full-size pictures, for a seed."""
    on_disk: bool = False
    prepared: bool = False
    """Whether the rows have been through the encoder's stem already."""
    source: "Rows | None" = None
    """Of rows that have been through the stem or the whole encoder: all of them as they were before."""

    @classmethod
    def of(cls, array: np.ndarray, prepared: bool = False) -> "Rows":
        return cls(len(array), array.__getitem__, prepared=prepared)

    def __len__(self) -> int:
        return self.length

    @property
    def row_values(self) -> int:
        """How many values one row has."""
        return self.fetch(slice(0, 1)).size

    def take(self, indices: np.ndarray | slice) -> Tensor:
        return to_tensor(self.fetch(indices))

    def subset(self, indices: np.ndarray) -> "Rows":
        crops = self.random_crops
        return replace(
            self,
            length=len(indices),
            fetch=lambda rows: self.fetch(indices[rows]),
            random_crops=(lambda rows, seed: crops(indices[rows], seed)) if crops else None,
        )

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.length, size):
            yield self.take(slice(start, start + size))

    def digest(self, y: Tensor, most_values: int = 20_000_000) -> str:
        """A hash of all labels and of evenly spaced rows. It does not depend on how a file spelt them."""
        chosen = subsample_evenly(np.arange(len(self)), max(64, most_values // self.row_values))
        digest = hashlib.sha256(y.numpy().tobytes() + str(len(self)).encode())
        for batch in self.subset(chosen).batches(1024):
            digest.update(batch.contiguous().numpy().tobytes())
        return digest.hexdigest()

    def hashes(self) -> np.ndarray:
        """[N] int64, equal where rows are. A row cannot be read back from its hash."""
        digests = []
        for batch in self.in_batches():
            values = batch.contiguous().numpy() + 0  # this makes -0.0 equal to 0.0
            digests += [hashlib.sha256(row).digest()[:8] for row in values]
        return np.frombuffer(b"".join(digests), "<i8").astype(np.int64)

    def in_batches(self) -> Iterator[Tensor]:
        """All rows in order, a few megabytes at a time."""
        return self.batches(max(1, min(2048, _BATCH_VALUES // self.row_values)))


def subsample_evenly(indices: np.ndarray, most: int) -> np.ndarray:
    """At most this many of the indices, evenly spaced."""
    return indices if len(indices) <= most else indices[np.linspace(0, len(indices) - 1, most).astype(int)]


def to_tensor(batch: np.ndarray) -> Tensor:
    """Vectors [B, D] as they are; images [B, H, W, C] as [B, C, H, W] in channels-last memory."""
    if batch.dtype != np.uint8 or batch.ndim == 2:
        batch = batch.astype(np.float32, copy=False)
    batch = np.require(batch, requirements=["C", "W"])
    # NumPy calls a reversed axis of length 1 contiguous, and torch refuses it.
    tensor = torch.from_numpy(batch.copy() if min(batch.strides) < 0 else batch)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
