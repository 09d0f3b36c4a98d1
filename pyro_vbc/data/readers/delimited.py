"""Reads CSV and TSV as spreadsheets save them: any usual encoding, separator and line end."""

import bz2
import codecs
import csv
import gzip
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError, warn

NumberedRow = tuple[int, list[str]]
"""A row's line number, counted from 1, and its cells."""

_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells
_SAMPLE_CHARACTERS = 2_000_000
_SAMPLE_LINES = 200
"""The layout is detected from the start of the file, up to these limits."""
_DEFAULT_OPTIONS = ReadOptions()


def format_suffix(path: Path) -> str:
    """The suffix that names the format: .csv for both t.csv and t.csv.gz."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a plain or compressed file. Damaged compressed data raises an `InputError`."""
    opener = _DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if opener is open or getattr(error, "errno", None):
            raise
        raise InputError(f"{path} is cut short or is not a {path.suffix} file ({error})") from error


def open_text(path: Path, options: ReadOptions = _DEFAULT_OPTIONS) -> IO[str]:
    """Opens a plain or compressed text file in the encoding that the user named, or else the detected one."""
    if options.encoding:
        encoding = _check_encoding(path, options.encoding)
    else:
        encoding = _detect_encoding(path, options.training_layout.get("encoding"))
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # skips a byte order mark, if there is one
    opener = _DECOMPRESSORS.get(path.suffix.lower(), open)
    return opener(path, "rt", encoding=encoding, newline="")


def _codec_name(encoding: str) -> str:
    """Python's standard name for a text encoding."""
    try:
        codec = codecs.lookup(encoding).name.replace("-sig", "")
        "".encode(codec)  # refuses codecs that are not for text, such as base64
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"there is no encoding {encoding!r}: --encoding takes names such as cp1251"
        ) from error
    return codec


def _check_encoding(path: Path, encoding: str) -> str:
    """Checks that the whole file is in this encoding, and returns the encoding's standard name."""
    codec = _codec_name(encoding)
    with open_bytes(path) as file:
        data = file.read()
    try:
        data.decode(codec)
    except UnicodeError as error:
        raise InputError(f"{path} is not text in {encoding} ({error})") from error
    return codec


def _detect_encoding(path: Path, training_encoding: str | None) -> str:
    """Chooses among Unicode and Windows-1252. An encoding named in training replaces Windows-1252."""
    candidates = ["utf_8", _codec_name(training_encoding or "cp1252"), *_WIDE_ENCODINGS]
    with open_bytes(path) as file:
        # The high threshold lets cells of symbols through, and still refuses binary files.
        matches = charset_normalizer.from_bytes(
            file.read(),
            cp_isolation=candidates,
            threshold=2.5,
            preemptive_behaviour=False,
            enable_fallback=False,
        )
    best = matches.best()
    if best is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or pass --encoding; "
            "an archive must be unpacked, and a table of another format saved as .csv or .parquet"
        )
    # The library ranks by likeness to prose, and so may read a table's "5 €" in UTF-8 as Windows-1252.
    if any(match.encoding == "utf_8" for match in matches):
        return "utf-8"
    if best.encoding == "cp1252" and not training_encoding:
        warn(f"{path} is not UTF-8 and is read as Windows-1252; if its letters look wrong, pass --encoding")
    return best.encoding


@dataclass(frozen=True)
class _Layout:
    separator: str
    declares_separator: bool
    """The first line is Excel's "sep=;", and is not a row."""
    comment_replacements: list[str]
    """The lines to read in place of the comment lines at the top."""
    has_row_names: bool


def delimited_rows(path: Path, options: ReadOptions) -> tuple[Iterator[NumberedRow], str]:
    """Returns the file's rows, which are read lazily, and its separator."""
    file = open_text(path, options)
    sample = [line[:_SAMPLE_CHARACTERS] for line in file.readlines(_SAMPLE_CHARACTERS)[:_SAMPLE_LINES]]
    file.seek(0)
    try:
        layout = _detect_layout(sample, options)
    except csv.Error as error:
        file.close()
        raise InputError(f"{path} cannot be read as a table ({error}): save it as CSV in UTF-8") from error
    return _read_rows(path, file, layout), layout.separator


def _read_rows(path: Path, file: IO[str], layout: _Layout) -> Iterator[NumberedRow]:
    with file:
        replacements = layout.comment_replacements
        lines: Iterable[str] = chain(replacements, islice(file, len(replacements), None))
        if layout.separator == " ":
            lines = map(_tabs_to_spaces, lines)
        reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
        line_number = 1
        try:
            for row in _allow_long_cells(reader):
                is_declaration = layout.declares_separator and line_number == 1
                if not is_declaration and row != ["\x1a"]:  # DOS ends a file with this character
                    if layout.has_row_names and line_number == 1:
                        row.insert(0, "")
                    yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line_number}: {error}; check the quotation marks there"
            ) from error


def _allow_long_cells(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """The rows of a `csv.reader`, with cells of up to MAX_CELL_CHARACTERS.

    The limit of `csv` holds for the whole process, so it is put back before each row is handed on.
    """
    while True:
        previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
        try:
            row = next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)
        if row is None:
            return
        yield row


