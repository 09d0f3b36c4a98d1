"""Reads a table file in pieces."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import PART_INDEX, FileLayout, ReadOptions, Table
from pyro_vbc.data.readers import columnar, repeated_columns, workbooks
from pyro_vbc.data.readers.body import data_rows, with_unwritten_columns
from pyro_vbc.data.readers.compression import format_suffix
from pyro_vbc.data.readers.delimited import NumberedRow, delimited_rows
from pyro_vbc.data.readers.fasttext import fasttext_table, is_fasttext
from pyro_vbc.data.readers.header import check_row_width, count_filled, count_subheaders, find_header
from pyro_vbc.data.readers.json_records import JSON_SUFFIXES, json_table
from pyro_vbc.data.readers.text_files import encoding_of
from pyro_vbc.data.rounds import unescaped
from pyro_vbc.data.tables.cells import NumberCell, distinct_texts, name_key, positions_by
from pyro_vbc.errors import InputError, listing, warn

CELLS_A_PIECE = 1_000_000

_MAX_COUNTED_COLUMNS = 5000
"""Past this width a piece grows beyond CELLS_A_PIECE, since each column of each piece has a fixed cost."""
_BLOCK_THRESHOLD = 1000
"""A piece with more columns than this, and fewer rows, is one block of strings, to avoid that cost."""
_TEXT = pd.StringDtype("pyarrow")
_UNREADABLE = {".tar", ".tgz", ".7z", ".rar", ".zst"}


def table_pieces(path: Path, options: ReadOptions) -> Generator[Table, None, None]:
    """The table's rows in order, in pieces of bounded size. A file of no other format is delimited text."""
    suffix = format_suffix(path)
    layout: FileLayout = {"encoding": options.encoding} if options.encoding else {}
    if suffix in _UNREADABLE:
        raise InputError(f"{path} is a {suffix} archive: unpack it, and name the table or the folder in it")
    if suffix in columnar.SUFFIXES or path.is_dir():
        pieces = columnar.arrow_tables(path, options, CELLS_A_PIECE)
    elif suffix in columnar.STATISTICS_FORMATS:
        pieces = iter([columnar.statistics_table(path)])
    elif suffix in workbooks.SUFFIXES:
        rows, sheet_name = workbooks.sheet_rows(path, options)
        layout["sheet"] = sheet_name
        layout["sheet_named"] = bool(options.sheet)
        pieces = _pieces(path, rows, options, is_workbook=True)
    else:
        encoding = encoding_of(path, options)
        if not options.encoding and not encoding.startswith("utf"):
            layout["detected_encoding"] = encoding
        pieces = _text_pieces(path, encoding, options)
    if options.no_header:
        layout["no_header"] = True
    has_rows = False
    for piece in pieces:
        if len(piece):
            has_rows = True
            piece = replace(piece, name=str(path), layout=piece.layout | layout)
            yield unescaped(replace(piece, decimal=options.decimal, date_order=options.date_order))
    if not has_rows:
        raise InputError(f"{path} has no rows of data")


def _text_pieces(path: Path, encoding: str, options: ReadOptions) -> Iterator[Table]:
    if format_suffix(path) in JSON_SUFFIXES:
        return iter([json_table(path, encoding, options)])
    if is_fasttext(path, encoding, options):
        return iter([fasttext_table(path, encoding)])
    rows, separator = delimited_rows(path, encoding, options)
    decimal_mark = "." if separator in ", " else None
    malformed: dict[int, str] | None = {} if options.keeps_malformed else None
    pieces = _pieces(path, rows, options, malformed=malformed)
    return (replace(piece, format_decimal=decimal_mark, unit="line", malformed=malformed) for piece in pieces)


