"""Picks the rows of data from those below a table's header."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.delimited import NumberedRow
from pyro_vbc.data.readers.header import count_filled, starts_with_number
from pyro_vbc.data.tables.cells import NO_NUMBER, name_key
from pyro_vbc.errors import InputError, MalformedRows, listing, warn

_TOTALS = (
    *("total", "totals", "grand total", "subtotal", "sub-total", "sum", "summe", "gesamt", "gesamtsumme"),
    *("gesamtergebnis", "totale", "totaal", "итого", "合計", "合计"),
)
_STATISTICS = (
    *("average", "avg", "mean", "median", "min", "minimum", "max", "maximum", "count", "std", "sd"),
    *("stdev", "std dev", "standard deviation", "mittelwert", "durchschnitt", "moyenne"),
)
_SUMMARY_WORDS = frozenset(
    spelling(word) + ending
    for word in _TOTALS + _STATISTICS
    for spelling in (str.lower, str.upper, str.title, str.capitalize)
    for ending in ("", ":", " ")
)
_GROUP_TOTAL = re.compile(r".{1,40} (sub)?total:?|(sub)?total .{1,40}", re.IGNORECASE)
_LONGEST_FOOTER = 8
_LEAST_DATA_ROWS = 10
"""In a table of fewer rows, a word such as Total may be a category that occurs only once."""


def data_rows(
    path: Path,
    rows: Iterator[NumberedRow],
    header: list[str],
    ragged: bool,
    for_training: bool,
    malformed: dict[int, str] | None = None,
) -> Iterator[NumberedRow]:
    """Leaves out blank rows, repeats of the header and summary rows. Each row gets the header's width.

    A row of another width is refused, unless there is a `malformed` in which to note its line.
    """
    left_out: list[int] = []
    full_rows = _without_subtotals(_full_rows(path, rows, header, ragged, malformed), left_out)
    yield from _without_footer(path, full_rows, left_out, for_training)
    if left_out:
        lines = ", ".join(map(str, sorted(left_out)[:10]))
        warn(f"{path}: left out {len(left_out)} of its rows as totals or averages (line {lines})")


def with_unwritten_columns(
    path: Path,
    rows: Iterator[NumberedRow],
    first_rows: list[NumberedRow],
    names: list[str],
    options: ReadOptions,
) -> Iterator[NumberedRow]:
    """If all the `first_rows` lack the same last few columns, those are empty, unless one of them is needed.

    Crowd platforms end their header with columns for the user to fill in.
    """
    widths = [len(row) for _, row in first_rows if count_filled(row)]
    written = widths[0] if len(widths) > 1 and len(set(widths)) == 1 else len(names)
    needed = set(map(name_key, (*options.expected, *(options.target if options.labelled else ()))))
    if not len(names) / 2 < written < len(names) or needed & set(map(name_key, names[written:])):
        return rows
    warn(f"the rows of {path} end before its columns {listing(names[written:])}, which are read as empty")
    padding = [""] * (len(names) - written)
    return ((line_number, row + padding if len(row) == written else row) for line_number, row in rows)


def _full_rows(
    path: Path, rows: Iterator[NumberedRow], header: list[str], ragged: bool, malformed: dict[int, str] | None
) -> Iterator[NumberedRow]:
    width = len(header)
    named_width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    # Only blank rows between rows of data are reported.
    has_data = False
    blanks_since_data = 0
    skipped_blanks = 0
    for line_number, row in rows:
        is_blank = not row or (not row[0].strip() and not count_filled(row))
        # A table of one column writes an empty cell as "", which is a row of data.
        if is_blank and not (width == 1 and row == [""]):
            if has_data and (len(row) > 1 or width == 1):
                blanks_since_data += 1
            continue
        if row == header:  # files pasted together
            continue
        if len(row) != width:
            if count_filled(row[width:]) or (len(row) < named_width and not ragged):
                if malformed is None:
                    raise MalformedRows(
                        f"{path}, line {line_number}: {len(row)} cells under a header of {width}; "
                        "quote cells that hold the separator, and remove notes and cut-off rows"
                    )
                malformed[line_number] = f"line {line_number} has {len(row)} cells under a header of {width}"
            row = row[:width] + [""] * (width - len(row))
        yield line_number, row
        has_data = True
        skipped_blanks += blanks_since_data
        blanks_since_data = 0
    if skipped_blanks:
        warn(f"{path}: {skipped_blanks} rows with nothing in any cell are not counted as data")


def _heading(row: list[str]) -> str:
    """What names a summary row: "Total" in its first cell, or else its only cell that is no number."""
    if len(row) > 1 and _is_total(row[0]):
        return row[0]
    words = [cell for cell in row if cell.strip().lower() not in NO_NUMBER and not starts_with_number(cell)]
    return words[0] if len(words) == 1 and len(row) > 1 else ""


def _is_total(word: str) -> bool:
    return word.lower().strip(": ") in _TOTALS


def _without_subtotals(rows: Iterator[NumberedRow], left_out: list[int]) -> Iterator[NumberedRow]:
    """Leaves out each row that says "Total", and is blank in a column that no row of data has left blank."""
    columns_with_gaps: set[int] = set()
    for count, (line_number, row) in enumerate(rows):
        if "" in row:
            gaps = {column for column, cell in enumerate(row) if not cell}
            word = _heading(row) if count > 2 and not gaps <= columns_with_gaps else ""
            if _is_total(word) or _GROUP_TOTAL.fullmatch(word):
                left_out.append(line_number)
                continue
            columns_with_gaps |= gaps
        yield line_number, row


def _without_footer(
    path: Path, rows: Iterator[NumberedRow], left_out: list[int], for_training: bool
) -> Iterator[NumberedRow]:
    """Leaves out the last rows if each has a word such as Total or Average, which no earlier row has."""
    categories: set[str] = set()
    last: deque[NumberedRow] = deque()
    count = 0
    for count, numbered_row in enumerate(rows, 1):
        last.append(numbered_row)
        if count > _LONGEST_FOOTER:
            categories.update(_SUMMARY_WORDS.intersection(last[0][1]))
            yield last.popleft()
    footer: list[NumberedRow] = []
    while last:
        word = _heading(last[-1][1])
        recurs = word in categories or sum(word in row for _, row in last) > 1
        if word not in _SUMMARY_WORDS or recurs:
            break
        footer.insert(0, last.pop())
    has_total = any(_is_total(_heading(row)) for _, row in footer)
    is_long = count - len(footer) >= _LEAST_DATA_ROWS
    if has_total and not is_long:
        raise InputError(f"{path}, line {footer[0][0]} looks like a row of totals: remove it")
    # Among rows to predict, one Average at the end is more likely a category than a summary.
    if is_long and (has_total or left_out or for_training or len(footer) > 1):
        left_out += [line_number for line_number, _ in footer]
    else:
        last += footer
    yield from last
