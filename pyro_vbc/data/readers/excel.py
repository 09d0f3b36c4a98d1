"""Reads the sheet of a workbook that has the wanted columns."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pyro_vbc.data.cells import as_text, name_key
from pyro_vbc.data.examples import Reading
from pyro_vbc.errors import InputError, warn


class NumberCell(str):
    """A spreadsheet cell that holds a true number, to which no decimal mark applies."""


def excel_rows(path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    """Each row with its number."""
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a readable Excel workbook ({error})") from error
    wanted = {name_key(name) for name in (*reading.target, *reading.expected)}

    def fit(sheet: Any) -> tuple[int, bool]:
        sheet.reset_dimensions()  # some writers state a wrong size
        cells = {name_key(c) for row in islice(sheet.values, 50) for c in row if c is not None}
        return len(cells & wanted), bool(cells)

    try:
        sheet = max(book.worksheets, key=fit)
        if len(book.worksheets) > 1:
            warn(f"{path} has {len(book.worksheets)} sheets; only {sheet.title!r} is read")
        for number, row in enumerate(sheet.values, 1):
            yield number, [NumberCell(as_text(c)) if type(c) in (int, float) else as_text(c) for c in row]
    finally:
        book.close()
