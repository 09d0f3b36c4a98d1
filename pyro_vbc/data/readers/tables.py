"""Reads a table file in pieces."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import FileLayout, ReadOptions, Table
from pyro_vbc.data.readers import workbooks
from pyro_vbc.data.readers.delimited import NumberedRow, delimited_rows, format_suffix
from pyro_vbc.data.readers.header import check_row_width, count_filled, find_header
from pyro_vbc.data.readers.json_records import json_table
from pyro_vbc.data.readers.parquet import parquet_tables
from pyro_vbc.data.tables.cells import NumberCell
from pyro_vbc.errors import InputError, warn

CELLS_A_PIECE = 1_000_000

_MAX_COUNTED_COLUMNS = 5000
"""Past this width a piece grows beyond CELLS_A_PIECE, since each column of each piece has a fixed cost."""
_BLOCK_THRESHOLD = 1000
"""A piece with more columns than this, and fewer rows, is one block of strings, to avoid that cost."""
_TEXT = pd.StringDtype("pyarrow")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt\w*:?", re.IGNORECASE)


def table_pieces(path: Path, options: ReadOptions) -> Iterator[Table]:
    """The table's rows in order, in pieces of bounded size. A file of no other format is delimited text."""
    suffix = format_suffix(path)
    layout: FileLayout = {"encoding": options.encoding} if options.encoding else {}
    if suffix in (".parquet", ".pq"):
        pieces = parquet_tables(path, CELLS_A_PIECE)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        pieces = iter([json_table(path, options)])
    elif suffix in workbooks.SUFFIXES:
        rows, sheet_name = workbooks.sheet_rows(path, options)
        layout["sheet"] = sheet_name
        layout["sheet_named"] = bool(options.sheet)
        pieces = (Table(frame) for frame in _frames(path, rows, options, is_workbook=True))
    else:
        rows, separator = delimited_rows(path, options)
        decimal_mark = "." if separator in ", " else None
        pieces = (
            Table(frame, format_decimal=decimal_mark, unit="line") for frame in _frames(path, rows, options)
        )
    if options.no_header:
        layout["no_header"] = True
    has_rows = False
    for piece in pieces:
        if len(piece):
            has_rows = True
            yield replace(piece, name=str(path), decimal=options.decimal, layout=layout)
    if not has_rows:
        raise InputError(f"{path} has no rows of data")


def read_table(path: Path, options: ReadOptions) -> Table:
    """Reads the whole table into memory."""
    pieces = list(table_pieces(path, options))
    if len(pieces) == 1:
        return pieces[0]
    return replace(pieces[0], frame=pd.concat([piece.frame for piece in pieces]))


def _frames(
    path: Path, rows: Iterator[NumberedRow], options: ReadOptions, is_workbook: bool = False
) -> Iterator[pd.DataFrame]:
    """Finds the header, and yields the rows below it as frames that are indexed by line number."""
    head = []
    for line_number, row in islice(rows, 100):
        check_row_width(path, row, options)
        head.append((line_number, row))
    if not any(count_filled(row) for _, row in head):
        return
    start, header, names = find_header(path, [row for _, row in head], options, ragged=is_workbook)
    body = _data_rows(path, chain(head[start:], rows), header, ragged=is_workbook)
    rows_per_piece = CELLS_A_PIECE // min(len(names), _MAX_COUNTED_COLUMNS) + 1
    while piece := list(islice(body, rows_per_piece)):
        line_numbers, piece_rows = zip(*piece, strict=True)
        index = pd.Index(line_numbers)
        if not is_workbook and len(piece_rows) < _BLOCK_THRESHOLD < len(names):
            yield pd.DataFrame(np.array(piece_rows, object), index, names, object)
        else:
            columns = (_column(cells, index, is_workbook) for cells in zip(*piece_rows, strict=True))
            yield pd.DataFrame(dict(zip(names, columns, strict=True)), index, copy=False)


def _column(
    cells: tuple[str, ...], index: pd.Index, is_workbook: bool
) -> np.ndarray | pd.Series | pd.api.extensions.ExtensionArray:
    """A column of text, unless a workbook types some of its cells as numbers."""
    if is_workbook and any(isinstance(cell, NumberCell) for cell in cells):
        if all(isinstance(cell, NumberCell) or not cell for cell in cells):
            return np.array([float(cell or "nan") for cell in cells])
        return pd.Series(cells, index, object)
    return pd.array(cells, dtype=_TEXT)


def _starts_with_total(row: list[str]) -> bool:
    first_filled = row[0].strip() or next(filter(None, map(str.strip, row)), "")
    return bool(_TOTAL.fullmatch(first_filled))


def _data_rows(
    path: Path, rows: Iterator[NumberedRow], header: list[str], ragged: bool
) -> Iterator[NumberedRow]:
    """Drops blank rows and repeats of the header, and fits the other rows to the header's width.

    Each row is held back until the next one is read, because a last row of totals is refused.
    """
    width = len(header)
    named_width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    previous: NumberedRow | None = None
    total_is_category = False
    # Only blank rows between rows of data are reported.
    blanks_since_previous = 0
    skipped_blanks = 0
    for line_number, row in rows:
        is_blank = not row or (not row[0].strip() and not count_filled(row))
        # A table of one column writes an empty cell as "", which is a row of data.
        if is_blank and not (width == 1 and row == [""]):
            if previous and (len(row) > 1 or width == 1):
                blanks_since_previous += 1
            continue
        if row == header:  # files pasted together
            continue
        if len(row) != width:
            if count_filled(row[width:]) or (len(row) < named_width and not ragged):
                raise InputError(
                    f"{path}, line {line_number}: {len(row)} cells under a header of {width}; "
                    "quote cells that hold the separator, and remove notes and cut-off rows"
                )
            row = row[:width] + [""] * (width - len(row))
        if previous:
            total_is_category = total_is_category or _starts_with_total(previous[1])
            yield previous
        previous = (line_number, row)
        skipped_blanks += blanks_since_previous
        blanks_since_previous = 0
    if previous:
        line_number, row = previous
        if _starts_with_total(row) and not total_is_category:
            raise InputError(f"{path}, line {line_number} looks like a row of totals: remove it")
        yield previous
    if skipped_blanks:
        warn(f"{path}: {skipped_blanks} rows with nothing in any cell are not counted as data")
