"""Reads the sheet of a workbook, old or new, that has the wanted columns."""

from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.tables.cells import NumberCell, as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_rows(path: Path, reading: ReadOptions) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with its number, and the sheet's name."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet = _named(path, book, reading.sheet) if reading.sheet else _chosen(path, book, reading)
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook ({error})") from error
    margin = [""] * (sheet.start[1] if sheet.height else 0)
    return ((number, [*margin, *map(_cell, row)]) for number, row in enumerate(_rows(sheet), 1)), sheet.name


def _rows(sheet: Any) -> Iterator[list[Any]]:
    return sheet.iter_rows() if sheet.height else iter(())


def _cell(value: Any) -> str:
    if type(value) is date:
        value = datetime.combine(value, time())
    return NumberCell(as_text(value)) if type(value) in (int, float) else as_text(value)


def _named(path: Path, book: Any, name: str) -> Any:
    found = [own for own in book.sheet_names if name_key(own) == name_key(name)]
    if not found:
        raise InputError(f"{path} has no sheet {name!r}; it has {listing(book.sheet_names)}")
    return book.get_sheet_by_name(found[0])


def _chosen(path: Path, book: Any, reading: ReadOptions) -> Any:
    """Of the sheets with most of the wanted names in one row, the first, unless it looks like notes."""
    wanted = set(map(name_key, reading.sought))
    fits = {}
    for about in book.sheets_metadata:
        if about.typ == SheetTypeEnum.WorkSheet and (sheet := book.get_sheet_by_name(about.name)).height:
            found = max(len(wanted & set(map(name_key, row))) for row in islice(_rows(sheet), 100))
            fits[about.name] = (found, about.visible == SheetVisibleEnum.Visible), sheet
    if not fits:
        raise InputError(f"{path} has no rows of data")
    best = max(fit for fit, _ in fits.values())
    sheets = {name: sheet for name, (fit, sheet) in fits.items() if fit == best}
    name = next(iter(sheets))
    largest = max(sheets, key=lambda own: sheets[own].height * sheets[own].width)
    if reading.trained.get("sheet_named") and reading.trained["sheet"] in sheets:
        name = reading.trained["sheet"]
    elif reading.for_training and name != largest and _may_describe(sheets[name], sheets[largest]):
        raise InputError(
            f"the sheets {listing(sheets)} of {path} may each hold the data: name one with --sheet"
        )
    if len(fits) > 1:
        warn(f"{path} has {len(fits)} sheets; only {name!r} is read, unless --sheet names another")
    return sheets[name]


def _may_describe(sheet: Any, other: Any) -> bool:
    """Whether it is short, or lists in one column most of the names in a row of the other sheet."""
    columns = [set(map(name_key, cells)) for cells in zip(*islice(_rows(sheet), 2000), strict=True)][:10]
    rows = [{name_key(c) for c in row if c and isinstance(c, str)} for row in islice(_rows(other), 10)]
    listed = any(len(row & column) > max(2, len(row) / 2) for row in rows for column in columns)
    return listed or sheet.height < max(20, other.height / 10)
