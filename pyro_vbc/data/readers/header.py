"""Finds a table's header under any title rows, and tells it from a first row of data."""

import re
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import median

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.tables.cells import NO_NUMBER, as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_NUMBER_START = re.compile(r"\W{0,4}\d")
_MOST_SUBHEADERS = 3
_ADVICE = "add a header row, or pass --no-header to read the columns by position"


def count_filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def starts_with_number(cell: str) -> bool:
    """Whether the cell is a number, a date or a quantity, with or without a sign or a currency in front."""
    return bool(_NUMBER_START.match(cell))


def check_row_width(path: Path, row: list[str], options: ReadOptions) -> None:
    """Refuses a row with too many input columns. A file for a trained model may have 1,000 more."""
    non_inputs = max(1, len(options.target)) + len(options.ignore) + len(options.extras)
    width = len(row) - non_inputs
    limit = MAX_COLUMNS if options.for_training else MAX_COLUMNS + 1000
    if width > limit:
        raise InputError(f"{path} has {width:,} columns to learn from, and the limit is {MAX_COLUMNS:,}")


def find_header(
    path: Path, head: list[list[str]], options: ReadOptions, ragged: bool
) -> tuple[int, list[str], list[str]]:
    """Returns the position in `head` of the first row of data, the header's cells, and the columns' names.

    `head` is the file's first rows. With `ragged`, a row may leave out its trailing empty cells.
    """
    widest = max(map(len, head))
    position = _header_position(head, options)
    cells = head[position]
    if ragged:
        cells = cells + [""] * (widest - len(cells))
    if options.no_header:
        start = 0 if ragged else _count_title_rows(path, head)
        width = widest if ragged else len(next(row for row in head[start:] if count_filled(row)))
        names = _names_by_position(path, width, options)
        if options.header:
            return position + 1, cells, names
        # A cell that no file holds stands for the header, so that no row is taken for a repeat of it.
        return start, ["\0 header"] * width, names
    if _looks_like_data(cells, head[position + 1 :], options):
        raise InputError(
            f"{path} seems to start with a row of data, {listing(cells, 4)}: {_ADVICE}; "
            "if that row is the header, pass --header"
        )
    return position + 1, cells, _column_names(cells)


def count_subheaders(rows: list[list[str]]) -> int:
    """How many of the first `rows` below the header give units or descriptions, and are no data."""
    rows = list(takewhile(count_filled, rows))
    data = rows[_MOST_SUBHEADERS:]
    if len(data) < 3:
        return 0
    return len(list(takewhile(lambda row: _is_subheader(row, data), rows[:_MOST_SUBHEADERS])))


def _is_subheader(row: list[str], data: list[list[str]]) -> bool:
    """Whether no cell is like the data below it, and several are plainly unlike it."""
    if not "".join(row).strip("-–—: "):  # dashes stand for "no unit", or underline the header
        return len(row) > 1
    filled = {column: cell for column, cell in enumerate(row[:200]) if cell.strip().lower() not in NO_NUMBER}
    words_over_numbers = 0
    unknown_categories = 0
    for column, cell in filled.items():
        below = [other[column] for other in data if column < len(other)]
        below = [other for other in below if other.strip().lower() not in NO_NUMBER]
        if cell in below:
            return False
        if sum(map(starts_with_number, below)) > 0.9 * len(below):
            if starts_with_number(cell):
                return False
            words_over_numbers += 1
        elif 0 < len(set(below)) <= len(below) / 10:
            if name_key(cell) in map(name_key, set(below)):
                return False
            unknown_categories += 1
    # New rows may well have new categories, so those alone count only if there are many.
    misfits = words_over_numbers + unknown_categories
    if not words_over_numbers:
        return misfits > 2 and all(" " in cell.strip() for cell in filled.values())
    return misfits > 1 or (len(filled) == 1 and len(row) > 2)


def _column_names(cells: list[str]) -> list[str]:
    names = [" ".join(as_text(cell.lstrip("\ufeff")).split()) for cell in cells]
    return [name or f"unnamed {number}" for number, name in enumerate(names, 1)]


