"""Finds columns that give the label away, such as a recoded copy of the target."""

import numpy as np

from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import listing, warn

MOST_ROWS = 4000
MOST_FIELDS = 2000
_MOST_COMPARISONS = 1 << 28
_LEAST_CHANGES = 30
"""With fewer changes of label among the rows in a random order, a column may separate them by luck."""
_TOLERANCE = 0.03
"""A column leaks if sorting by it leaves at most this share of the label changes of a random order."""


def warn_of_leaks(schema: Schema, data: TrainingSet, sampled: np.ndarray) -> list[str]:
    """Finds the leaking columns in the rows at `sampled`, and warns of them. One row of each unit counts."""
    if not isinstance(schema, TableSchema):
        return []
    rows = sampled[np.unique(data.units[sampled], return_index=True)[1]]
    leaks = leaking_columns(schema, data.encoded_rows.take(rows).numpy(), data.y.numpy()[rows])
    if leaks:
        warn(leak_warning(leaks))
    return leaks


def leaking_columns(schema: TableSchema, x: np.ndarray, y: np.ndarray) -> list[str]:
    """The columns that alone give the class, or one of the labels, of nearly every row.

    With the rows sorted by such a column, the label almost never changes from one row to the next.
    `x` holds independent encoded rows [N, width], whose first values are the schema's fields.
    `y` is [N], or [N, C] for label sets.
    """
    if len(schema.fields) > MOST_FIELDS:
        return []
    labels = np.nan_to_num(y.reshape(len(y), -1), nan=-1).astype(np.int16)
    max_rows = _MOST_COMPARISONS // max(len(schema.fields) * labels.shape[1], 1)
    # A file that is sorted by class must not put equal labels next to each other.
    rows = np.random.default_rng(0).permutation(len(x))[: min(MOST_ROWS, max_rows)]
    x, labels = x[rows], labels[rows]
    by_chance = (labels[1:] != labels[:-1]).sum(0)
    unavoidable = np.array([len(np.unique(column)) - 1 for column in labels.T])
    is_judged = by_chance >= np.maximum(_LEAST_CHANGES, 4 * unavoidable)
    leaks = []
    for name, values in zip(schema.field_columns, x.T, strict=False):
        within_values, between_values = _label_changes(values, labels)
        changes = within_values + np.maximum(between_values - unavoidable, 0)
        if (is_judged & (changes <= _TOLERANCE * by_chance)).any():
            leaks.append(name)
    return list(dict.fromkeys(leaks))


def leak_warning(columns: list[str]) -> str:
    subject = "the column {} alone gives" if len(columns) == 1 else "each of the columns {} alone gives"
    return (
        f"{subject.format(listing(columns, 5))} the label of nearly every training row: if it is a copy of "
        "the target, or is not known when you predict, leave it out and train again"
    )


def _label_changes(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts the rows by `values` [N], and counts how often each of the `labels` [N, C] changes.

    Returns the counts [C] between neighbours of equal value, and between neighbours of different values.
    A change between two values that both recur is not counted, since each value can be learnt on its own.
    """
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    order = codes.argsort(kind="stable")
    codes, labels = codes[order], labels[order]
    changed = labels[1:] != labels[:-1]
    is_equal = codes[1:] == codes[:-1]
    is_single = counts[codes] == 1
    return changed[is_equal].sum(0), changed[is_single[1:] | is_single[:-1]].sum(0)
