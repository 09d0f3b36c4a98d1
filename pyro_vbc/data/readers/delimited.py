"""Reads CSV and TSV as spreadsheets save them: any usual separator, quoting and line end."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.limits import MAX_CELL_CHARACTERS
from pyro_vbc.data.readers.text_files import open_text
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError

NumberedRow = tuple[int, list[str]]
"""A row's line number, counted from 1, and its cells."""

_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_SEPARATORS = "\t;|,"  # on a tie the earlier wins: "1,5;2,5" has two cells
_SAMPLE_CHARACTERS = 2_000_000
_SAMPLE_LINES = 200
"""The layout is detected from the start of the file, up to these limits."""


@dataclass(frozen=True)
class _Layout:
    separator: str
    declares_separator: bool
    """The first line is Excel's "sep=;", and is not a row."""
    comment_replacements: list[str]
    """The lines to read in place of the comment lines at the top."""
    has_row_names: bool


def delimited_rows(path: Path, encoding: str, options: ReadOptions) -> tuple[Iterator[NumberedRow], str]:
    """Returns the file's rows, which are read lazily, and its separator."""
    file = open_text(path, encoding)
    sample = [line[:_SAMPLE_CHARACTERS] for line in file.readlines(_SAMPLE_CHARACTERS)[:_SAMPLE_LINES]]
    file.seek(0)
    try:
        layout = _detect_layout(sample, options)
    except csv.Error as error:
        file.close()
        raise InputError(f"{path} cannot be read as a table ({error}): save it as CSV in UTF-8") from error
    if layout.separator == "\t" and not layout.has_row_names and _has_stray_quotes(file, sample):
        return _read_lines(file), layout.separator
    return _read_rows(path, file, layout), layout.separator


def _has_stray_quotes(file: IO[str], sample: list[str]) -> bool:
    """Whether a TSV file has quotation marks that are only text, as most programs write them.

    Spreadsheets quote a cell that holds a tab or a line break. Some line with a quotation mark then has too
    few or too many tabs.
    """
    usual_tabs = Counter(line.count("\t") for line in sample if "\t" in line).most_common(1)
    tab_counts = {line.count("\t") for line in file if '"' in line}
    file.seek(0)
    return bool(usual_tabs) and tab_counts == {usual_tabs[0][0]}


def _read_lines(file: IO[str]) -> Iterator[NumberedRow]:
    """A row for each line of a TSV file. Only a cell that is quoted as a whole loses its quotation marks."""

    def unquoted(cell: str) -> str:
        quoted = _QUOTED_CELL.fullmatch(cell.lstrip(" "))
        return quoted[1].replace('""', '"') if quoted else cell

    with file:
        for line_number, line in enumerate(file, 1):
            if not _DECLARATION.fullmatch(line):
                cells = line.rstrip("\r\n\x1a").split("\t")
                yield line_number, list(map(unquoted, cells)) if '"' in line else cells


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
                if reader.line_num > line_number and _swallows_rows(row, layout.separator):
                    raise InputError(
                        f"{path}, line {line_number}: a quotation mark opens a cell that takes in the rows "
                        f"down to line {reader.line_num}; remove it, or quote the whole cell"
                    )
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


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether each line of a row of several lines would be a whole row, but for the quotation marks."""
    lines = separator.join(row).splitlines()
    if len(row) < 2 or any(line.count(separator) != len(row) - 1 for line in lines):
        return False
    # In prose, a space or the end of the line follows a comma.
    return not any(separator + " " in line or line.endswith(separator) for line in lines)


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
    declaration = _DECLARATION.fullmatch(sample[0]) if sample else None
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

    def agreement(separator: str) -> tuple[int, int]:
        """How many lines have the most common number of cells, and how many are split at all."""
        widths = Counter(len(row) for row in _split(lines, separator) if len(row) > 1)
        return max(widths.values(), default=0), widths.total()

    # Only the true separator also splits the header, and so wins by that line.
    best = max(_SEPARATORS, key=agreement)
    if best == "," and _is_one_column_with_decimal_commas(lines):
        return ";"
    if _is_whitespace_separated(lines, best, sought_names):
        return " "
    if _is_one_column_of_texts(lines, best):
        return ","
    return best if any(agreement(best)) else ","


def _is_one_column_of_texts(lines: list[str], rival: str) -> bool:
    """Whether the lines are one column of a CSV file, in which only some of the texts hold the `rival`."""
    rows = _split(lines, ",")
    if not rows or any(len(row) > 1 for row in rows):
        return False
    holds_rival = [rival in cell for (cell,) in rows]
    return not holds_rival[0] and sum(holds_rival) < len(rows) / 2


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
