"""Reads NumPy files and folders of IDX files."""

import math
import re
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import Examples, FileLayout
from pyro_vbc.data.readers.compression import check_unpacked_size, read_bytes
from pyro_vbc.data.readers.memory import as_examples, as_inputs
from pyro_vbc.errors import InputError, listing

_INPUT_KEYS = ("x", "images", "features", "embeddings", "data")
_LABEL_KEYS = ("y", "labels", "label", "target", "targets")
_IDX_NAME = re.compile(r"^[^.].*idx\d-ubyte(\.gz)?$")
_READ_ERRORS = (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, struct.error)


def read_numpy(path: Path, part: str, classes: tuple[str, ...] = ()) -> Examples | None:
    """The "train" or "test" part of an .npz or .npy file. Arrays with no part in their name are "train"."""
    check_unpacked_size(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return Examples(as_inputs(loaded), name=str(path)) if part == "train" else None
        with loaded:
            keys = {key.lower(): key for key in loaded.files}
            x = _find_array(loaded, keys, _INPUT_KEYS, part)
            y = _find_array(loaded, keys, _LABEL_KEYS, part)
            if x is None and len(keys) == 1 and part == "train":
                x = loaded[loaded.files[0]]
    except MemoryError as error:
        raise InputError(f"{path} declares more data than fits in memory ({error})") from error
    except _READ_ERRORS as error:
        raise InputError(f"{path} is not a readable NumPy file of plain arrays ({error})") from error
    if x is None:
        if not any(name in key for key in keys for name in _INPUT_KEYS):
            raise InputError(
                f"{path} holds {listing(keys.values())}: name the arrays x and y, or "
                "x_train, y_train, x_test, y_test"
            )
        return None
    try:
        if y is None:
            return Examples(as_inputs(x), name=str(path))
        if y.shape[1:] == (1,):
            y = y.ravel()
        return replace(as_examples(x, y, str(path), classes), layout=FileLayout())
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _find_array(
    archive: np.lib.npyio.NpzFile, keys: dict[str, str], names: tuple[str, ...], part: str
) -> np.ndarray | None:
    """The first array with a name such as x_train, train_x or x. `keys` maps lower case to stored names."""
    candidates = [f"{name}_{part}" for name in names] + [f"{part}_{name}" for name in names]
    if part == "train":
        candidates += names
    return next((archive[keys[name]] for name in candidates if name in keys), None)


def idx_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _IDX_NAME.search(path.name) and path.is_file())


def read_idx_folder(folder: Path, part: str) -> Examples | None:
    """MNIST's layout: train-images-idx3-ubyte, t10k-labels-idx1-ubyte and so on, gzipped or not."""
    part_pattern = "train" if part == "train" else "t10k|test"
    files = [path for path in idx_files(folder) if re.search(part_pattern, path.name)]
    images = next((path for path in files if "images" in path.name), None)
    labels = next((path for path in files if "labels" in path.name), None)
    if images is None:
        return None
    if labels is None:
        raise InputError(f"{folder} has {images.name} but no labels file beside it")
    examples = as_examples(_read_idx(images), _read_idx(labels).astype(np.int64), str(folder))
    return replace(examples, layout=FileLayout())


def _read_idx(path: Path) -> np.ndarray:
    data = read_bytes(path)
    try:
        magic, ndim = struct.unpack_from(">3sB", data)
        shape = struct.unpack_from(f">{ndim}I", data, 4)
        header_size = 4 + 4 * ndim
        if magic != b"\0\0\x08" or len(data) != header_size + math.prod(shape):
            raise ValueError("its header does not match its size")
    except _READ_ERRORS as error:
        raise InputError(f"{path} is cut short or is not an IDX file of bytes ({error})") from error
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape).copy()
