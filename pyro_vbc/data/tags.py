"""Turns a target column that lists several tags in each cell into a label matrix."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_vbc.data.examples import UNKNOWN, Examples
from pyro_vbc.data.labels import NO_LABEL
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.data.tables.cells import ERROR_CELLS, LISTS, as_text
from pyro_vbc.errors import InputError, listing, warn

UNKNOWN_TAGS = "#N/A"
"""Stands in for the tags of a row that has no label."""
_QUOTED = r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)\""""
_QUOTED_LIST = re.compile(rf"(?:[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)*[\])}}]|set\(\))")
"""A list of texts as Python, NumPy or JSON writes it."""
_UNQUOTED_LIST = re.compile(r"\[([^][]*)\]|\{([^{}]*)\}")
"""A list without quotes, as Spark and PostgreSQL write it."""
_WRAPPED_LIST = re.compile(r'c\(".*"\)|character\(0\)|\{"choices": ?\[.*\]\}')
"""A list as R or Label Studio writes it. Both write a single tag bare, so not every cell matches."""
_CHOICES = '{"choices"'
_NUMBERS = re.compile(r"[\d\s,.]*")


def _are_lists(texts: Iterable[str]) -> bool:
    """Whether the cells are written in the list syntax of some programming language."""
    texts = [text for text in texts if text and text.casefold() not in NO_LABEL and text not in ERROR_CELLS]
    all_bracketed = all(_QUOTED_LIST.fullmatch(text) or _UNQUOTED_LIST.fullmatch(text) for text in texts)
    return bool(texts) and (all_bracketed or any(map(_WRAPPED_LIST.fullmatch, texts)))


def are_lists_of_one(texts: Iterable[str]) -> bool:
    """Whether the cells are lists such as ['a'] and [], and none has two items."""
    lists = [text for text in texts if text]
    return bool(lists) and all(
        _QUOTED_LIST.fullmatch(text) and len(re.findall(_QUOTED, text)) < 2 for text in lists
    )


def _are_intervals(lists: list[list[str]]) -> bool:
    """Whether the lists are really classes such as [18, 25] and [26, 35]."""
    for parts in lists:
        if len(parts) != 2 or not all(re.fullmatch(r"\d+(\.\d+)?", part) for part in parts):
            return False
    intervals = sorted((float(low), float(high)) for low, high in lists)
    ends = [end for interval in intervals for end in interval]
    return ends == sorted(ends)


def _are_decimal_numbers(texts: list[str]) -> bool:
    """Whether the commas in the texts are decimal marks, as in the grades 1 and 1,5."""
    if not all(re.fullmatch(r"\d+(,\d*[1-9])?", text) for text in texts):
        return False
    # 1,2 is more likely two tags if 1 and 2 also occur alone.
    possible_pairs = [text for text in texts if "," in text and not text.endswith(",5")]
    return not any(set(text.split(",")) <= set(texts) for text in possible_pairs)


def lists_tags(texts: Collection[str], source: str) -> bool:
    """Whether the distinct cells `texts` clearly list tags, in a list's syntax or with "|" between them.

    Cells that could be either cause a warning or an error, which asks the user to say.
    """
    texts = [text for text in texts if text]
    if _are_lists(texts):
        lists = [_split_cell(text, "|", has_list_syntax=True) for text in texts]
        are_tags = any(map(_QUOTED_LIST.fullmatch, texts)) or any(len(tags) != 1 for tags in lists)
        return are_tags and not _are_intervals(lists)
    if _are_decimal_numbers(texts):
        return False
    parts = [part.strip() for text in texts for part in text.split("|")]
    if len(parts) > len(texts) and len(set(parts)) < len(parts):
        return True
    for separator in ",;/+#& ":
        if any(separator in text for text in texts):
            _check_possible_separator(texts, separator, source)
    return False


def _check_possible_separator(texts: list[str], separator: str, source: str) -> None:
    """Raises an error if the texts probably list tags with this separator, and warns if they might."""
    tag_sets = [set(_split_cell(text, separator, has_list_syntax=False)) for text in texts]
    multi_tag_sets = [tags for tags in tag_sets if len(tags) > 1]
    if not multi_tag_sets:
        return
    all_tags = set().union(*tag_sets)
    tags_seen_alone = {tag for tags in tag_sets if len(tags) == 1 for tag in tags}
    # Classes such as "very good" and "very bad" share words too, but make few combinations of them.
    num_combinations = sum(tags <= tags_seen_alone for tags in multi_tag_sets)
    mostly_combinations = num_combinations >= max(3, 0.8 * len(multi_tag_sets))
    sizes_vary = len({len(tags) for tags in tag_sets}) > 1
    cells = listing((text for text in texts if separator in text), 2)
    advice = (
        f"{source} has cells such as {cells}: if they list tags, pass --tags {separator!r}, "
        "and if each is a class, name the target with --categorical"
    )
    if mostly_combinations or (sizes_vary and len(tag_sets) >= 2 * len(all_tags)):
        raise InputError(advice)
    if num_combinations or len(tag_sets) >= len(all_tags):
        warn(advice)


