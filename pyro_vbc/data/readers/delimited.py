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
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError, warn

_UNICODE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells
_HEAD = 2_000_000
"""The characters from which the layout is told."""
_PLAIN = ReadOptions()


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


def open_text(path: Path, reading: ReadOptions = _PLAIN) -> IO[str]:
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
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or pass --encoding; "
            "an archive must be unpacked, and a table of another format saved as .csv or .parquet"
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
    if _parted_by_blanks(lines, best, sought):
        return " "
    return best if agreement(best) else ","


def _with_spaces(line: str) -> str:
    return line.strip().replace("\t", " ")


def _parted_by_blanks(lines: list[str], rival: str, sought: tuple[str, ...]) -> bool:
    """Whether runs of spaces and tabs part the columns. Every line must agree."""
    cells = list(filter(None, csv.reader(map(_with_spaces, lines), delimiter=" ", skipinitialspace=True)))
    widths, others = list(map(len, cells)), list(filter(None, csv.reader(lines, delimiter=rival)))
    if (
        not widths
        or not 1 < widths[0] <= min(widths)
        or max(widths) > widths[0] + 1
        or len(set(widths[1:])) > 1
    ):
        return False
    if any(cell[-1:] in tuple(_SEPARATORS) for row in cells[-3:] for cell in row[:-1]):
        return False
    if len(others[0]) == 1:  # unless the header is one name, such as "full name"
        return name_key(others[0][0].strip().strip('"')) not in map(name_key, sought)
    # The rival would leave several numbers in one cell, or it is a tab that some lines double.
    joined = sum(any(re.fullmatch(r" *[\d.,-]+( +[\d.,-]+)+ *", cell) for cell in row) for row in others)
    ragged = rival == "\t" and len(set(map(len, others[1:]))) > 1 and not any(" " in line for line in lines)
    return len(set(widths)) == 1 and (joined > len(others) / 2 or ragged)


def _has_row_names(lines: list[str], separator: str) -> bool:
    """R's write.table leaves the row names out of the header. A stray cell in each row is not that."""
    header, *rows = list(filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))) or [[]]
    names, quoted = [row[0] for row in rows], all(line.startswith('"') for line in lines if line.strip())
    longer = {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows)
    if not longer or len(set(names)) < len(names) or not (quoted or (len(names) > 2 and len(header) > 1)):
        return False
    if not all(re.fullmatch(r"[0-9]{1,12}", name) for name in names):
        return not any(re.fullmatch(r"[-+]?[\d.,]*", name) for name in names)
    numbers = list(map(int, names))
    rising = numbers == (list(range(1, len(names) + 1)) if separator == "," else sorted(numbers))
    return rising or (quoted and not all(re.fullmatch(r'("[^"]*".?)*', line.strip()) for line in lines))


def _without_notes(head: list[str], reading: ReadOptions) -> list[str]:
    """What replaces the lines after a # above columns parted by blanks. NumPy's last one is the header."""
    notes = list(takewhile(re.compile(r"#+\s").match, head))
    body = [line for line in head[len(notes) :] if line.strip()]
    if not (notes and body) or _separator(body, reading.sought) != " ":
        return []
    names, first = notes[-1].lstrip("#"), body[0].split()
    sought, keys = set(map(name_key, reading.sought)), set(map(name_key, names.split()))
    named = bool(sought & keys) and sought.isdisjoint(map(name_key, first)) and not reading.no_header
    is_header = len(names.split()) == len(first) and (named or reading.header)
    return [""] * (len(notes) - 1) + [names * is_header]


def delimited_rows(path: Path, reading: ReadOptions) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with the number of its line, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    file = open_text(path, reading)
    try:
        head = [line[:_HEAD] for line in file.readlines(_HEAD)[:200]]
        file.seek(0)
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        separator = declared[1] if declared else _separator(head, reading.sought)
        # A header such as "# width height" may also name a column of row numbers.
        numbered = separator == " " and len({len(line.split()) for line in head if line.strip()}) == 1
        notes = [] if declared or (numbered and not reading.no_header) else _without_notes(head, reading)
        separator = " " if notes else separator
        lines = _with_spaces if separator == " " else str
        row_names = not (reading.no_header or notes) and _has_row_names(list(map(lines, head)), separator)
    except csv.Error as error:
        file.close()
        raise InputError(f"{path} cannot be read as a table ({error}): save it as CSV in UTF-8") from error

    def rows() -> Iterator[tuple[int, list[str]]]:
        with file:
            text = map(lines, chain(notes, islice(file, len(notes), None)))
            reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
            line = 1
            try:
                for row in reader:
                    if not (declared and line == 1) and row != ["\x1a"]:
                        yield line, [""] * (row_names and line == 1) + row
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{path}, line {line}: {error}; check the quotation marks there") from error

    return rows(), separator
