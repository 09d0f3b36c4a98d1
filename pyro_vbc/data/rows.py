"""Encoded inputs, from which batches are taken."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_BATCH_VALUES = 1 << 22
_SAMPLE_VALUES = 20_000_000


@dataclass(frozen=True)
class Rows:
    """Encoded rows that become tensors a batch at a time. They may be dense, sparse or still on disk."""

    length: int
    fetch: Callable[[np.ndarray | slice], np.ndarray]
    """Maps row positions to a batch: vectors [B, D] or images [B, H, W, C]."""
    random_crops: Callable[[np.ndarray, int], np.ndarray] | None = None
    """Only for image files. Maps row positions and a seed to random resized crops of the full images."""
    on_disk: bool = False
    prepared: bool = False
    """Whether the rows have been through the encoder's stem already."""
    source: "Rows | None" = None
    """If these rows are the output of the stem or of the whole encoder, all the rows that were its input."""
    subgroups: np.ndarray | None = None
    """[N], the code of each row's subgroup, if the schema has subgroups and the rows had their columns."""
    malformed: np.ndarray | None = None
    """[N] texts that say why a row could not be read, and is blank here. They are empty for sound rows."""

    @classmethod
    def of(cls, array: np.ndarray, prepared: bool = False) -> "Rows":
        return cls(len(array), array.__getitem__, prepared=prepared)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """The rows of all parts, one after the other."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts)])
        everything = np.arange(starts[-1])

        def fetch(indices: np.ndarray | slice) -> np.ndarray:
            positions = everything[indices]
            owners = starts.searchsorted(positions, "right") - 1
            pieces = [parts[i].fetch(positions[owners == i] - starts[i]) for i in np.unique(owners)]
            if len({piece.dtype for piece in pieces}) > 1 and pieces[0].ndim > 2:  # pixels of two scales
                pieces = [piece / np.float32(255) if piece.dtype == np.uint8 else piece for piece in pieces]
            return np.concatenate(pieces)[owners.argsort(kind="stable").argsort()]

        return cls(
            len(everything), fetch, on_disk=any(part.on_disk for part in parts), prepared=parts[0].prepared
        )

    def __len__(self) -> int:
        return self.length

    @property
    def row_values(self) -> int:
        """How many values one row has."""
        return self.fetch(slice(0, 1)).size

    @property
    def sample_size(self) -> int:
        """How many of these rows a sample may have, if it is to be held in memory."""
        fewest = max(4, min(64, 3 * _SAMPLE_VALUES // self.row_values))
        return max(fewest, min(100_000, _SAMPLE_VALUES // self.row_values))

    def take(self, indices: np.ndarray | slice) -> Tensor:
        return to_tensor(self.fetch(indices))

    def subset(self, indices: np.ndarray) -> "Rows":
        crops = self.random_crops
        return replace(
            self,
            length=len(indices),
            fetch=lambda rows: self.fetch(indices[rows]),
            random_crops=(lambda rows, seed: crops(indices[rows], seed)) if crops else None,
            subgroups=None if self.subgroups is None else self.subgroups[indices],
            malformed=None if self.malformed is None else self.malformed[indices],
        )

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.length, size):
            yield self.take(slice(start, start + size))

    def digest(self, y: Tensor, max_values: int = 20_000_000) -> str:
        """A hash of all labels and of evenly spaced rows. It does not depend on the file's format."""
        chosen = subsample_evenly(np.arange(len(self)), max(64, max_values // self.row_values))
        digest = hashlib.sha256(y.numpy().tobytes() + str(len(self)).encode())
        for batch in self.subset(chosen).batches(1024):
            digest.update(batch.contiguous().numpy().tobytes())
        return digest.hexdigest()

    def hashes(self) -> np.ndarray:
        """[N] int64 hashes, equal for equal rows. A row cannot be recovered from its hash."""
        digests = []
        for batch in self.in_batches():
            values = batch.contiguous().numpy() + 0  # this makes -0.0 equal to 0.0
            digests += [hashlib.sha256(row).digest()[:8] for row in values]
        return np.frombuffer(b"".join(digests), "<i8").astype(np.int64)

    def in_batches(self) -> Iterator[Tensor]:
        """All rows in order, a few megabytes at a time."""
        return self.batches(max(1, min(2048, _BATCH_VALUES // self.row_values)))


def subsample_evenly(indices: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of the indices, evenly spaced."""
    if len(indices) <= limit:
        return indices
    return indices[np.linspace(0, len(indices) - 1, limit).astype(int)]


def to_tensor(batch: np.ndarray) -> Tensor:
    """Vectors [B, D] keep their shape. Images [B, H, W, C] become [B, C, H, W] in channels-last memory."""
    if batch.dtype != np.uint8 or batch.ndim == 2:
        batch = batch.astype(np.float32, copy=False)
    batch = np.require(batch, requirements=["C", "W"])
    # NumPy calls a reversed axis of length 1 contiguous, and torch refuses it.
    tensor = torch.from_numpy(batch.copy() if min(batch.strides) < 0 else batch)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