def _header_position(head: list[list[str]], options: ReadOptions) -> int:
    """The row with most of the sought column names, or else the first row that is about as full as any."""
    sought = set(map(name_key, options.header_names))
    filled = [count_filled(row) for row in head]
    most_filled = max(filled)
    candidates = [i for i, count in enumerate(filled) if count > most_filled / 2]
    first_full = next((i for i in candidates if filled[i] >= most_filled - 1), candidates[0])
    # In a very wide table, title rows are never half full, so the search can stop early.
    searched = candidates[: max(1, 100_000 // most_filled)]
    matches = {i: len(sought & set(map(name_key, head[i]))) for i in searched}
    best = max(matches, key=matches.__getitem__)
    if not matches[best]:
        return first_full
    # Without a header, the target's "name" may be a class that first occurs some rows down.
    if best > first_full and _looks_like_data(head[first_full], head[first_full + 1 :], options):
        return first_full
    return best


def _count_title_rows(path: Path, head: list[list[str]]) -> int:
    """In a file with no header, a few one-cell lines of words above wider rows are a title."""
    start = next((i for i, row in enumerate(head) if len(row) > 1), 0)
    titles = [row[0] for row in head[:start] if count_filled(row)]
    body = [row for row in head[start:] if row]
    if not 0 < len(titles) < len(body) or min(map(len, body)) == 1 or any(map(_NUMBER.fullmatch, titles)):
        return 0
    warn(f"{path} starts with {listing(titles, 3)}, which is read as a title and not as data")
    return start


def _names_by_position(path: Path, width: int, options: ReadOptions) -> list[str]:
    """Names for a file with no header: 1, 2 and so on in training, and later the trained model's names."""
    training_header = options.training_layout.get("header", [])
    if options.for_training or not (options.inputs or training_header):
        return [str(i + 1) for i in range(width)]
    targets = set(map(name_key, options.target))
    without_targets = [name for name in training_header if name_key(name) not in targets]
    candidates = [training_header, without_targets, list(options.inputs)]
    if options.labelled and not training_header:
        candidates.append([*options.inputs, *options.target])
    candidates = [names for names in candidates if names]
    for names in candidates:
        if len(names) == width:
            return names
    widths = " or ".join(map(str, sorted(set(map(len, candidates)))))
    raise InputError(f"{path} has {width} columns and no header, and the model was trained on {widths}")


def _looks_like_data(row: list[str], rows_below: list[list[str]], options: ReadOptions) -> bool:
    """Whether a row is data and not a header. Each column votes on whether its cell is like those below."""
    width = len(row)
    rows_below = [other for other in rows_below if len(other) >= width and other[:width] != row]
    row = [cell.strip() for cell in row]
    if options.header or _has_sought_names(row, rows_below, options):
        return False
    numbers = [_to_float(cell) for cell in row if _NUMBER.fullmatch(cell)]
    numbers_are_names = _is_numbering(numbers)
    votes = 0
    columns = range(width)
    for column in sorted({*columns[:100], *columns[-100:]}):
        cell = row[column]
        if cell.lower() in NO_NUMBER or (numbers_are_names and _NUMBER.fullmatch(cell)):
            continue
        cells_below = [other[column].strip() for other in rows_below]
        cells_below = [other for other in cells_below if other.lower() not in NO_NUMBER]
        if not cells_below:
            continue
        vote = _vote(cell, cells_below)
        if vote is None:
            return False
        votes += vote
    if votes > 0:
        return True
    only_numbers = all(_NUMBER.fullmatch(cell) or cell.lower() in NO_NUMBER for cell in row)
    return only_numbers and bool(numbers) and not numbers_are_names and not options.target


def _has_sought_names(row: list[str], rows_below: list[list[str]], options: ReadOptions) -> bool:
    """Whether the row names all the columns that a trained model needs, or names the target."""
    keys = [name_key(cell) for cell in row]
    if options.expected and set(map(name_key, options.expected)) <= set(keys):
        return True
    if not options.target or not rows_below:
        return False
    target = name_key(options.target[0])
    if target not in keys or _NUMBER.fullmatch(target):
        return False
    # The target's name only heads its column, whereas a class would recur in it.
    column = keys.index(target)
    return all(name_key(other[column]) != target for other in rows_below)


def _is_numbering(numbers: list[float]) -> bool:
    """Whether the numbers rise in even steps, as years do, and pandas' names for unnamed columns."""
    if not numbers:
        return False
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if steps <= {1} and (numbers[0] == 0 or len(numbers) > 2):
        return True
    return len(numbers) > 4 and len(steps) == 1 and min(steps) > 0


def _vote(top_cell: str, cells_below: list[str]) -> int | None:
    """1 if the top cell looks like data, -1 like a name, and 0 like either. None if it must be a name."""
    if top_cell in cells_below:
        return 1
    numbers = [_to_float(cell) for cell in cells_below if _NUMBER.fullmatch(cell)]
    if len(numbers) >= 0.9 * len(cells_below):
        if not _NUMBER.fullmatch(top_cell):
            has_letter = re.search(r"[^\W\d]", top_cell)
            return None if has_letter else 0
        span = max(numbers) - min(numbers) or abs(numbers[0])
        is_in_range = min(numbers) - 3 * span <= _to_float(top_cell) <= max(numbers) + 3 * span
        return 1 if is_in_range else -1
    cells_with_digit = sum(bool(re.search(r"\d", cell)) for cell in cells_below)
    if cells_with_digit >= 0.9 * len(cells_below):
        return 0 if re.search(r"\d", top_cell) else None
    is_free_text = median(len(cell.split()) for cell in cells_below) > 3
    if is_free_text:
        return 1 if len(top_cell.split()) > 3 else -1
    is_categorical = len(set(cells_below)) <= len(cells_below) / 2
    return -1 if is_categorical else 0


def _to_float(cell: str) -> float:
    return float(cell.replace(",", "."))
