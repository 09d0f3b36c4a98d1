"""Labels as files hold them: missing ones, yes/no columns and lists of tags."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_vbc.data.cells import as_text, distinct_texts
from pyro_vbc.data.examples import UNKNOWN, Examples, Table
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.errors import InputError, warn

_TRUTH = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0}
_TRUTH |= dict.fromkeys(["", "?", "na", "n/a", "nan", "-1"], UNKNOWN)


def lacks_label(examples: Examples) -> np.ndarray:
    """[N] booleans."""
    if examples.labels is None:
        return np.ones(len(examples), bool)
    if examples.labels.ndim == 2:
        return (examples.labels == UNKNOWN).all(1)
    codes, texts = distinct_texts(pd.Series(examples.labels))
    return (texts == "")[codes]


def labelled_only(examples: Examples) -> Examples:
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


def with_tags(examples: Examples, cells: pd.Series, separator: str) -> Examples:
    """The examples with a label matrix made from one column of tags. An empty cell has no tag."""
    rows = [
        {
            as_text(tag)
            for tag in (cell if isinstance(cell, list | np.ndarray) else as_text(cell).split(separator))
        }
        - {""}
        for cell in cells
    ]
    names = sorted(set().union(*rows))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"{examples.name} has {len(names):,} different tags, and the limit is {MAX_CLASSES:,}"
        )
    position = {name: i for i, name in enumerate(names)}
    matrix = np.zeros((len(rows), len(names)), np.int8)
    for row, tags in enumerate(rows):
        matrix[row, [position[tag] for tag in tags]] = 1
    return replace(examples, labels=matrix, label_names=names, tagged=True)
