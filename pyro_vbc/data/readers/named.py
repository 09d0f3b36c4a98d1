"""Data sets that go by a name."""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.readers.folders import read_folder
from pyro_vbc.errors import InputError

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
NAMES = ("digits", "photo-patches", *_TORCHVISION, "imagenet")


def cache_folder() -> Path:
    return Path(os.environ.get("PYRO_VBC_DATA") or Path.home() / ".cache" / "pyro-vbc")


def read_named(name: str, part: str) -> Examples | None:
    if name in _TORCHVISION:
        return _torchvision(name, part)
    if name == "imagenet":
        folder = cache_folder() / "imagenet" / ("train" if part == "train" else "val")
        if not folder.is_dir():
            raise InputError(
                f"ImageNet cannot be downloaded: put its class folders in {folder}, "
                "or pass the folder that holds train/ and val/ as --data"
            )
        return replace(read_folder(folder, labelled=True), name=name)
    if part == "test":
        return None
    from sklearn import datasets

    if name == "digits":
        digits = datasets.load_digits()
        return Examples(digits.images.astype(np.uint8), digits.target, name=name)
    # Unfamiliar inputs for the digits, in their size and their range of 0 to 16.
    photos = np.stack(datasets.load_sample_images().images).mean(3)[:, :416]
    patches = photos.reshape(2, 13, 8, 4, 20, 8, 4).mean((3, 6)).transpose(0, 1, 3, 2, 4).reshape(-1, 8, 8)
    patches -= patches.min((1, 2), keepdims=True)
    return Examples(
        (16 * patches / patches.max((1, 2), keepdims=True).clip(1)).round().astype(np.uint8), name=name
    )


def _one_at_a_time(name: str) -> contextlib.AbstractContextManager[object]:
    """The ranks of a run ask for a data set together. One downloads it, and the others then find it."""
    read_only = cache_folder().exists() and not os.access(cache_folder(), os.W_OK)
    return contextlib.nullcontext() if read_only else FileLock(cache_folder() / f".{name}.lock")


def _torchvision(name: str, part: str) -> Examples:
    from torchvision import datasets

    which = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        with _one_at_a_time(name), contextlib.redirect_stdout(sys.stderr):
            loaded = getattr(datasets, _TORCHVISION[name])(str(cache_folder()), download=True, **which)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not download {name} ({' '.join(str(error).split())[:120]}): pass a "
            "local copy as --data PATH "
            f"(class folders, an .npz or IDX files), or put torchvision's files in {cache_folder()}"
        ) from error
    labels = np.asarray(loaded.labels if name == "svhn" else loaded.targets)
    if name.startswith("cifar"):
        labels = np.array(loaded.classes, dtype=object)[labels]
    return Examples(np.asarray(loaded.data), labels, name=name)