def with_tags(examples: Examples, cells: Iterable[Any], separator: str) -> Examples:
    """The examples with a label matrix [N, C] made from the cells. An empty cell has no tag.

    If the cells are equally long lists of 0 and 1, they are the matrix's rows, and the labels are numbered.
    """
    cells = [cell if isinstance(cell, LISTS) else as_text(cell) for cell in cells]
    if any(isinstance(cell, str) and cell.startswith(_CHOICES) for cell in cells):
        cells = [cell or UNKNOWN_TAGS for cell in cells]  # in Label Studio, that task has no answer yet
    has_list_syntax = _are_lists(cell for cell in cells if isinstance(cell, str))
    lists = [_split_cell(cell, separator, has_list_syntax) for cell in cells]
    known_lists = [parts for parts in lists if parts != [UNKNOWN_TAGS]]
    if _are_indicator_rows(known_lists):
        matrix = _matrix_from_indicators(lists, known_lists, examples.name)
        names = [str(column) for column in range(matrix.shape[1])]
    else:
        matrix, names = _matrix_from_tags(lists, examples.name)
    return replace(examples, labels=matrix, label_names=names, tagged=True)


def are_classes(tagged: Examples) -> bool:
    """Whether no row has two tags. Labelling tools write one class a row as lists too."""
    return bool((np.asarray(tagged.labels) == 1).sum(1).max() <= 1)


def with_tags_as_classes(tagged: Examples) -> Examples:
    """Each row's only tag as its class. A row without a tag has no label."""
    is_on = np.asarray(tagged.labels) == 1
    names = np.array([*(tagged.label_names or ()), ""], object)
    labels = names[np.column_stack([is_on, np.ones(len(is_on), bool)]).argmax(1)]
    return replace(tagged, labels=labels, label_names=None, tagged=False)


def _are_indicator_rows(lists: list[list[str]]) -> bool:
    """Whether the lists have one length above 1, and hold only numbers from 0 to 1."""
    if len({len(parts) for parts in lists}) != 1 or len(lists[0]) < 2:
        return False
    return all(re.fullmatch(r"0|1|0?\.\d+", part) for parts in lists for part in parts)


def _matrix_from_indicators(lists: list[list[str]], known_lists: list[list[str]], source: str) -> np.ndarray:
    fractions = {part for parts in known_lists for part in parts} - {"0", "1"}
    if fractions:
        raise InputError(f"the labels of {source} hold {listing(sorted(fractions), 3)}: each must be 0 or 1")
    unknown_row = [UNKNOWN] * len(known_lists[0])
    return np.array([unknown_row if parts == [UNKNOWN_TAGS] else parts for parts in lists], np.int8)


def _matrix_from_tags(lists: list[list[str]], source: str) -> tuple[np.ndarray, list[str]]:
    """The label matrix [N, C], and the C tags in sorted order."""
    tag_sets = [set(tags) for tags in lists]
    names = sorted(set().union(*tag_sets) - ERROR_CELLS)
    if len(names) > MAX_CLASSES:
        raise InputError(f"{source} has {len(names):,} different tags, and the limit is {MAX_CLASSES:,}")
    column_of = {name: column for column, name in enumerate(names)}
    matrix = np.zeros((len(tag_sets), len(names)), np.int8)
    for row, tags in enumerate(tag_sets):
        if tags & ERROR_CELLS:
            matrix[row] = UNKNOWN
        matrix[row, [column_of[tag] for tag in tags - ERROR_CELLS]] = 1
    return matrix, names


def _split_cell(cell: Any, separator: str, has_list_syntax: bool) -> list[str]:
    """The tags in one cell. `has_list_syntax` is the result of `_are_lists` for the cell's column."""
    if isinstance(cell, LISTS):
        parts = list(cell)
    elif cell in ERROR_CELLS or (has_list_syntax and cell.casefold() in NO_LABEL):
        parts = [UNKNOWN_TAGS]
    elif _QUOTED_LIST.fullmatch(cell) or _WRAPPED_LIST.fullmatch(cell):
        quoted = re.findall(_QUOTED, cell.removeprefix(_CHOICES))
        parts = [_unescape(single or double) for single, double in quoted]
    elif has_list_syntax and _UNQUOTED_LIST.fullmatch(cell):
        contents = cell[1:-1]
        if _NUMBERS.fullmatch(contents):
            parts = [re.sub(r"\.0*$", "", part) for part in re.split(r"[\s,]", contents)]
        else:
            parts = [part.strip().strip('"') for part in contents.split(",")]
    else:
        parts = cell.split(separator)
    return [tag for tag in map(as_text, parts) if tag]


def _unescape(text: str) -> str:
    text = re.sub(r"\\u([0-9a-fA-F]{4})|\\(.)", lambda match: match[2] or chr(int(match[1], 16)), text)
    # JSON writes an emoji as two surrogates, which this round trip joins.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
