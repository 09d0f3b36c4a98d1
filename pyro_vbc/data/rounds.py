"""Writes a round of rows for people to label, and reads it back as exactly those rows.

A spreadsheet would run a cell that starts like a formula. Such a cell gets an apostrophe in front, which is
taken off again when the round is read. The column train_only shows that a table is a round.
"""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import TRAIN_ONLY, Table
from pyro_vbc.data.readers.compression import with_archive_names
from pyro_vbc.data.tables.cells import LISTS, as_text, list_text, name_key
from pyro_vbc.utils.files import replacing

_FORMULA = re.compile(r"[=+\-@\t\r]")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")
_ESCAPED = re.compile(rf"'+{_FORMULA.pattern}")


@lru_cache(4096)
def as_cell(text: str) -> str:
    """Text for a CSV cell, which no spreadsheet takes for a formula."""
    text = text.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    is_formula = _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text)
    # Text that looks escaped already gets one more apostrophe, so that it keeps its own.
    return f"'{text}" if is_formula or _ESCAPED.match(text) else text


def write_round(
    path: Path, columns: Mapping[str, Iterable[Any]], repeats: Mapping[str, str] | None = None
) -> None:
    """Writes a CSV file. Excel needs its byte order mark in order to read it as UTF-8.

    The columns among `repeats` get back the name that they had in their own file.
    """
    header = [as_cell((repeats or {}).get(name, name)) for name in columns]
    cells = ([as_cell(_exact_text(cell)) for cell in column] for column in columns.values())
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *zip(*cells, strict=True)])


def _exact_text(cell: Any) -> str:
    """NumPy would round and shorten a list of numbers."""
    if not isinstance(cell, LISTS):
        return as_text(cell)
    items = np.asarray(cell)
    return json.dumps(items.tolist()) if items.dtype.kind in "iuf" and items.size else list_text(cell)


def unescaped(table: Table) -> Table:
    """A round without the apostrophes of `as_cell`. Any other table is returned as it is.

    The column train_only gets its own spelling back, even from "Train Only".
    """
    marks = [name for name in table.column_names if name_key(name).replace(" ", "_") == TRAIN_ONLY]
    if not marks:
        return table
    frame = table.frame.rename(columns=unescaped_cell)
    if TRAIN_ONLY not in marks:
        frame = frame.rename(columns={marks[0]: TRAIN_ONLY})
    for name, cells in list(frame.items()):
        if cells.dtype.kind in "OU" and any(map(_is_escaped, cells)):
            frame[name] = pd.Series(map(unescaped_cell, cells), cells.index, object)
    return replace(table, frame=frame)


def _is_escaped(cell: object) -> bool:
    return isinstance(cell, str) and bool(_ESCAPED.match(cell))


def unescaped_cell(cell: Any) -> Any:
    return cell[1:] if _is_escaped(cell) else cell


def path_from(folder: Path, file: str) -> str:
    """A picture in a ZIP archive is named as photos.zip/cat/1.jpg."""
    path = Path(os.path.abspath(with_archive_names(file)))
    if path.drive != folder.drive:  # on Windows, no relative path leads to another drive
        return path.as_posix()
    relative = Path(os.path.relpath(path, folder)).as_posix()
    return relative if as_cell(relative) == relative else f"./{relative}"
