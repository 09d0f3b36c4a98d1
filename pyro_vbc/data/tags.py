"""One column that lists several tags a row."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_vbc.data.cells import ERROR_CELLS, as_text
from pyro_vbc.data.examples import UNKNOWN, Examples
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.errors import InputError, listing, warn

LISTS = (list, tuple, set, frozenset, np.ndarray)
_QUOTED = r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)\""""
_LISTED = re.compile(rf"(?:[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)*[\])}}]|set\(\))")
"""A list of texts as Python, NumPy or JSON writes it."""
_NUMBERED = re.compile(r"\[[\d\s,]*\]")


def separator_of(texts: Collection[str], source: str) -> str | None:
    """What parts the tags, if the distinct `texts` plainly list tags. In doubt, the user must say."""
    texts = [text for text in texts if text]
    if any(map(_LISTED.fullmatch, texts)) and all(map(_LISTED.fullmatch, texts)):
        return "|"
    if all(map(_NUMBERED.fullmatch, texts)) and len({len(_tags(text, "|")) for text in texts}) > 1:
        return "|"
    parts = [part.strip() for text in texts for part in text.split("|")]
    if len(parts) > len(texts) and len(set(parts)) < len(parts):
        return "|"
    for separator in ",;/+ ":
        sets = [_tags(text, separator) for text in texts]
        tags, several = set().union(*sets), [own for own in sets if len(own) > 1]
        alone = {tag for own in sets if len(own) == 1 for tag in own}
        # Classes such as "very good" and "very bad" share words too, but make few combinations of them.
        combined = sum(own <= alone for own in several)
        varied = len({len(own) for own in sets}) > 1
        advice = (
            f"{source} has cells such as {listing((t for t in texts if separator in t), 2)}: if they list "
            f"tags, pass --tags {separator!r}, and if each is a class, name the target with --categorical"
        )
        if combined >= max(2, 0.8 * len(several)) or (varied and len(sets) >= 2 * len(tags)):
            raise InputError(advice)
        if several and (combined or len(sets) > len(tags)):
            warn(advice)
    return None


def with_tags(examples: Examples, cells: Iterable[Any], separator: str) -> Examples:
    """The examples with a label matrix made from the cells. An empty cell has no tag."""
    rows = [_tags(cell, separator) for cell in cells]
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


def _tags(cell: Any, separator: str) -> set[str]:
    if isinstance(cell, LISTS):
        parts = list(cell)
    elif _LISTED.fullmatch(text := as_text(cell)):
        parts = [_unescaped(single or double) for single, double in re.findall(_QUOTED, text)]
    elif _NUMBERED.fullmatch(text):
        parts = re.findall(r"\d+", text)
    else:
        parts = [text] if text in ERROR_CELLS else text.split(separator)
    return set(map(as_text, parts)) - {""}


def _unescaped(text: str) -> str:
    text = re.sub(r"\\u([0-9a-fA-F]{4})|\\(.)", lambda m: m[2] or chr(int(m[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes emoji as pairs