def _split(lines: Iterable[str], separator: str, skip_spaces: bool = False) -> list[list[str]]:
    """The cells of each line that is not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces)
    return [row for row in _allow_long_cells(reader) if row]


def _tabs_to_spaces(line: str) -> str:
    return line.strip().replace("\t", " ")


def _detect_layout(sample: list[str], options: ReadOptions) -> _Layout:
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE) if sample else None
    separator = declaration[1] if declaration else _detect_separator(sample, options.header_names)
    # In a header such as "# width height", the # may name a column of row numbers and start no comment.
    same_width = separator == " " and len({len(line.split()) for line in sample if line.strip()}) == 1
    hash_is_column = same_width and not options.no_header
    replacements = [] if declaration or hash_is_column else _comment_replacements(sample, options)
    if replacements:
        separator = " "
    if separator == " ":
        sample = [_tabs_to_spaces(line) for line in sample]
    has_row_names = not (options.no_header or replacements) and _has_row_names(sample, separator)
    return _Layout(separator, bool(declaration), replacements, has_row_names)


def _detect_separator(lines: list[str], sought_names: tuple[str, ...]) -> str:
    """The separator on which most lines agree. A space stands for runs of spaces and tabs.

    pyarrow detects no separator, and DuckDB's sniffer silently drops every row above a ragged one.
    """

    def agreement(separator: str) -> int:
        """How many lines have the most common number of cells. Lines of one cell do not count."""
        widths = Counter(map(len, _split(lines, separator)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    # Only the true separator also splits the header, and so wins by that line.
    best = max(_SEPARATORS, key=agreement)
    if best == "," and _is_one_column_with_decimal_commas(lines):
        return ";"
    if _is_whitespace_separated(lines, best, sought_names):
        return " "
    return best if agreement(best) else ","


def _is_one_column_with_decimal_commas(lines: list[str]) -> bool:
    first_line = next((line for line in lines if line.strip()), "")
    return "," not in first_line and all(re.fullmatch(r"\s*(-?\d+(,\d+)?)?\s*", line) for line in lines[1:])


def _is_whitespace_separated(lines: list[str], rival: str, sought_names: tuple[str, ...]) -> bool:
    """Whether runs of spaces and tabs separate the columns, and not `rival`. Every line must agree."""
    rows = _split(map(_tabs_to_spaces, lines), " ", skip_spaces=True)
    rival_rows = _split(lines, rival)
    if not rows:
        return False
    header_width = len(rows[0])
    body_widths = {len(row) for row in rows[1:]}
    # The rows may have one cell more than the header, for R's row names.
    if header_width == 1 or len(body_widths) > 1 or not body_widths <= {header_width, header_width + 1}:
        return False
    # In "a, b, c" the spaces only follow the separator.
    if any(cell.endswith(tuple(_SEPARATORS)) for row in rows[-3:] for cell in row[:-1]):
        return False
    if len(rival_rows[0]) == 1:
        # The rival does not split the header, which may still be one name, such as "full name".
        whole_header = rival_rows[0][0].strip().strip('"')
        return name_key(whole_header) not in map(name_key, sought_names)
    if header_width + 1 in body_widths:
        return False
    # The rival loses if it leaves several numbers in one cell, or is a tab that some lines double.
    several_numbers = re.compile(r" *[\d.,-]+( +[\d.,-]+)+ *")
    unsplit_rows = sum(any(map(several_numbers.fullmatch, row)) for row in rival_rows)
    rival_is_ragged = len({len(row) for row in rival_rows[1:]}) > 1
    has_doubled_tabs = rival == "\t" and rival_is_ragged and not any(" " in line for line in lines)
    return unsplit_rows > len(rival_rows) / 2 or has_doubled_tabs


def _has_row_names(lines: list[str], separator: str) -> bool:
    """Whether each row starts with a name that the header has no cell for, as R's write.table writes it.

    A stray extra cell in each row must not pass for that, so the first cells must look like row names.
    """
    header, *rows = _split(lines, separator, skip_spaces=True) or [[]]
    has_extra_cell = {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows)
    names = [row[0] for row in rows]
    if not has_extra_cell or len(set(names)) < len(names):
        return False
    starts_quoted = all(line.startswith('"') for line in lines if line.strip())
    is_large_enough = len(rows) > 2 and len(header) > 1
    if not (starts_quoted or is_large_enough):
        return False
    if not all(re.fullmatch(r"[0-9]{1,12}", name) for name in names):
        return not any(re.fullmatch(r"[-+]?[\d.,]*", name) for name in names)
    numbers = [int(name) for name in names]
    row_numbers = list(range(1, len(rows) + 1)) if separator == "," else sorted(numbers)
    if numbers == row_numbers:
        return True
    # R quotes row names and leaves numbers bare. Quotes show nothing where every cell has them.
    return starts_quoted and not all(re.fullmatch(r'("[^"]*".?)*', line.strip()) for line in lines)


def _comment_replacements(sample: list[str], options: ReadOptions) -> list[str]:
    """The lines to read in place of the # comments above whitespace-separated columns.

    Comments become empty lines, so that line numbers hold. NumPy writes the header as the last comment.
    """
    comments = list(takewhile(re.compile(r"#+\s").match, sample))
    body = [line for line in sample[len(comments) :] if line.strip()]
    if not (comments and body) or _detect_separator(body, options.header_names) != " ":
        return []
    last_comment = comments[-1].lstrip("#")
    names = last_comment.split()
    first_row = body[0].split()
    sought = set(map(name_key, options.header_names))
    only_comment_has_sought_name = (
        not options.no_header
        and not sought.isdisjoint(map(name_key, names))
        and sought.isdisjoint(map(name_key, first_row))
    )
    replacements = [""] * len(comments)
    if len(names) == len(first_row) and (only_comment_has_sought_name or options.header):
        replacements[-1] = last_comment
    return replacements
