"""Atomic writes, which either complete or leave the old file as it was, and a lock on a folder."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pyro_vbc.errors import InputError


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. If the block succeeds, what was written there takes the place of `path`."""
    resolved = path.resolve()
    is_device = path.exists() and not path.is_file()  # a pipe or a device must not be renamed over
    scratch = path if is_device else _scratch_beside(resolved)
    try:
        yield scratch
        if not is_device:
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(resolved)
    except OSError as error:
        # A full disk gives no name, and the scratch file's name would mean nothing to the user.
        if error.errno and error.filename in (None, str(scratch)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        if not is_device:
            scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """Yields a new hidden folder, and removes it afterwards.

    A `TemporaryDirectory` is private, and on Windows a file that is moved out of one stays private.
    """
    folder = _scratch_beside(beside)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class InUse(InputError):
    """Another process or thread is writing to the folder."""


@contextmanager
def locked(folder: Path, wait: float = 0) -> Iterator[None]:
    """Creates the folder, and locks it against other writers. A new folder that stays empty is removed."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
    try:
        lock.acquire(wait)
    except Timeout:
        raise InUse(f"{folder} is being written by another command: wait for it, or choose another") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1:
                os.unlink(lock.lock_file)
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def to_json(value: Any) -> str:
    """Strict JSON. NaN and infinity, such as a rate over no rows, become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2) + "\n"
