"""Reads folders of images or of texts, as they come off a camera or a shared drive."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Examples, FileLayout, ImageFiles, ReadOptions, Table
from pyro_vbc.data.images.decode import SUFFIXES, UNREADABLE_SUFFIXES
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.tables.columns.text import MAX_CHARACTERS
from pyro_vbc.errors import InputError, listing, warn

TEXT_SUFFIXES = {".txt", ".md", ".eml", ""}
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_TRAIN = ("train", "training", "train_set", "training_set")
_HELD_OUT = ("test", "testing", "test_set", "val", "valid", "validation")


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in _LITTER


def _subfolders(folder: Path) -> dict[str, Path]:
    """The subfolders, by their names in lower case."""
    return {
        path.name.lower(): path for path in folder.iterdir() if path.is_dir() and not is_litter(path.name)
    }


def part_folder(root: Path, part: str, needs_labels: bool = True) -> Path | None:
    """The folder of the "train" or the "test" part. A tree without parts is all "train"."""
    subfolders = _subfolders(root)
    train_folders = [subfolders[name] for name in _TRAIN if name in subfolders]
    held_out_folders = [subfolders[name] for name in _HELD_OUT if name in subfolders]
    train = train_folders[0] if train_folders else None
    classes = set(_subfolders(train)) if train else set()
    # A class may well be called "train", so the name alone does not show that the tree has parts.
    holds_only_parts = bool(subfolders) and len(train_folders) + len(held_out_folders) == len(subfolders)
    if holds_only_parts or (len(classes) > 1 and held_out_folders):
        return train if part == "train" else _test_folder(held_out_folders, train, classes, needs_labels)
    if part != "train":
        return None
    _warn_if_classes_look_like_parts(root, subfolders)
    return root


def _test_folder(
    held_out: list[Path], train: Path | None, classes: set[str], needs_labels: bool
) -> Path | None:
    """The first held-out folder with labels, or else an unlabelled one if that will do."""
    labelled = [folder for folder in held_out if _has_class_folders(folder, classes)]
    candidates = labelled if labelled or (needs_labels and train) else held_out
    chosen = candidates[0] if candidates else None
    for folder in held_out:
        if not train or folder == chosen:
            continue
        if folder in labelled:
            warn(f"{folder} is not used: validation rows are taken from {train.name}")
        else:
            warn(f"{folder} is not used: it has no class folders")
    return chosen


def _has_class_folders(folder: Path, classes: set[str]) -> bool:
    """False for an unlabelled part, which holds its images directly or in one folder such as unknown/."""
    names = _subfolders(folder)
    return len(names) > 1 or not classes.isdisjoint(names)


def _warn_if_classes_look_like_parts(root: Path, class_folders: dict[str, Path]) -> None:
    contents = [set(_subfolders(folder)) for folder in class_folders.values()]
    if len(contents) > 1 and len(contents[0]) > 1 and all(names == contents[0] for names in contents):
        warn(
            f"the classes of {root} are taken to be {listing(class_folders)}, though each holds the same "
            "folders; if those are the classes, name the outer folders train and test"
        )


def file_names(root: Path) -> list[str]:
    """The sorted paths of all files below `root`, relative to it."""
    names = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        resolved = Path(folder).resolve()
        # Following a link back to a folder above would never end.
        ancestors = {resolved, *resolved.parents}
        subfolders[:] = [
            name
            for name in subfolders
            if not is_litter(name) and (resolved / name).resolve() not in ancestors
        ]
        relative = Path(folder).relative_to(root)
        prefix = "" if relative == Path() else f"{relative.as_posix()}/"
        names += [prefix + name for name in files if not is_litter(name)]
    return sorted(names)


def with_suffix(names: list[str], suffixes: Collection[str]) -> list[str]:
    return [name for name in names if os.path.splitext(name)[1].lower() in suffixes]


def read_folder(root: Path, options: ReadOptions) -> Examples:
    """Reads every image below `root`, or else every text. The folders in `root` are the classes."""
    all_names = file_names(root)
    unreadable = with_suffix(all_names, UNREADABLE_SUFFIXES)
    if unreadable:
        warn(
            f"{root}: {len(unreadable)} HEIC or raw photos are left out "
            f"({listing(unreadable, 3)}); convert them to JPEG"
        )
    images = [] if options.training_layout.get("text_files") else with_suffix(all_names, SUFFIXES)
    names = images or ([] if options.images else with_suffix(all_names, TEXT_SUFFIXES))
    if not names:
        raise InputError(
            f"there are no images in {root} (looked for {', '.join(sorted(SUFFIXES))}), and no texts; "
            "for a table, name the file itself"
        )
    labels = np.array([as_text(name.split("/")[0]) if "/" in name else "" for name in names], dtype=object)
    if options.labelled and not any(labels) and not options.may_lack_labels:
        noun = "images" if images else "texts"
        raise InputError(f"{root} has no class folders: put each class's {noun} in a folder named after it")
    paths = [root / name for name in names]
    examples = Examples(ImageFiles(list(paths))) if images else read_texts(paths, options)
    return replace(
        examples,
        labels=labels if options.labelled else None,
        ids=np.array(names, dtype=object),
        name=str(root),
        classes_are_stated=True,
    )


def read_texts(paths: list[Path], options: ReadOptions) -> Examples:
    """A table with one column, and a row for each file."""
    texts = []
    for path in paths:
        with open_text(path, encoding_of(path, options)) as file:
            texts.append(file.read(MAX_CHARACTERS))
    column = options.expected[0] if len(options.expected) == 1 else "text"
    table = Table(pd.DataFrame({column: texts}), str(paths[0].parent), stated={column: "text"})
    return Examples(table, layout=FileLayout(text_files=True))
