"""Keeps a pretrained backbone's features on disk, so that no row is encoded twice in rounds of labelling."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.readers.named import cache_folder

_NO_CACHE = (OSError, RuntimeError, sqlite3.Error)
"""A fit must work without the cache. RuntimeError means that the user has no home folder."""


class BackboneCache:
    """One SQLite file for each backbone, from a hash of an encoded row to its features."""

    def __init__(self, backbone: nn.Module, settings: object) -> None:
        """`settings` are whatever else decides the features, such as the pooling."""
        digest = hashlib.sha256(repr(settings).encode())
        for parameter in backbone.parameters():
            digest.update(parameter.detach().flatten()[:4096].cpu().numpy().tobytes())
        self.database = sqlite3.connect(":memory:")
        with suppress(*_NO_CACHE):
            folder = cache_folder() / "features"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.database = sqlite3.connect(folder / f"{digest.hexdigest()[:24]}.sqlite", timeout=30)
        with suppress(*_NO_CACHE):
            self.database.execute("PRAGMA synchronous = OFF")
            self.database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")

    def close(self) -> None:
        self.database.close()

    def through(self, encode: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """`encode(batch)`, computed only for the rows that the cache lacks."""
        keys = [_key(row) for row in batch.cpu().contiguous().numpy()]
        values: list[bytes | None] = [None] * len(keys)
        with suppress(*_NO_CACHE):
            for position, key in enumerate(keys):
                found = self.database.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone()
                values[position] = found and found[0]
        missing = [position for position, value in enumerate(values) if value is None]
        if missing:
            for position, features in zip(missing, encode(batch[missing]).cpu().numpy(), strict=True):
                values[position] = features.tobytes()
            with suppress(*_NO_CACHE), self.database:
                new = [(keys[position], values[position]) for position in missing]
                self.database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", new)
        joined = np.frombuffer(bytearray().join(filter(None, values)), np.float32)
        return torch.from_numpy(joined).view(len(keys), -1).to(batch.device)


def _key(row: np.ndarray) -> bytes:
    """A text's padding does not count, since its length depends on the other texts of a fit."""
    row = row[row > 0] if row.ndim == 1 else row
    return hashlib.sha256(f"{row.dtype}{row.shape}".encode() + row.tobytes()).digest()[:16]
