"""Reads a table that lists images: by their paths, by their names alone, or with their bytes."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Examples, FileLayout, ImageFiles, ReadOptions, Table
from pyro_vbc.data.images.decode import SUFFIXES, Embedded, is_picture
from pyro_vbc.data.readers.compression import inside_any_archive
from pyro_vbc.data.readers.folders import is_litter
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.cells import as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

_SEARCHED_COLUMNS = 100
_SEARCHED_FOLDERS = 500
"""How far the search goes where nothing says that the table lists images."""
FileIndex = dict[str, list[Path]]
"""The files that each name in a cell may mean."""


def image_list(table: Table, options: ReadOptions, folder: Path) -> Examples | None:
    """The images that a column lists, or None if the table holds features. `folder` holds the table."""
    if options.expected:  # the trained model reads columns
        return None
    expects_images = options.images or options.image_folder is not None
    root = options.image_folder.expanduser() if options.image_folder else folder
    if not root.is_dir():
        raise InputError(f"--images names the folder that holds the pictures, and {root} is none")
    index = None  # built only when needed, since that walks the folders
    for column, sample in _sample_candidate_columns(table, options).items():
        cells = table.frame[column]
        if all(map(_holds_image, sample)):
            files = [_embedded_image(table, column, row, cell, root) for row, cell in enumerate(cells)]
            return _image_examples(table, column, files, options)

        sample_names = [_file_name(cell) for cell in sample]
        has_suffix = all(map(_has_image_suffix, sample_names))
        if has_suffix and all(os.path.isfile(inside_any_archive(root / name)) for name in sample_names):
            paths = [inside_any_archive(root / _file_name(cell)) for cell in cells]
            _check_files_exist(table, column, paths)
            return _image_examples(table, column, paths, options)

        if index is None:
            index = _index_files(root, search_deeply=options.image_folder is not None)
        if any(name in index for name in sample_names):
            names = [_file_name(cell) for cell in cells]
            if _names_images(table, column, names, index, root, expects_images):
                return _image_examples(table, column, _look_up(table, column, names, index, root), options)

        if has_suffix and options.image_folder and any(_known_ending(name, index) for name in sample_names):
            return _image_examples(table, column, _look_up_endings(table, column, index, root), options)

        if has_suffix:
            paths = [inside_any_archive(root / _file_name(cell)) for cell in cells]
            # Other columns may be features that were computed from images which are not here.
            needs_images = expects_images or table.frame.shape[1] == 1
            if needs_images or any(map(os.path.isfile, paths)):
                _check_files_exist(table, column, paths)
            warn(
                f"the pictures that {column!r} names are not beside {table.name}; --images names their folder"
            )
    if options.image_folder:
        raise InputError(f"no column of {table.name} names the pictures in {root}")
    return None


def _sample_candidate_columns(table: Table, options: ReadOptions) -> dict[str, list[object]]:
    """A few filled cells of each column that may name images. The column used in training comes first."""
    dtypes = table.frame.dtypes
    text_columns = [column for column, dtype in dtypes.items() if dtype.kind in "OUS"]
    columns = [*text_columns[:_SEARCHED_COLUMNS], *text_columns[_SEARCHED_COLUMNS:][-10:]]
    columns += [column for column, dtype in dtypes.iloc[:3].items() if dtype.kind in "iuf"]
    training_column = name_key(options.training_layout.get("image_column", ""))
    columns.sort(key=lambda column: name_key(column) != training_column)
    rows = table.frame.iloc[subsample_evenly(np.arange(len(table)), 12)]
    samples = {column: [cell for cell in rows[column] if as_text(cell)] for column in columns}
    return {column: sample for column, sample in samples.items() if sample}


def _file_name(cell: object) -> str:
    text = cell.strip() if isinstance(cell, str) else as_text(cell)
    return text.replace("\\", "/")


def _has_image_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def _holds_image(cell: object) -> bool:
    """Whether a cell holds an image's bytes, bare or in Hugging Face's dict of "bytes" and "path"."""
    return (isinstance(cell, dict) and "bytes" in cell) or (isinstance(cell, bytes) and is_picture(cell))


def _embedded_image(table: Table, column: str, row: int, cell: object, root: Path) -> Path | Embedded:
    data = cell["bytes"] if isinstance(cell, dict) else cell
    if isinstance(data, bytes):
        return Embedded(f"{table.place(row)}, column {column!r}", data)
    path = cell.get("path") if isinstance(cell, dict) else None
    if not path:
        raise InputError(f"{table.place(row)}, column {column!r} holds no picture")
    return root / path


def _index_files(root: Path, search_deeply: bool) -> FileIndex:
    """Lists each image under every ending of its path: a/b.png under "a/b.png", "a/b", "b.png" and "b"."""
    index = defaultdict(list)
    queue = [root]
    for folder in queue:
        folder_names = folder.relative_to(root).parts
        depth = len(folder_names)
        _, subfolders, files = next(os.walk(folder), ("", [], []))
        if (search_deeply and depth < 8) or (depth < 3 and len(queue) < _SEARCHED_FOLDERS):
            queue += [folder / name for name in sorted(subfolders) if not is_litter(name)]
        for file in files:
            stem, suffix = os.path.splitext(file)
            if suffix.lower() in SUFFIXES and not is_litter(file):
                for start in range(depth + 1):
                    for name in (file, stem):
                        index["/".join([*folder_names[start:], name])].append(folder / file)
    # Spreadsheets and pandas drop the leading zeros of "00007".
    without_zeros = {name.lstrip("0") or "0": files for name, files in index.items() if name.isdigit()}
    return without_zeros | index


def _names_images(
    table: Table, column: str, names: list[str], index: FileIndex, root: Path, expects_images: bool
) -> bool:
    """Whether at least half of a column's distinct `names` are images, and not so by chance."""
    matched = {name for name in names if name in index}
    num_distinct = len(set(names))
    looks_categorical = num_distinct < 0.9 * len(names) and not any(map(_has_image_suffix, matched))
    if looks_categorical and not expects_images:
        return False
    if len(matched) < num_distinct / 2:
        if len(matched) > 2 and not expects_images:
            warn(
                f"only {len(matched)} cells of {column!r} name a picture beside {table.name}, so it is read "
                "as a table; --images names the pictures' folder"
            )
        return False
    may_be_row_numbers = all(
        re.fullmatch("[1-9][0-9]{0,8}|0", name) and int(name) < 2 * len(names) for name in matched
    )
    if may_be_row_numbers and not expects_images and table.frame.shape[1] > 1:
        raise InputError(
            f"the column {column!r} of {table.name} may number the rows, or name pictures such as "
            f"{index[min(matched)][0]}: pass --images {root} for the pictures, "
            f"or --ignore {column!r} for the columns"
        )
    return True


