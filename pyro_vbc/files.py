"""Writes that either happen whole or leave the old file as it was."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyro_vbc.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. If the block succeeds, what was written there takes the place of `path`."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be renamed over
        yield path
        return
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Called before the work whose result goes to `path`."""
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise InputError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
        )


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def to_json(value: Any) -> str:
    """Strict JSON: what is undefined, such as a rate over no rows, is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2) + "\n"