def read_table(paths: Sequence[Path], options: ReadOptions) -> Table:
    """Reads a whole table into memory, from its one file or from its several parts."""
    pieces = [piece for path in paths for piece in table_pieces(path, options)]
    first = pieces[0]
    if len(pieces) == 1:
        return first
    frames = _with_same_columns(pieces)
    if len(paths) == 1:
        return replace(first, frame=pd.concat(frames))
    frame = pd.concat(frames, keys=[piece.name for piece in pieces], names=PART_INDEX)
    return replace(first, frame=frame, name=str(paths[0].parent))


def _with_same_columns(pieces: list[Table]) -> list[pd.DataFrame]:
    """The pieces' frames under the first one's names. An empty column that some piece lacks is left out."""
    first = pieces[0]
    if all(piece.column_names == first.column_names for piece in pieces):
        return [piece.frame for piece in pieces]
    positions = positions_by(name_key, first.column_names)
    spellings = {key: first.column_names[position] for key, position in positions.items()}
    frames = [
        piece.frame.rename(columns=lambda name: spellings.get(name_key(name), name)) for piece in pieces
    ]
    shared = [name for name in frames[0] if all(name in frame for frame in frames)]
    for piece, frame in zip(pieces, frames, strict=True):
        extra = [name for name in frame.columns.difference(shared) if any(distinct_texts(frame[name])[1])]
        if extra:
            raise InputError(
                f"{piece.name} has {listing(extra)}, which another part of the table lacks: "
                "give all parts the same columns"
            )
    return [frame[shared] for frame in frames]


def _pieces(
    path: Path,
    rows: Iterator[NumberedRow],
    options: ReadOptions,
    is_workbook: bool = False,
    malformed: dict[int, str] | None = None,
) -> Iterator[Table]:
    """Finds the header, and yields the rows below it as tables that are indexed by line number."""
    head = []
    for line_number, row in islice(rows, 100):
        check_row_width(path, row, options)
        head.append((line_number, row))
    if not any(count_filled(row) for _, row in head):
        return
    start, header, given_names = find_header(path, [row for _, row in head], options, ragged=is_workbook)
    names = repeated_columns.numbered(path, given_names, options)
    repeats = {name: given for name, given in zip(names, given_names, strict=True) if name != given}
    below = head[start:]
    subheaders = 0 if options.no_header else count_subheaders([row for _, row in below])
    if subheaders:
        lines = ", ".join(str(line_number) for line_number, _ in below[:subheaders])
        warn(f"{path}: left out {subheaders} of its rows as units or descriptions (line {lines})")
    below = below[subheaders:]
    rows = chain(below, rows)
    if not is_workbook:
        rows = with_unwritten_columns(path, rows, below, names, options)
    body = data_rows(path, rows, header, is_workbook, options.for_training, malformed)
    rows_per_piece = CELLS_A_PIECE // min(len(names), _MAX_COUNTED_COLUMNS) + 1
    while piece := list(islice(body, rows_per_piece)):
        line_numbers, piece_rows = zip(*piece, strict=True)
        index = pd.Index(line_numbers)
        if not is_workbook and len(piece_rows) < _BLOCK_THRESHOLD < len(names):
            frame = pd.DataFrame(np.array(piece_rows, object), index, names, object)
        else:
            columns = (_column(cells, index, is_workbook) for cells in zip(*piece_rows, strict=True))
            frame = pd.DataFrame(dict(zip(names, columns, strict=True)), index, copy=False)
        yield repeated_columns.table_of(frame, repeats, options)


def _column(
    cells: tuple[str, ...], index: pd.Index, is_workbook: bool
) -> np.ndarray | pd.Series | pd.api.extensions.ExtensionArray:
    """A column of text, unless a workbook types some of its cells as numbers."""
    if is_workbook and any(isinstance(cell, NumberCell) for cell in cells):
        if all(isinstance(cell, NumberCell) or not cell for cell in cells):
            return np.array([float(cell or "nan") for cell in cells])
        return pd.Series(cells, index, object)
    return pd.array(cells, dtype=_TEXT)
