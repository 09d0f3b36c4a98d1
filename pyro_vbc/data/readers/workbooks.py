"""Reads the sheet of an Excel or OpenDocument workbook that has the wanted columns."""

from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.compression import check_unpacked_size
from pyro_vbc.data.readers.delimited import NumberedRow
from pyro_vbc.data.tables.cells import NumberCell, as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_rows(path: Path, options: ReadOptions) -> tuple[Iterator[NumberedRow], str]:
    """Returns the rows of the sheet that holds the data, and that sheet's name."""
    check_unpacked_size(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            if options.sheet:
                sheet = _sheet_by_name(path, book, options.sheet)
            else:
                sheet = _choose_sheet(path, book, options)
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook ({error})") from error
    # calamine leaves out the empty columns to the left of the data.
    margin = [""] * sheet.start[1] if sheet.height and sheet.start else []
    rows = ([*margin, *map(_cell_text, row)] for row in _rows(sheet))
    return enumerate(rows, 1), sheet.name


def _rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    return sheet.iter_rows() if sheet.height else iter(())


def _cell_text(value: object) -> str:
    if type(value) is date:
        value = datetime.combine(value, time())
    return NumberCell(as_text(value)) if type(value) in (int, float) else as_text(value)


def _sheet_by_name(path: Path, book: CalamineWorkbook, name: str) -> CalamineSheet:
    for sheet_name in book.sheet_names:
        if name_key(sheet_name) == name_key(name):
            return book.get_sheet_by_name(sheet_name, load_merged_cells=False)
    raise InputError(f"{path} has no sheet {name!r}; it has {listing(book.sheet_names)}")


def _choose_sheet(path: Path, book: CalamineWorkbook, options: ReadOptions) -> CalamineSheet:
    """The first of the sheets with most of the sought names in one row. Visible sheets win a tie.

    In training, the workbook is refused if that sheet looks like notes on a larger one.
    """
    sought = set(map(name_key, options.header_names))
    sheets = {}
    scores = {}
    for metadata in book.sheets_metadata:
        if metadata.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = book.get_sheet_by_name(metadata.name, load_merged_cells=False)
        if sheet.height:
            matches = max(len(sought & set(map(name_key, row))) for row in islice(_rows(sheet), 100))
            sheets[metadata.name] = sheet
            scores[metadata.name] = (matches, metadata.visible == SheetVisibleEnum.Visible)
    if not sheets:
        raise InputError(f"{path} has no rows of data")
    best_score = max(scores.values())
    candidates = [name for name, score in scores.items() if score == best_score]
    chosen = candidates[0]
    largest = max(candidates, key=lambda name: sheets[name].height * sheets[name].width)
    if options.training_layout.get("sheet_named") and options.training_layout["sheet"] in candidates:
        chosen = options.training_layout["sheet"]
    elif options.for_training and chosen != largest and _looks_like_notes(sheets[chosen], sheets[largest]):
        raise InputError(
            f"the sheets {listing(candidates)} of {path} may each hold the data: name one with --sheet"
        )
    if len(sheets) > 1:
        warn(f"{path} has {len(sheets)} sheets; only {chosen!r} is read, unless --sheet names another")
    return sheets[chosen]


def _looks_like_notes(sheet: CalamineSheet, data_sheet: CalamineSheet) -> bool:
    """Whether `sheet` is short, or lists in one column most of the names in a row of `data_sheet`."""
    columns = [set(map(name_key, cells)) for cells in zip(*islice(_rows(sheet), 2000), strict=True)][:10]
    possible_headers = [
        {name_key(cell) for cell in row if cell and isinstance(cell, str)}
        for row in islice(_rows(data_sheet), 10)
    ]
    lists_header = any(
        len(header & column) > max(2, len(header) / 2) for header in possible_headers for column in columns
    )
    return lists_header or sheet.height < max(20, data_sheet.height / 10)
