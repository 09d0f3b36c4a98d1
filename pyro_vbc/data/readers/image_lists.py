"""A table that lists images: by their paths, by their names alone, or with their bytes."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Examples, ImageFiles, ReadOptions, Table
from pyro_vbc.data.images.decode import SUFFIXES, Embedded, is_picture
from pyro_vbc.data.readers.folders import is_litter
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

_SEARCHED_COLUMNS = 100
_SEARCHED_FOLDERS = 500
"""How far the search goes where nothing says that the table lists images."""
Index = dict[str, list[Path]]
"""The files that each name may mean."""


def image_list(table: Table, reading: ReadOptions, folder: Path) -> Examples | None:
    """None if the table holds features. `folder` is the table's own."""
    if reading.expected:  # the model reads columns
        return None
    asked = reading.images or reading.image_folder is not None
    root = reading.image_folder.expanduser() if reading.image_folder else folder
    if not root.is_dir():
        raise InputError(f"--images names the folder that holds the pictures, and {root} is none")
    heads, index = _candidates(table, reading), None
    for name, head in heads.items():
        cells = table.frame[name]
        if all(map(_holds_picture, head)):
            files = [_embedded(table, name, row, cell, root) for row, cell in enumerate(cells)]
            return _examples(table, name, files, reading)
        has_suffix = all(Path(_name(cell)).suffix.lower() in SUFFIXES for cell in head)
        if has_suffix and all(os.path.isfile(root / _name(cell)) for cell in head):
            return _examples(table, name, _existing(table, name, [root / _name(c) for c in cells]), reading)
        index = _index(root, reading.image_folder is not None) if index is None else index
        if any(_name(cell) in index for cell in head) and (paths := _found(table, name, index, root, asked)):
            return _examples(table, name, paths, reading)
        # Beside other columns, these may be features that were computed from pictures which are not here.
        alone = asked or table.frame.shape[1] == 1
        if has_suffix and (alone or any(os.path.isfile(root / _name(cell)) for cell in cells)):
            _existing(table, name, [root / _name(cell) for cell in cells])
        if has_suffix:
            warn(f"the pictures that {name!r} names are not beside {table.name}; --images names their folder")
    if reading.image_folder:
        raise InputError(f"no column of {table.name} names the pictures in {root}")
    return None


def _candidates(table: Table, reading: ReadOptions) -> dict[str, list[Any]]:
    """Some cells of the columns that may name images, with the one of training first."""
    kinds = table.frame.dtypes
    texts = [name for name, kind in kinds.items() if kind.kind in "OUS"]
    names = [*texts[:_SEARCHED_COLUMNS], *texts[_SEARCHED_COLUMNS:][-10:]]
    names += [name for name, kind in kinds.iloc[:3].items() if kind.kind in "iuf"]
    names.sort(key=lambda name: name_key(name) != name_key(reading.trained.get("image_column", "")))
    some = table.frame.iloc[subsample_evenly(np.arange(len(table)), 12)]
    heads = {name: [cell for cell in some[name] if as_text(cell)] for name in names}
    return {name: head for name, head in heads.items() if head}


def _name(cell: Any) -> str:
    return (cell.strip() if isinstance(cell, str) else as_text(cell)).replace("\\", "/")


def _holds_picture(cell: Any) -> bool:
    return (isinstance(cell, dict) and "bytes" in cell) or (isinstance(cell, bytes) and is_picture(cell))


def _embedded(table: Table, name: str, row: int, cell: Any, root: Path) -> Path | Embedded:
    data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if isinstance(data, bytes):
        return Embedded(f"{table.place(row)}, column {name!r}", data)
    if not path:
        raise InputError(f"{table.place(row)}, column {name!r} holds no picture")
    return root / path


