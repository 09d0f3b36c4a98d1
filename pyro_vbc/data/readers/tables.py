"""Reads a table file in pieces."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers import header, workbooks
from pyro_vbc.data.readers.delimited import delimited_rows, format_suffix
from pyro_vbc.data.readers.header import filled
from pyro_vbc.data.readers.json_records import json_table
from pyro_vbc.data.readers.parquet import parquet_tables
from pyro_vbc.data.tables.cells import NumberCell
from pyro_vbc.errors import InputError, warn

CELLS_A_PIECE = 1_000_000

_WIDE = 5000
"""Past this width a piece grows, since each column of each piece has a fixed cost."""
_MANY = 1000
"""A piece with more columns than this, and fewer rows, is one block of texts, for the same reason."""
_TEXT = pd.StringDtype("pyarrow")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt\w*:?", re.IGNORECASE)
NumberedRows = Iterator[tuple[int, list[str]]]


def table_pieces(path: Path, reading: ReadOptions) -> Iterator[Table]:
    """The table's rows in order, in pieces of bounded size. A file of no other format is delimited text."""
    suffix = format_suffix(path)
    layout: dict[str, Any] = {"encoding": reading.encoding} if reading.encoding else {}
    if suffix in (".parquet", ".pq"):
        pieces = parquet_tables(path, CELLS_A_PIECE)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        pieces = iter([json_table(path, reading)])
    elif suffix in workbooks.SUFFIXES:
        rows, layout["sheet"] = workbooks.sheet_rows(path, reading)
        layout["sheet_named"] = bool(reading.sheet)
        pieces = (Table(frame) for frame in _frames(path, rows, reading, ragged=True))
    else:
        rows, separator = delimited_rows(path, reading)
        usual = "." if separator in ", " else None
        pieces = (Table(frame, usual=usual, unit="line") for frame in _frames(path, rows, reading))
    layout |= {"no_header": True} if reading.no_header else {}
    empty = True
    for piece in filter(len, pieces):
        empty = False
        yield replace(piece, name=str(path), decimal=reading.decimal, layout=layout)
    if empty:
        raise InputError(f"{path} has no rows of data")


def read_table(path: Path, reading: ReadOptions) -> Table:
    first, *rest = table_pieces(path, reading)
    return replace(first, frame=pd.concat([piece.frame for piece in (first, *rest)])) if rest else first


def _column(cells: tuple[str, ...], index: pd.Index, typed: bool) -> Any:
    if typed and any(isinstance(cell, NumberCell) for cell in cells):
        if all(isinstance(cell, NumberCell) or not cell for cell in cells):
            return np.array([float(cell or "nan") for cell in cells])
        return pd.Series(cells, index, object)
    return pd.array(cells, dtype=_TEXT)


def _frames(
    path: Path, rows: NumberedRows, reading: ReadOptions, ragged: bool = False
) -> Iterator[pd.DataFrame]:
    head = [header.checked(path, row, reading) for row in islice(rows, 100)]
    if not any(filled(row) for _, row in head):
        return
    start, cells, names = header.find(path, [row for _, row in head], reading, ragged)
    body = _data_rows(path, chain(head[start:], rows), cells, ragged)
    while piece := list(islice(body, CELLS_A_PIECE // min(len(names), _WIDE) + 1)):
        lines, own = zip(*piece, strict=True)
        index = pd.Index(lines)
        if not ragged and len(names) > _MANY and len(own) < _MANY:
            yield pd.DataFrame(np.array(own, object), index, names, object)
            continue
        columns = (_column(column, index, ragged) for column in zip(*own, strict=True))
        yield pd.DataFrame(dict(zip(names, columns, strict=True)), index, copy=False)


def _says_total(row: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(row[0].strip() or next(filter(None, map(str.strip, row)), "")))


def _data_rows(path: Path, rows: NumberedRows, heading: list[str], ragged: bool) -> NumberedRows:
    width, blanks, skipped = len(heading), 0, 0
    named = max(i for i, cell in enumerate(heading) if cell.strip()) + 1
    held: tuple[int, list[str]] | None = None  # the last row is looked at twice
    ordinary = False  # "total" is one of the table's own categories
    for line, row in rows:
        if width == 1 and row == [""]:  # how a table of one column writes an empty cell
            pass
        elif not row or (not row[0].strip() and not filled(row)):
            blanks += (len(row) > 1 or width == 1) and held is not None
            continue
        if row == heading:  # files pasted together
            continue
        if len(row) != width:
            if filled(row[width:]) or (len(row) < named and not ragged):
                raise InputError(
                    f"{path}, line {line}: {len(row)} cells under a header of {width}; "
                    "quote cells that hold the separator, and remove notes and cut-off rows"
                )
            row = row[:width] + [""] * (width - len(row))
        if held:
            ordinary = ordinary or _says_total(held[1])
            yield held
        held, skipped, blanks = (line, row), skipped + blanks, 0
    if held and _says_total(held[1]) and not ordinary:
        raise InputError(f"{path}, line {held[0]} looks like a row of totals: remove it")
    if held:
        yield held
    if skipped:
        warn(f"{path}: {skipped} rows with nothing in any cell are not counted as data")
