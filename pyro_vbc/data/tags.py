"""One column that lists several tags a row."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_vbc.data.examples import UNKNOWN, Examples
from pyro_vbc.data.labels import NO_LABEL
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.data.tables.cells import ERROR_CELLS, as_text
from pyro_vbc.errors import InputError, listing, warn

LISTS = (list, tuple, set, frozenset, np.ndarray)
_NO_LIST = "#N/A"
_QUOTED = r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)\""""
_LISTED = re.compile(rf"(?:[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)*[\])}}]|set\(\))")
"""A list of texts as Python, NumPy or JSON writes it."""
_BRACKETED = re.compile(r"\[([^][]*)\]|\{([^{}]*)\}")
"""A list without quotes, as Spark and PostgreSQL write it."""
_VECTOR = re.compile(r'c\(".*"\)|character\(0\)')
"""R writes a list of one tag as the tag alone."""
_NUMBERS = re.compile(r"[\d\s,.]*")


def _are_lists(texts: Iterable[str]) -> bool:
    texts = [text for text in texts if text and text.casefold() not in NO_LABEL and text not in ERROR_CELLS]
    bracketed = all(_LISTED.fullmatch(text) or _BRACKETED.fullmatch(text) for text in texts)
    return bool(texts) and (bracketed or any(map(_VECTOR.fullmatch, texts)))


def _are_bands(lists: list[list[str]]) -> bool:
    """Classes such as [18, 25] and [26, 35]."""
    if not all(len(own) == 2 and all(re.fullmatch(r"\d+(\.\d+)?", end) for end in own) for own in lists):
        return False
    ends = [end for own in sorted(list(map(float, own)) for own in lists) for end in own]
    return ends == sorted(ends)


def separator_of(texts: Collection[str], source: str) -> str | None:
    """What parts the tags, if the distinct `texts` plainly list tags. In doubt, the user must say."""
    texts = [text for text in texts if text]
    if _are_lists(texts):
        lists = [_parts(text, "|", True) for text in texts]
        plain = any(map(_LISTED.fullmatch, texts)) or any(len(own) != 1 for own in lists)
        return "|" if plain and not _are_bands(lists) else None
    if all(re.fullmatch(r"\d+(,\d*[1-9])?", text) for text in texts) and not any(
        set(text.split(",")) <= set(texts) for text in texts if "," in text and not text.endswith(",5")
    ):
        return None  # such as the grades 1 and 1,5
    parts = [part.strip() for text in texts for part in text.split("|")]
    if len(parts) > len(texts) and len(set(parts)) < len(parts):
        return "|"
    for separator in (mark for mark in ",;/+ " if any(mark in text for text in texts)):
        sets = [set(_parts(text, separator, False)) for text in texts]
        tags, several = set().union(*sets), [own for own in sets if len(own) > 1]
        alone = {tag for own in sets if len(own) == 1 for tag in own}
        # Classes such as "very good" and "very bad" share words too, but make few combinations of them.
        combined = sum(own <= alone for own in several)
        varied = len({len(own) for own in sets}) > 1
        advice = (
            f"{source} has cells such as {listing((t for t in texts if separator in t), 2)}: if they list "
            f"tags, pass --tags {separator!r}, and if each is a class, name the target with --categorical"
        )
        if several and (combined >= max(3, 0.8 * len(several)) or (varied and len(sets) >= 2 * len(tags))):
            raise InputError(advice)
        if several and (combined or len(sets) >= len(tags)):
            warn(advice)
    return None


def with_tags(examples: Examples, cells: Iterable[Any], separator: str) -> Examples:
    """The examples with a label matrix made from the cells. An empty cell has no tag.

    Lists of one length that hold only 0 and 1 are the matrix's rows, and their labels are numbered.
    """
    cells = [cell if isinstance(cell, LISTS) else as_text(cell) for cell in cells]
    listed = _are_lists(cell for cell in cells if isinstance(cell, str))
    lists = [_parts(cell, separator, listed) for cell in cells]
    given = [own for own in lists if own != [_NO_LIST]]
    if len(set(map(len, given))) == 1 < len(given[0]) and all(
        re.fullmatch(r"0|1|0?\.\d+", p) for own in given for p in own
    ):
        if shares := {part for own in given for part in own} - {"0", "1"}:
            raise InputError(
                f"the labels of {examples.name} hold {listing(sorted(shares), 3)}: each must be 0 or 1"
            )
        marks = np.array([[UNKNOWN] * len(given[0]) if own == [_NO_LIST] else own for own in lists], np.int8)
        return replace(examples, labels=marks, label_names=list(map(str, range(marks.shape[1]))), tagged=True)
    rows = list(map(set, lists))
    names = sorted(set().union(*rows) - ERROR_CELLS)
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"{examples.name} has {len(names):,} different tags, and the limit is {MAX_CLASSES:,}"
        )
    position = {name: i for i, name in enumerate(names)}
    matrix = np.zeros((len(rows), len(names)), np.int8)
    for row, tags in enumerate(rows):
        matrix[row] = UNKNOWN * bool(tags & ERROR_CELLS)
        matrix[row, [position[tag] for tag in tags - ERROR_CELLS]] = 1
    return replace(examples, labels=matrix, label_names=names, tagged=True)


def _parts(cell: Any, separator: str, listed: bool) -> list[str]:
    """`listed` says that the column writes each row's tags as a list."""
    if isinstance(cell, LISTS):
        parts = list(cell)
    elif cell in ERROR_CELLS or (listed and cell.casefold() in NO_LABEL):
        parts = [_NO_LIST]
    elif _LISTED.fullmatch(cell) or _VECTOR.fullmatch(cell):
        parts = [_unescaped(single or double) for single, double in re.findall(_QUOTED, cell)]
    elif listed and _BRACKETED.fullmatch(cell) and _NUMBERS.fullmatch(cell[1:-1]):
        parts = [re.sub(r"\.0*$", "", part) for part in re.split(r"[\s,]", cell[1:-1])]
    elif listed and _BRACKETED.fullmatch(cell):
        parts = [part.strip().strip('"') for part in cell[1:-1].split(",")]
    else:
        parts = cell.split(separator)
    return list(filter(None, map(as_text, parts)))


def _unescaped(text: str) -> str:
    text = re.sub(r"\\u([0-9a-fA-F]{4})|\\(.)", lambda m: m[2] or chr(int(m[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes emoji as pairs
