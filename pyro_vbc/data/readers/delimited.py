"""Reads CSV and TSV as spreadsheets save them: any usual encoding, separator and line end."""

import bz2
import codecs
import csv
import gzip
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from pyro_vbc.data.cells import name_key
from pyro_vbc.data.examples import Reading
from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.errors import InputError, warn

_UNICODE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells
_PLAIN = Reading()


def format_suffix(path: Path) -> str:
    """.csv for both t.csv and t.csv.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if opener is open or getattr(error, "errno", None):
            raise
        raise InputError(f"{path} is cut short or is not a {path.suffix} file ({error})") from error


def open_text(path: Path, reading: Reading = _PLAIN) -> IO[str]:
    """An encoding that was named in training takes the place of Windows-1252 for later files."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    named = reading.encoding or reading.trained.get("encoding")
    try:
        "".encode(legacy := codecs.lookup(named or "cp1252").name.replace("-sig", ""))
        order = [legacy] if reading.encoding else ["utf_8", legacy, *_UNICODE]
        with open_bytes(path) as file:
            data = file.read()
        if reading.encoding:
            data.decode(encoding := legacy)
        else:
            # The high threshold lets cells of symbols through, and still refuses binary files.
            found = charset_normalizer.from_bytes(
                data, threshold=2.5, cp_isolation=order, preemptive_behaviour=False, enable_fallback=False
            )
            # The library ranks by how much like prose a reading is, which says little about a table.
            ranks = {legacy: 1} | {"utf-8": 0}
            names = [codecs.lookup(own.encoding).name for own in found]
            encoding = min(names, key=lambda name: ranks.get(name, 2), default="")
    except LookupError as error:
        raise InputError(f"there is no encoding {named!r}: --encoding takes names such as cp1251") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in {named} ({error})") from error
    if not encoding:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or pass --encoding"
        )
    if encoding == "cp1252" and not named:
        warn(f"{path} is not UTF-8 and is read as Windows-1252; if its letters look wrong, pass --encoding")
    return opener(path, "rt", encoding="utf_8_sig" if encoding == "utf-8" else encoding, newline="")


def _separator(lines: list[str], sought: tuple[str, ...]) -> str:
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
    cells = list(csv.reader(map(str.strip, lines), delimiter=" ", skipinitialspace=True))
    widths = [len(row) for row in cells if row]
    # Spaces part the columns only if every line agrees, and the header is no one name such as "full name".
    spaced = (
        widths and 1 < widths[0] <= min(widths) and max(widths) <= widths[0] + 1 and len(set(widths[1:])) < 2
    )
    lone = name_key(first.strip().strip('"')) in map(name_key, sought)
    loose = any(cell[-1:] in tuple(_SEPARATORS) for row in cells[-3:] for cell in row[:-1])
    if spaced and not lone and not loose and len(next(csv.reader([first], delimiter=best))) == 1:
        return " "
    return best if agreement(best) else ","


def _has_row_names(lines: list[str], separator: str) -> bool:
    """R's write.table leaves the row names out of the header. Unquoted decimal commas are not that."""
    header, *rows = list(filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))) or [[]]
    names, quoted = [row[0] for row in rows], all(line.startswith('"') for line in lines)
    plain = quoted or separator != "," or not any(re.fullmatch(r"-?\d+", name) for name in names)
    longer = {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows)
    counted = len(names) > 2 and names == [str(i + 1) for i in range(len(names))]
    return longer and len(header) > 1 and len(set(names)) == len(names) and (plain or counted)


def delimited_rows(path: Path, reading: Reading) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with the number of its line, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    file = open_text(path, reading)
    try:
        head = file.readlines(2_000_000)[:200]
        file.seek(0)
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        separator = declared[1] if declared else _separator(head, reading.sought)
        lines = str.strip if separator == " " else str
        row_names = not reading.no_header and _has_row_names(list(map(lines, head)), separator)
    except csv.Error as error:
        file.close()
        raise InputError(f"{path} cannot be read as a table ({error}): save it as CSV in UTF-8") from error

    def rows() -> Iterator[tuple[int, list[str]]]:
        with file:
            reader = csv.reader(map(lines, file), delimiter=separator, skipinitialspace=True, strict=True)
            line = 1
            try:
                for row in reader:
                    if not (declared and line == 1) and row != ["\x1a"]:
                        yield line, [""] * (row_names and line == 1) + row
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{path}, line {line}: {error}; check the quotation marks there") from error

    return rows(), separator
