"""Reads the data sets that --data takes by name, such as mnist."""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from pyro_vbc.data.examples import Examples, ReadOptions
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
    """The "train" or the "test" part of a data set in NAMES, or None if it has no such part."""
    if name in _TORCHVISION:
        return _read_torchvision(name, part)
    if name == "imagenet":
        return _read_imagenet(part)
    if part == "test":
        return None
    from sklearn import datasets

    if name == "digits":
        digits = datasets.load_digits()
        return Examples(digits.images.astype(np.uint8), digits.target, name=name)
    return Examples(_photo_patches(np.stack(datasets.load_sample_images().images)), name=name)


def _read_imagenet(part: str) -> Examples:
    folder = cache_folder() / "imagenet" / ("train" if part == "train" else "val")
    if not folder.is_dir():
        raise InputError(
            f"ImageNet cannot be downloaded: put its class folders in {folder}, "
            "or pass the folder that holds train/ and val/ as --data"
        )
    return replace(read_folder(folder, ReadOptions()), name="imagenet")


def _photo_patches(photos: np.ndarray) -> np.ndarray:
    """Cuts photos [2, 427, 640, 3] into grey patches [520, 8, 8].

    The patches are unfamiliar inputs for the digits, with the same size and the same range of 0 to 16.
    """
    grey = photos.mean(3)[:, :416]
    # Each photo gives 13 by 20 patches, and each pixel of a patch is the mean of 4 by 4 pixels.
    shrunk = grey.reshape(2, 13, 8, 4, 20, 8, 4).mean((3, 6))
    patches = shrunk.transpose(0, 1, 3, 2, 4).reshape(-1, 8, 8)
    patches -= patches.min((1, 2), keepdims=True)
    return (16 * patches / patches.max((1, 2), keepdims=True).clip(1)).round().astype(np.uint8)


def _download_lock(name: str) -> contextlib.AbstractContextManager[object]:
    """Lets one process of a distributed run download a data set, while the others wait for it."""
    read_only = cache_folder().exists() and not os.access(cache_folder(), os.W_OK)
    return contextlib.nullcontext() if read_only else FileLock(cache_folder() / f".{name}.lock")


def _read_torchvision(name: str, part: str) -> Examples:
    from torchvision import datasets

    split_argument = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        with _download_lock(name), contextlib.redirect_stdout(sys.stderr):
            dataset = getattr(datasets, _TORCHVISION[name])(
                str(cache_folder()), download=True, **split_argument
            )
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not download {name} ({' '.join(str(error).split())[:120]}): pass a "
            "local copy as --data PATH "
            f"(class folders, an .npz or IDX files), or put torchvision's files in {cache_folder()}"
        ) from error
    labels = np.asarray(dataset.labels if name == "svhn" else dataset.targets)
    if name.startswith("cifar"):
        labels = np.array(dataset.classes, dtype=object)[labels]
    return Examples(np.asarray(dataset.data), labels, name=name)
