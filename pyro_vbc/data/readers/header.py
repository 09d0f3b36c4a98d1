"""Finds a table's header under any title rows, and tells it from a first row of data."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.tables.cells import NO_NUMBER, as_text, name_key
from pyro_vbc.errors import InputError, listing, warn

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_ADVICE = "add a header row, or pass --no-header to read the columns by position"


def filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def checked(path: Path, numbered: tuple[int, list[str]], reading: ReadOptions) -> tuple[int, list[str]]:
    others = max(1, len(reading.target)) + len(reading.ignore) + len(reading.extras)
    if (width := len(numbered[1]) - others) > MAX_COLUMNS + 1000 * (not reading.for_training):
        raise InputError(f"{path} has {width:,} columns to learn from, and the limit is {MAX_COLUMNS:,}")
    return numbered


def find(
    path: Path, head: list[list[str]], reading: ReadOptions, ragged: bool
) -> tuple[int, list[str], list[str]]:
    """The position in `head` of the first row of data, the header's cells, and the columns' names."""
    widest, position = max(map(len, head)), _position(head, reading)
    cells = head[position] + [""] * (widest - len(head[position])) * ragged
    if reading.no_header:
        start = 0 if ragged else _after_title(path, head)
        width = widest if ragged else len(next(row for row in head[start:] if filled(row)))
        names = _by_position(path, width, reading)
        if reading.header:
            return position + 1, cells, names
        # A cell that no file holds stands for the header, so that no row is taken for a repeat of it.
        return start, ["\0 header"] * width, names
    if _is_data(cells, head[position + 1 :], reading):
        raise InputError(
            f"{path} seems to start with a row of data, {listing(cells, 4)}: {_ADVICE}; "
            "if that row is the header, pass --header"
        )
    names = [" ".join(as_text(cell.lstrip("\ufeff")).split()) for cell in cells]
    names = [name or f"unnamed {i + 1}" for i, name in enumerate(names)]
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"{path} has more than one column named {listing(twice)}: rename them, or {_ADVICE}")
    return position + 1, cells, names


def _position(head: list[list[str]], reading: ReadOptions) -> int:
    """The first row that is about as full as the rows below it, or the one with the columns sought."""
    wanted, counts = set(map(name_key, reading.sought)), list(map(filled, head))
    full = [i for i, count in enumerate(counts) if count > max(counts) / 2]
    # In a very wide table, title rows are never full.
    some = full[: max(1, 100_000 // max(counts))]
    found = {i: len(wanted & set(map(name_key, head[i]))) for i in some}
    first = next((i for i in full if counts[i] >= max(counts) - 1), full[0])
    best = max(found, key=found.__getitem__)
    # Without a header, the target's "name" may be a class that first occurs some rows down.
    return (
        best
        if found[best] and not (best > first and _is_data(head[first], head[first + 1 :], reading))
        else first
    )


def _after_title(path: Path, head: list[list[str]]) -> int:
    """Above rows of several cells, a few lines of one cell of words are no rows."""
    start = next((i for i, row in enumerate(head) if len(row) > 1), 0)
    titles, below = [row[0] for row in head[:start] if filled(row)], list(filter(None, head[start:]))
    if not 0 < len(titles) < len(below) or min(map(len, below)) == 1 or any(map(_NUMBER.fullmatch, titles)):
        return 0
    warn(f"{path} starts with {listing(titles, 3)}, which is read as a title and not as data")
    return start


def _by_position(path: Path, width: int, reading: ReadOptions) -> list[str]:
    if reading.for_training or not (reading.inputs or reading.trained.get("header")):
        return [str(i + 1) for i in range(width)]
    whole = reading.trained.get("header", [])
    unlabelled = [name for name in whole if name_key(name) not in map(name_key, reading.target)]
    choices = [whole, unlabelled, list(reading.inputs)]
    if reading.labelled and not whole:
        choices.append([*reading.inputs, *reading.target])
    if names := next((own for own in choices if len(own) == width), None):
        return names
    widths = " or ".join(map(str, sorted({len(own) for own in choices if own})))
    raise InputError(f"{path} has {width} columns and no header, and the model was trained on {widths}")


def _is_data(first: list[str], below: list[list[str]], reading: ReadOptions) -> bool:
    """Each column votes on whether the first cell is like those below it."""
    below = [row for row in below if len(row) >= len(first) and row[: len(first)] != first]
    first = [cell.strip() for cell in first]
    keys = list(map(name_key, first))
    if reading.header or (reading.expected and set(map(name_key, reading.expected)) <= set(keys)):
        return False
    # The target's name heads its column, whereas a class would recur in it.
    for target in (
        key for key in map(name_key, reading.target[:1]) if key in keys and not _NUMBER.fullmatch(key)
    ):
        if below and target not in (name_key(row[keys.index(target)]) for row in below):
            return False
    numbers = [_value(cell) for cell in first if _NUMBER.fullmatch(cell)]
    # pandas numbers the columns that have no names, and years make a header too.
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    by_one = bool(numbers) and steps <= {1} and (numbers[0] == 0 or len(numbers) > 2)
    counted = by_one or (len(numbers) > 4 and len(steps) == 1 and min(steps) > 0)
    votes = 0
    for i in sorted({*range(len(first))[:100], *range(len(first))[-100:]}):
        cells = [cell for row in below if (cell := row[i].strip()).lower() not in NO_NUMBER]
        if cells and first[i].lower() not in NO_NUMBER and not (counted and _NUMBER.fullmatch(first[i])):
            if (vote := _vote(first[i], cells)) is None:
                return False
            votes += vote
    only_numbers = all(_NUMBER.fullmatch(cell) or cell.lower() in NO_NUMBER for cell in first)
    return votes > 0 or (only_numbers and bool(numbers) and not counted and not reading.target)


def _vote(first: str, cells: list[str]) -> int | None:
    """1 for a cell of data, -1 for a name, 0 for either, and None for what can only be a name."""
    values = [_value(cell) for cell in cells if _NUMBER.fullmatch(cell)]
    if first in cells:
        return 1
    if len(values) >= 0.9 * len(cells):
        if not _NUMBER.fullmatch(first):
            return None if re.search(r"[^\W\d]", first) else 0
        span = max(values) - min(values) or abs(values[0])
        return 1 if min(values) - 3 * span <= _value(first) <= max(values) + 3 * span else -1
    if sum(bool(re.search(r"\d", cell)) for cell in cells) >= 0.9 * len(cells):
        return 0 if re.search(r"\d", first) else None
    if median(len(cell.split()) for cell in cells) > 3:
        return 1 if len(first.split()) > 3 else -1
    return -1 if len(set(cells)) <= len(cells) / 2 else 0


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))