def _index(root: Path, whole: bool) -> Index:
    """Each picture under every end of its path, with its suffix and without."""
    index, queue = defaultdict(list), [root]
    for folder in queue:
        inner = folder.relative_to(root).parts
        _, folders, files = next(os.walk(folder), ("", [], []))
        if (whole and len(inner) < 8) or (len(inner) < 3 and len(queue) < _SEARCHED_FOLDERS):
            queue += [folder / name for name in sorted(folders) if not is_litter(name)]
        for file in files:
            stem, suffix = os.path.splitext(file)
            if suffix.lower() in SUFFIXES and not is_litter(file):
                for start in range(len(inner) + 1):
                    for end in (file, stem):
                        index["/".join([*inner[start:], end])].append(folder / file)
    # Spreadsheets and pandas drop the zeros of "00007" on the way.
    return {name.lstrip("0") or "0": files for name, files in index.items() if name.isdigit()} | index


def _found(table: Table, name: str, index: Index, root: Path, asked: bool) -> list[Path] | None:
    """The files, if most of the column's cells name one of their own."""
    names = [_name(cell) for cell in table.frame[name]]
    known, distinct = {own for own in names if own in index}, len(set(names))
    if (
        not asked
        and distinct < 0.9 * len(names)
        and not any(Path(own).suffix.lower() in SUFFIXES for own in known)
    ):
        return None
    if len(known) < distinct / 2:
        if len(known) > 2 and not asked:
            warn(
                f"only {len(known)} cells of {name!r} name a picture beside {table.name}, so it is read as a "
                "table; --images names the pictures' folder"
            )
        return None
    counted = [own for own in known if re.fullmatch("[1-9][0-9]{0,8}|0", own) and int(own) < 2 * len(names)]
    if not asked and table.frame.shape[1] > 1 and len(counted) == len(known):
        raise InputError(
            f"the column {name!r} of {table.name} may number the rows, or name pictures such as "
            f"{index[min(known)][0]}: pass --images {root} for the pictures, "
            f"or --ignore {name!r} for the columns"
        )
    # train.csv goes with train_images/, where test_images/ has files of the same names.
    part, paths = _part(Path(table.name).stem), []
    for row, own in enumerate(names):
        files = index.get(own, [root / own])
        parts = [_part(str(file.parent.relative_to(root))) if own in index else "" for file in files]
        if len(files) > 1 and all(parts) and parts.count(part) == 1:
            files = [files[parts.index(part)]]
        elif len(files) > 1 or (part == "train" and parts[0] in ("test", "val") and "/" not in own):
            raise InputError(
                f"{table.place(row)}, column {name!r}: it is not clear that {own!r} is "
                f"{' or '.join(map(str, files[:3]))}; name one folder with --images"
            )
        paths.append(files[0])
    return _existing(table, name, paths)


def _part(name: str) -> str:
    found = re.search("(?<![a-z])(train|test|val(?=id|[^a-z]|$))", name.lower())
    return found[1] if found else ""


def _existing(table: Table, name: str, paths: list[Path]) -> list[Path]:
    for row, path in enumerate(paths):
        if not os.path.isfile(path):
            raise InputError(
                f"{table.place(row)}, column {name!r}: there is no file {path}; --images names another folder"
            )
    return paths


def _examples(table: Table, name: str, files: list[Any], reading: ReadOptions) -> Examples:
    if reading.for_training and (unused := [other for other in table.frame if other != name]):
        warn(
            f"the pictures of {name!r} are learnt from, and the columns {listing(unused)} are not; "
            f"--ignore {name!r} learns from the columns instead"
        )
    cells = table.frame[name]
    own = [
        cell.get("path") if isinstance(cell, dict) else None if isinstance(cell, bytes) else as_text(cell)
        for cell in cells
    ]
    ids = np.array(own if pd.notna(own).all() else table.frame.index, dtype=object)
    layout = {"image_column": name}
    if reading.image_folder:
        layout["image_folder"] = str(reading.image_folder.expanduser().resolve())
    return Examples(ImageFiles(files), ids=ids, name=table.name, layout=layout)
