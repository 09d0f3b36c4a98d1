"""Reads CSV and TSV as spreadsheets save them: any usual encoding, separator and line end."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.errors import InputError, warn

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path) as file:
                file.seek(0, io.SEEK_END)  # reads it through, so that damage shows before any row is used
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut short or is not a gzip file ({error})") from error
    return io.TextIOWrapper(_open(path), _encoding(path), newline="")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        head = file.read(4096)
        for bom, encoding in _BOMS:
            if head.startswith(bom):
                return encoding
        if b"\0" in head:
            for nulls, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
                if nulls.count(0) > 0.8 * len(nulls):
                    return encoding
            raise InputError(f"{path} is not a text file: save the table as CSV, .xlsx or Parquet")
        decoder, block = codecs.getincrementaldecoder("utf-8")(), head
        try:
            while block:
                decoder.decode(block)
                block = file.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            warn(
                f"{path} is not UTF-8 and is read as Windows-1252; if its letters look "
                "wrong, save it as UTF-8"
            )
            return "cp1252"
    return "utf-8"


def _separator(lines: list[str]) -> str:
    def agreement(separator: str) -> int:
        """How many lines have the usual number of cells, if that is more than one."""
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=separator) if row)
        return max((rows for width, rows in widths.items() if width > 1), default=0)

    # Only the true separator also splits the header, and so wins by that line.
    best = max(_SEPARATORS, key=agreement)
    first = next((line for line in lines if line.strip()), "")
    if (
        best == ","
        and "," not in first
        and all(re.fullmatch(r"\s*(-?\d+(,\d+)?)?\s*", line) for line in lines[1:])
    ):
        return ";"  # one column of numbers with decimal commas
    return best if agreement(best) else ","


def delimited_rows(path: Path) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with the number of its line, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    file = open_text(path)
    try:
        head = list(islice(file, 200))
        file.seek(0)
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        separator = declared[1] if declared else _separator(head)
    except (UnicodeError, csv.Error) as error:
        file.close()
        raise InputError(f"{path} cannot be read as a table ({error}): save it as CSV in UTF-8") from error

    def rows() -> Iterator[tuple[int, list[str]]]:
        with file:
            reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 1
            try:
                for row in reader:
                    if not (declared and line == 1) and row != ["\x1a"]:
                        yield line, row
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{path}, line {line}: {error}; check the quotation marks there") from error
            except UnicodeError as error:
                raise InputError(
                    f"{path} is in an unknown encoding near line {line}: save it as UTF-8"
                ) from error

    return rows(), separator
