"""Opens compressed files and ZIP archives, and refuses those that unpack to an unreasonable size."""

import atexit
import bz2
import gzip
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from pyro_vbc.data.limits import MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO
from pyro_vbc.errors import InputError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_BYTES = 1 << 24
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
_ARCHIVE_OF_FOLDER: dict[Path, Path] = {}


def format_suffix(path: Path) -> str:
    """The suffix that names the format: .csv for both t.csv and t.csv.gz."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """The contents of a plain or compressed file, or only the first `most` bytes."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    with path.open("rb") as packed, _naming_damage(path), (decompress or nullcontext)(packed) as file:
        if most or not decompress:
            return file.read(most or -1)
        return _read_within_limit(path, packed, file)


def _read_within_limit(path: Path, packed: IO[bytes], file: IO[bytes]) -> bytes:
    """The size is checked as the file unpacks, since such a file need not state it."""
    chunks: list[bytes] = []
    while chunk := file.read(_CHUNK_BYTES):
        chunks.append(chunk)
        _check_size(path, packed.tell(), len(chunks) * _CHUNK_BYTES)
    return b"".join(chunks)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for a password or an unknown compression, and ValueError for bad offsets.
    except (*_DAMAGE, zipfile.BadZipFile, RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or getattr(error, "errno", None):
            raise
        raise InputError(f"{path} is cut short or is not a {path.suffix} file ({error})") from error


def _check_size(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed):
        raise InputError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB and {MAX_UNPACKED_RATIO} times "
            "its own size, which is the limit: if that is as it should be, unpack it yourself"
        )


def check_unpacked_size(path: Path) -> None:
    """Refuses a ZIP archive past the limit. Workbooks and .npz files are ZIP archives too."""
    # The reader of each format reports a file that is damaged, or is no archive.
    with suppress(zipfile.BadZipFile, NotImplementedError, UnicodeError), zipfile.ZipFile(path) as archive:
        _check_size(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))


def unpacked(archive: Path) -> Path:
    """A folder with the files of a ZIP archive. It has the archive's name, and is deleted at exit."""
    status = archive.stat()
    return _unpack(archive.resolve(), status.st_size, status.st_mtime_ns)


@cache
def _unpack(archive: Path, *version: int) -> Path:
    check_unpacked_size(archive)
    scratch = tempfile.mkdtemp(prefix="pyro-vbc-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = Path(scratch, archive.name)
    folder.mkdir()
    _ARCHIVE_OF_FOLDER[folder] = archive
    # zipfile writes nothing outside the folder, and no more of a member than its stated size.
    with _naming_damage(archive), zipfile.ZipFile(archive) as file:
        file.extractall(folder)
    return folder


def with_archive_names(message: str) -> str:
    """Puts each archive in place of its temporary folder, which is gone by the time the user looks."""
    for folder, archive in _ARCHIVE_OF_FOLDER.items():
        message = message.replace(str(folder), str(archive))
    return message


def inside_any_archive(path: Path) -> Path:
    """The unpacked file for a path such as photos.zip/cat/1.jpg. Any other path is returned as it is."""
    if ".zip" in str(path.parent).lower():
        for parent in path.parents:
            if parent.suffix.lower() == ".zip" and parent.is_file():
                return unpacked(parent) / path.relative_to(parent)
    return path
