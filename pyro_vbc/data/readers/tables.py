"""Reads a table file in pieces: finds its header under any title rows, and settles its decimal mark."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_vbc.data.cells import as_text, decimal_mark, name_key, usual_mark
from pyro_vbc.data.examples import Reading, Table
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.readers.delimited import delimited_rows
from pyro_vbc.data.readers.excel import NumberCell, excel_rows
from pyro_vbc.data.readers.parquet import parquet_frames
from pyro_vbc.errors import InputError, listing, warn

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, *(f"{s}.gz" for s in TEXT_SUFFIXES), ".xlsx", ".xlsm", ".parquet", ".pq")
CELLS_A_PIECE = 1_000_000

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt\w*:?", re.IGNORECASE)
NumberedRows = Iterator[tuple[int, list[str]]]


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def table_pieces(path: Path, reading: Reading) -> Iterator[Table]:
    """The table's rows in order, in pieces of bounded size."""
    suffix, unit, point_is_usual = path.suffix.lower(), "row", True
    if suffix in (".parquet", ".pq"):
        frames = parquet_frames(path, CELLS_A_PIECE)
    elif suffix in (".xlsx", ".xlsm"):
        frames = _frames(path, excel_rows(path, reading), reading, ragged=True)
    else:
        rows, separator = delimited_rows(path)
        frames, unit, point_is_usual = _frames(path, rows, reading), "line", separator == ","
    decimal, empty = reading.decimal, True
    for frame in frames:
        empty = False
        decimal = decimal or decimal_mark(frame)
        yield Table(
            frame, str(path), decimal, usual_mark(frame) if point_is_usual and not decimal else None, unit
        )
    if empty:
        raise InputError(f"{path} has no rows of data")


def read_table(path: Path, reading: Reading) -> Table:
    pieces = list(table_pieces(path, reading))
    usual = "." if all(piece.usual for piece in pieces) else None
    return replace(pieces[-1], frame=pd.concat([piece.frame for piece in pieces]), usual=usual)


def _column(cells: tuple[str, ...]) -> Any:
    if any(cells) and all(isinstance(cell, NumberCell) or not cell for cell in cells):
        return [float(cell or "nan") for cell in cells]
    return pd.array(cells, dtype="string[pyarrow]")


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _header_position(head: list[tuple[int, list[str]]], reading: Reading) -> int:
    """The first row that is about as full as the rows below it, or the one with the columns sought."""
    wanted = {name_key(name) for name in (*reading.target, *reading.expected)}
    fullest = max(_filled(row) for _, row in head)
    full = [i for i, (_, row) in enumerate(head) if _filled(row) > fullest / 2] or [0]
    found = {i: len(wanted & {name_key(cell) for cell in head[i][1]}) for i in full}
    if max(found.values()):
        return max(found, key=lambda i: found[i])
    return next((i for i in full if _filled(head[i][1]) >= fullest - 1), full[0])


def _column_names(path: Path, header: list[str]) -> list[str]:
    names = [" ".join(as_text(cell.lstrip("\ufeff")).split()) for cell in header]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(
            f"{path} has more than one column named {listing(twice)}: it needs a header row of distinct names"
        )
    return [name or f"unnamed {i + 1}" for i, name in enumerate(names)]


def _check_is_header(path: Path, names: list[str], reading: Reading) -> None:
    """A first row of data must not vanish as the header. pandas' column numbers are a header."""
    numbers = all(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", name) for name in names)
    counted = names == [str(i) for i in range(len(names))]
    if numbers and not counted and not set(names) & {*reading.target, *reading.expected}:
        raise InputError(f"{path} starts with a row of numbers: add a header row that names the columns")


def _frames(path: Path, rows: NumberedRows, reading: Reading, ragged: bool = False) -> Iterator[pd.DataFrame]:
    head = list(islice(rows, 100))
    if not any(_filled(row) for _, row in head):
        return
    position = _header_position(head, reading)
    header = head[position][1]
    if ragged:
        header = header + [""] * (max(len(row) for _, row in head) - len(header))
    names = _column_names(path, header)
    _check_is_header(path, names, reading)
    body = _data_rows(path, chain(head[position + 1 :], rows), header, ragged)
    while piece := list(islice(body, max(1, CELLS_A_PIECE // len(names)))):
        lines, cells = zip(*piece, strict=True)
        columns = (_column(column) for column in zip(*cells, strict=True))
        yield pd.DataFrame(dict(zip(names, columns, strict=True)), index=pd.Index(lines))


def _says_total(row: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(row[0].strip() or next(filter(None, map(str.strip, row)), "")))


def _data_rows(path: Path, rows: NumberedRows, header: list[str], ragged: bool) -> NumberedRows:
    width, blanks, skipped = len(header), 0, 0
    named = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    held: tuple[int, list[str]] | None = None  # the last row is looked at twice
    ordinary = False  # "total" is one of the table's own categories
    for line, row in rows:
        if width == 1 and row == [""]:  # how a table of one column writes an empty cell
            pass
        elif not row or (not row[0].strip() and not _filled(row)):
            blanks += (len(row) > 1 or width == 1) and held is not None
            continue
        if row == header:  # files pasted together
            continue
        if len(row) != width:
            if _filled(row[width:]) or (len(row) < named and not ragged):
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
