"""Recognises the columns that number or name the rows. In a sorted file they would give the class away."""

import re

import numpy as np

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.data.tables.numbers import readings

_INDEX_NAME = re.compile(
    r"row[._ ]?names?|__index_level_\d+__|\.\.\.1|unnamed: 0(\.\d+)+|unnamed:? [01]", re.I
)
"""The names that R, pandas and our own readers give to a table's index."""
_COUNTER_NAME = re.compile(r"(row[\W_]?)?(index|idx)|row|level_\d|unnamed:? \d+", re.I)
_POSSIBLE_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|key|no|nr)\.?$|^id[\W_])|[a-z]I[Dd]$")
"""These names mean an ID if no value repeats."""
_CERTAIN_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|guid)$|^id[\W_]|[\W_](key|no|nr)\.?$)|[a-z]I[Dd]$")
"""These names mean an ID even if values repeat, as a customer's ID does over their orders."""
_NUMBER_NAME = re.compile(r"(?i:(^|[\W_])(num|number)|#)$|[a-z]Num(ber)?$")
"""These names may mean an ID, but also a count such as a page number."""
_FEW_VALUES = 20


def is_row_index(table: Table, name: str) -> bool:
    """Whether the file says that the column is its index, or the column has a name that only indexes get.

    The values of an index may repeat.
    """
    if table.stated.get(name) != "index" and not _INDEX_NAME.fullmatch(name):
        return False
    # A column of categories or of measurements may only have lost its name.
    cells = readings(table, name)
    if cells.text.any():
        return len(distinct_texts(table.frame[name])[1]) > len(table) / 10
    return not _has_fractions(cells.point)


def _has_fractions(values: np.ndarray) -> bool:
    return bool((values[np.isfinite(values)] % 1).any())


def is_named_id(table: Table, name: str) -> bool:
    """Whether the column is named like an ID, and its values are too many to recur among new rows.

    A shop's ID with a dozen values is a category like any other.
    """
    is_certain = bool(_CERTAIN_ID_NAME.search(name))
    if not is_certain and not _NUMBER_NAME.search(name):
        return False
    cells = readings(table, name)
    if not cells.text.any() and _has_fractions(cells.point):  # measurements
        return False
    codes, texts = distinct_texts(table.frame[name])
    if len(texts) <= _FEW_VALUES:
        return False
    # True if the rows of each value are adjacent, as in a file sorted by this column.
    comes_in_runs = np.count_nonzero(np.diff(codes)) + 1 == len(texts)
    rows_per_value = len(table) / len(texts)
    if is_certain:
        return comes_in_runs or rows_per_value <= 50
    return comes_in_runs or rows_per_value <= 5


def numbers_the_rows(name: str, values: np.ndarray) -> bool:
    """Whether these whole numbers, in the order of the rows, are an ID or a row counter."""
    distinct = np.unique(values)
    is_unique = len(distinct) == len(values)
    if is_unique and (_POSSIBLE_ID_NAME.search(name) or _COUNTER_NAME.fullmatch(name)):
        return True
    # Held-out rows leave holes in a running number, so it need not be quite consecutive.
    is_dense = np.ptp(distinct) < 1.6 * len(distinct)
    starts_low = 0 <= distinct[0] <= 5
    if (
        _COUNTER_NAME.fullmatch(name)
        and is_dense
        and starts_low
        and len(distinct) >= max(30, len(values) / 20)
    ):
        return True
    if not is_unique or len(values) < 30:
        return False
    steps = np.diff(values)
    if (steps > 0).all() or (steps < 0).all():
        return True
    # Measurements that lay this close together would often be equal. Without ties, the values are IDs.
    expected_ties = len(values) / (3 * np.median(np.diff(distinct)))
    return len(values) >= 150 and bool(expected_ties >= 15)
