"""Reads folders of images, as they come off a camera or a shared drive."""

import os
from pathlib import Path

import numpy as np

from pyro_vbc.data.cells import as_text
from pyro_vbc.data.examples import Examples, ImageFiles
from pyro_vbc.data.pictures import SUFFIXES, UNREADABLE_SUFFIXES
from pyro_vbc.errors import InputError, listing, warn

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def subfolders(folder: Path) -> dict[str, Path]:
    return {p.name.lower(): p for p in folder.iterdir() if p.is_dir() and not is_litter(p.name)}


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


def read_folder(root: Path, labelled: bool) -> Examples:
    """Every image below `root`. Its class is the name of its folder directly under `root`."""
    names = _image_names(root)
    if not names:
        raise InputError(f"there are no images in {root} (looked for {', '.join(sorted(SUFFIXES))})")
    labels = np.array([as_text(name.split("/")[0]) if "/" in name else "" for name in names], dtype=object)
    if labelled and not any(labels):
        raise InputError(f"{root} has no class folders: put each class's images in a folder named after it")
    files = ImageFiles([root / name for name in names])
    return Examples(files, labels if labelled else None, ids=np.array(names, dtype=object), name=str(root))
