"""Labels as files hold them: missing ones, doubtful ones and yes/no columns."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import UNKNOWN, Examples, Table
from pyro_vbc.data.tables.cells import ERROR_CELLS, alike_names, distinct_texts
from pyro_vbc.errors import InputError, listing, warn

_TRUTH = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0}
_TRUTH |= dict.fromkeys(["", "?", "na", "n/a", "nan", "-1", *map(str.casefold, ERROR_CELLS)], UNKNOWN)
NO_LABEL = {"na", "n/a", "nan", "null", "?", "-", ".", "<na>"}
"""Among classes that are numbers, these mean that the row has none. Among texts they get a warning."""


def lacks_label(examples: Examples) -> np.ndarray:
    """[N] booleans."""
    if examples.labels is None:
        return np.ones(len(examples), bool)
    if examples.labels.ndim == 2:
        return (examples.labels == UNKNOWN).all(1)
    codes, texts = distinct_texts(pd.Series(examples.labels))
    return (texts == "")[codes]


def drop_unlabelled(examples: Examples) -> Examples:
    """Without the rows that have no label, which a warning counts."""
    if examples.labels is None:
        raise InputError(
            f"{examples.name} has no labels: use class folders, or name the column with --target"
        )
    missing = lacks_label(examples)
    if missing.all():
        raise InputError(f"no row of {examples.name} has a label")
    if missing.any():
        warn(f"{missing.sum()} of the {len(missing)} rows of {examples.name} have no label and are left out")
        return examples[np.flatnonzero(~missing)]
    return examples


def are_truths(cells: Collection[object]) -> bool:
    return all(str(cell).casefold() in _TRUTH for cell in cells)


def label_matrix(table: Table) -> np.ndarray:
    """Columns of 0/1, true/false or yes/no -> [N, C] of 0, 1 and UNKNOWN."""
    matrix = np.empty(table.frame.shape, np.int8)
    for i, (name, cells) in enumerate(table.frame.items()):
        codes, texts = distinct_texts(cells)
        values = np.array([_TRUTH.get(re.sub(r"[.,]0+$", "", text.casefold()), 2) for text in texts], np.int8)
        matrix[:, i] = values[codes]
        for row in np.flatnonzero(matrix[:, i] == 2)[:1]:
            raise InputError(
                f"{table.place(row)}, label {name!r}: {texts[codes[row]]!r} is not 0, 1 or empty; "
                "with several targets, each is a yes/no column"
            )
    return matrix


def without_error_cells(labels: np.ndarray, classes: Collection[str] = ()) -> np.ndarray:
    """A spreadsheet's error is no label, unless a trained model has it among its `classes`."""
    if labels.ndim != 1 or labels.dtype.kind not in "OU":
        return labels
    failed = pd.Series(labels, dtype=object).isin(ERROR_CELLS - set(classes)).to_numpy()
    return np.where(failed, "", labels) if failed.any() else labels


def warn_of_doubtful(names: list[str], source: str) -> None:
    """Classes or tags that may not be meant as such. They are learnt all the same."""
    empty = [name for name in names if name.casefold() in NO_LABEL]
    negative = [name for name in names if re.fullmatch(r"-\d+", name)]
    if len(negative) == 1 and sum(name.isdigit() for name in names) == len(names) - 1 >= 2:
        empty += negative
    if empty:
        warn(
            f"{source} has {listing(empty)} among its classes: if that means a row without a label, "
            "empty those cells or leave the rows out"
        )
    if alike := alike_names(names):
        warn(f"the classes {listing(alike)} of {source} differ only in case or spacing, and are kept apart")
