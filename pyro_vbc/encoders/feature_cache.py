"""Keeps a pretrained backbone's features on disk, so that no row is encoded twice in rounds of labelling."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.readers.named import cache_folder

_NO_CACHE = (OSError, RuntimeError, sqlite3.Error)
"""All must work without the cache. RuntimeError means that the user has no home folder."""


class BackboneCache:
    """One SQLite file for each backbone, from a hash of an encoded row to its features."""

    def __init__(self, backbone: nn.Module, settings: object) -> None:
        """`settings` are whatever else decides the features, such as the pooling."""
        digest = hashlib.sha256(repr(settings).encode())
        # A state dict would not do: its order changes when a run is saved and opened.
        for tensor in (*backbone.parameters(), *backbone.buffers()):
            digest.update(tensor.detach().flatten().cpu().contiguous().numpy().data)
        self.name = digest.hexdigest()[:24]

    @property
    def path(self) -> Path:
        return cache_folder() / "features" / f"{self.name}.sqlite"

    def through(self, encode: Callable[[Tensor], Tensor], batch: Tensor, remember: bool = True) -> Tensor:
        """`encode(batch)`, computed once for each distinct row that the cache lacks."""
        if not len(batch):
            return encode(batch)
        keys = [_key(row) for row in batch.cpu().contiguous().numpy()]
        known = self._read(keys)
        missing = {key: position for position, key in enumerate(keys) if key not in known}
        if missing:
            features = encode(batch[list(missing.values())]).cpu().numpy()
            new = {key: row.tobytes() for key, row in zip(missing, features, strict=True)}
            known |= new
            if remember:
                self._write(new)
        joined = np.frombuffer(bytearray().join(known[key] for key in keys), np.float32)
        return torch.from_numpy(joined).view(len(keys), -1).to(batch.device)

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        known: dict[bytes, bytes] = {}
        with suppress(*_NO_CACHE), closing(self._open("ro")) as database:
            for key in keys:
                known.update(database.execute("SELECT key, value FROM features WHERE key = ?", (key,)))
        return known

    def _write(self, features: dict[bytes, bytes]) -> None:
        with suppress(*_NO_CACHE):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(self._open("rwc")) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
                database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", features.items())

    def _open(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(f"{self.path.absolute().as_uri()}?mode={mode}", timeout=30, uri=True)


def _key(row: np.ndarray) -> bytes:
    """A text's padding does not count, since its length depends on the other texts of a fit."""
    row = row[row > 0] if row.ndim == 1 else row
    return hashlib.sha256(f"{row.dtype}{row.shape}".encode() + row.tobytes()).digest()[:16]
