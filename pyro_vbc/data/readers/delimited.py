"""Reads CSV and TSV as spreadsheets save them: any usual encoding, separator and line end."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

import charset_normalizer

from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.errors import InputError, warn

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_PREFERENCE = {"utf_8": 0, "cp1252": 1}
"""The library ranks by how much like prose a reading is, which says little about a table."""
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells


def open_text(path: Path) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            # The high threshold lets cells of symbols through, and still refuses binary files.
            readings = charset_normalizer.from_bytes(
                file.read(),
                threshold=2.5,
                cp_isolation=_ENCODINGS,
                preemptive_behaviour=False,
                enable_fallback=False,
            )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut short or is not a gzip file ({error})") from error
    if not readings:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    encoding = min((reading.encoding for reading in readings), key=lambda name: _PREFERENCE.get(name, 2))
    if encoding == "cp1252":
        warn(f"{path} is not UTF-8 and is read as Windows-1252; if its letters look wrong, save it as UTF-8")
    return opener(path, "rt", encoding="utf_8_sig" if encoding == "utf_8" else encoding, newline="")


def _separator(lines: list[str]) -> str:
    """pyarrow detects no separator, and DuckDB's sniffer drops every row above a ragged one in silence."""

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
    except csv.Error as error:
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

    return rows(), separator
