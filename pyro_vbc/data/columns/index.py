"""Recognises the columns that number or name the rows. In a sorted file they would give the class away."""

import re

import numpy as np

from pyro_vbc.data.cells import distinct_texts
from pyro_vbc.data.examples import Table
from pyro_vbc.data.numbers import readings

_WRITTEN = re.compile(r"row[._ ]?names?|__index_level_\d+__|\.\.\.1|unnamed: 0(\.\d+)+|unnamed:? [01]", re.I)
"""The names that R, pandas and our own readers give to a table's index."""
_COUNTER = re.compile(r"(row[\W_]?)?(index|idx)|row|level_\d|unnamed:? \d+", re.I)
_THING = re.compile(
    r"#|(sample|case|obs(ervation)?|subject|patient|participant|record|serial|entry|item)?[\W_]?(num(ber)?|#)?",
    re.I,
)
_ID = re.compile(r"(?i:(^|[\W_])(id|uid|key|no|nr)\.?$|^id[\W_])|[a-z]I[Dd]$")


def is_row_index(table: Table, name: str) -> bool:
    """By the file's own word, or by a name that is given to nothing else. Its values may repeat."""
    if table.stated.get(name) != "index" and not _WRITTEN.fullmatch(name):
        return False
    # A column of categories or of measurements may only have lost its name.
    cells = readings(table, name)
    if cells.text.any():
        return len(distinct_texts(table.frame[name])[1]) > len(table) / 10
    return not (cells.point[np.isfinite(cells.point)] % 1).any()


def numbers_the_rows(table: Table, name: str, values: np.ndarray) -> bool | None:
    """Whether these whole numbers are an ID. None means that they count up, and nothing else says so."""
    distinct = np.unique(values)
    # Held-out rows leave holes in a running number, so it need not be quite consecutive.
    dense, unique = np.ptp(distinct) < 1.6 * len(distinct), len(distinct) == len(values)
    from_start = 0 <= distinct[0] <= 5
    if unique and (_ID.search(name) or _COUNTER.fullmatch(name)):
        return True
    if _COUNTER.fullmatch(name) and dense and from_start and len(distinct) >= max(30, len(values) / 20):
        return True
    if unique and dense and len(values) >= 30 and (np.diff(values) > 0).all():
        return bool(_THING.fullmatch(name) or (from_start and name == table.frame.columns[0])) or None
    return False
