"""Cleans up the labels in a file: missing labels, suspicious class names and yes/no columns."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import UNKNOWN, Examples, Table
from pyro_vbc.data.tables.cells import (
    ERROR_CELLS,
    as_text,
    commonest_spellings,
    distinct_texts,
    near_duplicate_names,
)
from pyro_vbc.errors import InputError, listing, warn

_YES_NO_VALUES = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0}
_YES_NO_VALUES |= dict.fromkeys(["", "?", "na", "n/a", "nan", "-1", *map(str.casefold, ERROR_CELLS)], UNKNOWN)
_NOT_YES_NO = 2
NO_LABEL = {"na", "n/a", "nan", "null", "?", "-", ".", "<na>"}
"""Among numeric classes, these cells mean "no label". Among text classes they only get a warning."""


def lacks_label(examples: Examples) -> np.ndarray:
    """[N] booleans that mark the rows without any label."""
    if examples.labels is None:
        return np.ones(len(examples), bool)
    if examples.labels.ndim == 2:
        return (examples.labels == UNKNOWN).all(1)
    codes, texts = distinct_texts(pd.Series(examples.labels))
    return (texts == "")[codes]


def drop_unlabelled(examples: Examples) -> Examples:
    """Drops the rows that have no label, and warns of how many they are."""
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


def set_unlabelled_aside(examples: Examples) -> Examples:
    """The labelled rows, with the others as a pool. Label sets have no use for a pool."""
    missing = lacks_label(examples)
    if examples.labels is None or examples.labels.ndim != 1 or missing.all() or not missing.any():
        return drop_unlabelled(examples)
    weights = examples.metadata.weight
    pooled = np.flatnonzero(missing if weights is None else missing & (weights > 0))
    pool = replace(examples[pooled], labels=None, pools=())
    pools = (pool, *examples.pools) if len(pooled) else examples.pools
    labelled = examples[np.flatnonzero(~missing)]
    # Numbers were objects only because of the Nones among them.
    labels = pd.Series(labelled.labels).infer_objects()
    is_numeric = labels.dtype.kind in "biuf"
    return replace(labelled, labels=labels.to_numpy() if is_numeric else labelled.labels, pools=pools)


def merge_spellings(examples: Examples) -> Examples:
    """Gives the classes, or the tags, that differ only in case or spacing their commonest spelling."""
    labels = examples.labels
    if labels is None or examples.classes_are_stated:
        return examples
    if examples.tagged:
        names = examples.label_names or []
        spellings = _spellings(dict(zip(names, (labels == 1).sum(0).tolist(), strict=True)), examples.name)
        if len(set(spellings.values())) == len(names):
            return examples
        # A tag is on where any of its spellings is.
        merged = pd.DataFrame(labels.T).groupby([spellings[name] for name in names]).max()
        return replace(examples, labels=merged.to_numpy().T, label_names=merged.index.tolist())
    if labels.ndim == 2 or labels.dtype.kind not in "OU":
        return examples
    codes, texts = distinct_texts(pd.Series(labels))
    counts = pd.Series(np.bincount(codes), texts).groupby(level=0).sum()
    spellings = _spellings(counts.to_dict(), examples.name)
    respelt = np.array([spellings[text] for text in texts], object)
    labels = np.where((respelt != texts)[codes], respelt[codes], labels).astype(labels.dtype)
    return replace(examples, labels=labels)


def _spellings(counts: dict[str, int], source: str) -> dict[str, str]:
    spellings = commonest_spellings(counts)
    changes = [f"{text!r} as {spelling!r}" for text, spelling in spellings.items() if text != spelling]
    if changes:
        warn(
            f"{source} has labels that differ only in case or spacing, so it is read with "
            f"{', '.join(changes[:5])}; to keep them apart, name the target as categorical"
        )
    return spellings


def stated_order(labels: object) -> tuple[str, ...]:
    """The classes of an ordered Categorical, from lowest to highest. Other labels have none."""
    dtype = getattr(labels, "dtype", None)
    is_ordered = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    return tuple(map(as_text, dtype.categories)) if is_ordered else ()  # type: ignore[union-attr]


def are_yes_no(cells: Collection[object]) -> bool:
    """Whether every cell is a spelling of yes, no or unknown."""
    return all(str(cell).casefold() in _YES_NO_VALUES for cell in cells)


def label_matrix(table: Table) -> np.ndarray:
    """Converts columns of 0/1, true/false or yes/no to a matrix [N, C] of 0, 1 and UNKNOWN."""
    matrix = np.empty(table.frame.shape, np.int8)
    for column, (name, cells) in enumerate(table.frame.items()):
        codes, texts = distinct_texts(cells)
        spellings = [re.sub(r"[.,]0+$", "", text.casefold()) for text in texts]
        values = np.array([_YES_NO_VALUES.get(spelling, _NOT_YES_NO) for spelling in spellings], np.int8)
        matrix[:, column] = values[codes]
        invalid_rows = np.flatnonzero(matrix[:, column] == _NOT_YES_NO)
        if len(invalid_rows):
            row = invalid_rows[0]
            raise InputError(
                f"{table.place(row)}, label {name!r}: {texts[codes[row]]!r} is not 0, 1 or empty; "
                "with several targets, each is a yes/no column"
            )
    return matrix


def without_error_cells(labels: np.ndarray, classes: Collection[str] = ()) -> np.ndarray:
    """Empties the labels that are spreadsheet errors, except those among a trained model's `classes`."""
    if labels.ndim != 1 or labels.dtype.kind not in "OU":
        return labels
    is_error = pd.Series(labels, dtype=object).isin(ERROR_CELLS - set(classes)).to_numpy()
    return np.where(is_error, "", labels) if is_error.any() else labels


def warn_of_doubtful_classes(names: list[str], source: str) -> None:
    """Warns of classes or tags that look like mistakes. They are learnt all the same."""
    placeholders = [name for name in names if name.casefold() in NO_LABEL]
    # A single negative class among two or more numbered classes often means "no label".
    negative = [name for name in names if re.fullmatch(r"-\d+", name)]
    num_numbered = sum(name.isdigit() for name in names)
    if len(negative) == 1 and num_numbered == len(names) - 1 and num_numbered >= 2:
        placeholders += negative
    if placeholders:
        warn(
            f"{source} has {listing(placeholders)} among its classes: if that means a row without a label, "
            "leave its cell empty, or give None or NaN, and the row is then learnt from as unlabelled"
        )
    alike = near_duplicate_names(names)
    if alike:
        warn(
            f"the classes {listing(alike)} of {source} are spelt almost alike, and are kept apart: "
            "if they mean the same, spell them alike"
        )
