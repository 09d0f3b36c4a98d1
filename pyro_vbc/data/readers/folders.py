"""Reads folders of images, as they come off a camera or a shared drive."""

import os
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import Examples, ImageFiles
from pyro_vbc.data.images.decode import SUFFIXES, UNREADABLE_SUFFIXES
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.errors import InputError, listing, warn

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_TRAIN = ("train", "training", "train_set", "training_set")
_HELD_OUT = ("test", "testing", "test_set", "val", "valid", "validation")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _subfolders(folder: Path) -> dict[str, Path]:
    return {p.name.lower(): p for p in folder.iterdir() if p.is_dir() and not is_litter(p.name)}


def part_folder(root: Path, part: str, needs_labels: bool = True) -> Path | None:
    """The folder of the "train" or the "test" part. A tree without parts is all "train"."""
    inside = _subfolders(root)
    train, held_out = ([inside[name] for name in names if name in inside] for names in (_TRAIN, _HELD_OUT))
    # A class may well be called "train": then its siblings are not parts.
    classes = _subfolders(train[0]).keys() if train else set()
    if inside and (len(train + held_out) == len(inside) or (len(classes) > 1 and held_out)):
        # An unlabelled part holds its images directly, or in one folder such as unknown/.
        labelled = [p for p in held_out if len(own := _subfolders(p)) > 1 or own.keys() & classes]
        chosen = next(
            iter(train if part == "train" else labelled or held_out * (not needs_labels or not train)), None
        )
        for unused in (p for p in held_out if p != chosen and part == "test" and train):
            cause = (
                "it has no class folders"
                if unused not in labelled
                else f"validation rows are taken from {train[0].name}"
            )
            warn(f"{unused} is not used: {cause}")
        return chosen
    below = {frozenset(_subfolders(folder)) for folder in inside.values()}
    if part == "train" and len(inside) > 1 and len(below) == 1 and len(min(below)) > 1:
        warn(
            f"the classes of {root} are taken to be {listing(inside)}, though each holds the same folders; "
            "if those are the classes, name the outer folders train and test"
        )
    return root if part == "train" else None


def _image_names(root: Path) -> list[str]:
    names, others = [], []
    for folder, folders, files in os.walk(root, followlinks=True):
        real, relative = Path(folder).resolve(), Path(folder).relative_to(root)
        # A link back to a folder above would never end.
        above = {real, *real.parents}
        folders[:] = [f for f in folders if not is_litter(f) and (real / f).resolve() not in above]
        prefix = "" if relative == Path() else f"{relative.as_posix()}/"
        for name in files:
            suffix = os.path.splitext(name)[1].lower()
            if is_litter(name):
                continue
            if suffix in UNREADABLE_SUFFIXES:
                others.append(prefix + name)
            elif suffix in SUFFIXES:
                names.append(prefix + name)
    if others:
        warn(
            f"{root}: {len(others)} HEIC or raw photos are left out "
            f"({listing(others, 3)}); convert them to JPEG"
        )
    return sorted(names)


def read_folder(root: Path, labelled: bool, may_lack_labels: bool = False) -> Examples:
    """Every image below `root`. Its class is the name of its folder directly under `root`."""
    names = _image_names(root)
    if not names:
        raise InputError(
            f"there are no images in {root} (looked for {', '.join(sorted(SUFFIXES))}); "
            "for a table, name the file itself"
        )
    labels = np.array([as_text(name.split("/")[0]) if "/" in name else "" for name in names], dtype=object)
    if labelled and not any(labels) and not may_lack_labels:
        raise InputError(f"{root} has no class folders: put each class's images in a folder named after it")
    files = ImageFiles([root / name for name in names])
    return Examples(files, labels if labelled else None, ids=np.array(names, dtype=object), name=str(root))