def _look_up(table: Table, column: str, names: list[str], index: FileIndex, root: Path) -> list[Path]:
    """The file that each name means. A name that is ambiguous, or has no file, is refused."""
    # train.csv goes with train_images/, where test_images/ has files of the same names.
    table_part = part_in_name(Path(table.name).stem)
    paths = []
    for row, name in enumerate(names):
        if name not in index:
            paths.append(root / name)
            continue
        files = index[name]
        parts = [part_in_name(str(file.parent.relative_to(root))) for file in files]
        would_train_on_held_out = table_part == "train" and parts[0] in ("test", "val") and "/" not in name
        if len(files) == 1 and not would_train_on_held_out:
            paths.append(files[0])
        elif all(parts) and parts.count(table_part) == 1:
            paths.append(files[parts.index(table_part)])
        else:
            raise InputError(
                f"{table.place(row)}, column {column!r}: it is not clear that {name!r} is "
                f"{' or '.join(map(str, files[:3]))}; name one folder with --images"
            )
    _check_files_exist(table, column, paths)
    return paths


def _known_ending(path: str, index: FileIndex) -> str:
    """The longest ending of a path on another machine, or of a URL, that names a file here. Else empty."""
    for spelling in (path, unquote(path)):
        starts = (match.end() for match in re.finditer("[/=]", spelling))
        ending = next((spelling[start:] for start in starts if spelling[start:] in index), "")
        if ending:
            return ending
    return ""


def _look_up_endings(table: Table, column: str, index: FileIndex, root: Path) -> list[Path]:
    """The files of a labelling server's paths. Two different paths never mean one file."""
    names = [_file_name(cell) for cell in table.frame[column]]
    paths = _look_up(table, column, [_known_ending(name, index) or name for name in names], index, root)
    first_names: dict[Path, str] = {}
    for row, (name, path) in enumerate(zip(names, paths, strict=True)):
        if first_names.setdefault(path, name) != name:
            raise InputError(
                f"{table.place(row)}, column {column!r}: both {name!r} and {first_names[path]!r} end like "
                f"{path}; give --images a folder that holds both pictures"
            )
    return paths


def part_in_name(name: str) -> str:
    """The part that a file or folder is named after: "train", "test", "val", or "" for none."""
    match = re.search("(?<![a-z])(train|test|val(?=id|[^a-z]|$))", name.lower())
    return match[1] if match else ""


def _check_files_exist(table: Table, column: str, paths: list[Path]) -> None:
    for row, path in enumerate(paths):
        if not os.path.isfile(path):
            raise InputError(
                f"{table.place(row)}, column {column!r}: there is no file {path}; "
                "--images names another folder"
            )


def _image_id(cell: object) -> str | None:
    """What a cell calls its image. Bare bytes have no name."""
    if isinstance(cell, dict):
        return cell.get("path")
    return None if isinstance(cell, bytes) else as_text(cell)


def _image_examples(
    table: Table, column: str, files: Sequence[Path | Embedded], options: ReadOptions
) -> Examples:
    unused = [other for other in table.frame if other != column]
    if options.for_training and unused:
        warn(
            f"the pictures of {column!r} are learnt from, and the columns {listing(unused)} are not; "
            f"--ignore {column!r} learns from the columns instead"
        )
    names = [_image_id(cell) for cell in table.frame[column]]
    ids = np.array(names if pd.notna(names).all() else table.frame.index, dtype=object)
    layout = FileLayout(image_column=column)
    if options.image_folder:
        layout["image_folder"] = str(options.image_folder.expanduser().resolve())
    return Examples(ImageFiles(list(files)), ids=ids, name=table.name, layout=layout)
