"""Turns a row for each rater's answer into a row for each item, with its answers and their majority."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import DatasetItems, Examples, ImageFiles, Table
from pyro_vbc.data.groups import row_hashes
from pyro_vbc.data.tables.cells import distinct_texts, name_key
from pyro_vbc.errors import InputError, listing, warn

_LEAST_EXPECTED_REPEATS = 7
"""Where chance would give this many repeats of a rater, it gives none less than once in 1,000 times."""


def collect_answers(examples: Examples, columns: Collection[str] | None = None) -> Examples:
    """Merges the rows of each item, if the examples have raters. An item's label is its commonest answer.

    `columns` are those of a table that describe the item. By default, all do.
    """
    raters = examples.metadata.rater
    if raters is None:
        return examples
    labels = np.asarray(examples.labels)
    if labels.ndim == 2:
        raise InputError(f"raters need one class for each answer, and {examples.name} has sets of labels")
    items = _items(examples, columns)
    first_rows = np.unique(items, return_index=True)[1]
    answers = pd.Series([[] for _ in first_rows], dtype=object).to_numpy()
    for item, *answer in zip(items, raters, labels, examples.positions, strict=True):
        answers[item].append(tuple(answer))
    merged = examples[first_rows].with_metadata(rater=None, answers=answers)
    return replace(merged, labels=labels[_majority_rows(items, labels)])


def collect_training_answers(examples: Examples) -> Examples:
    """`collect_answers` for a table that may have columns about each answer, such as the time that it took.

    Such columns would keep an item's answers apart. If the groups are the items, the columns are ignored.
    If only an input column shows the items, the table is refused.
    """
    table, metadata = examples.inputs, examples.metadata
    if metadata.rater is None or not isinstance(table, Table):
        return collect_answers(examples)
    cells = pd.DataFrame({name: distinct_texts(column)[0] for name, column in table.frame.items()})
    raters = pd.factorize(metadata.rater)[0]
    items = _items(examples, None)
    if metadata.group is not None:
        of_answers = _columns_of_answers(metadata.group, cells, raters, items)
        if 0 < len(of_answers) < cells.shape[1]:
            warn(f"the columns {listing(of_answers)} differ between an item's answers, so they are no inputs")
            table = replace(table, stated=table.stated | dict.fromkeys(of_answers, "answer"))
            return collect_answers(replace(examples, inputs=table), cells.columns.difference(of_answers))
    for name, codes in cells.items():
        of_answers = _columns_of_answers(codes.to_numpy(), cells, raters, items)
        if of_answers:
            raise InputError(
                f"in {examples.name}, rows with the same {name!r} look like answers for one item, but they "
                f"differ in {listing(of_answers)}: leave those columns out with --ignore, or name the "
                "items' column with --group or groups="
            )
    return collect_answers(examples)


def _columns_of_answers(
    key: np.ndarray, cells: pd.DataFrame, raters: np.ndarray, items: np.ndarray
) -> list[str]:
    """The columns that differ among rows with the same `key` [N], if those rows are answers for one item.

    `items` [N] are the items as all columns together give them. The key is taken to name the true items if
    it joins many of those, and no rater answers twice under one key although chance would have it so.
    """
    sizes = np.unique(key, return_counts=True)[1]
    if len(sizes) > 0.8 * (items.max() + 1):
        return []
    joined_pairs = _count_pairs(sizes) - _count_pairs(np.bincount(items))
    expected_repeats = joined_pairs * np.square(np.bincount(raters) / len(raters)).sum()
    repeats = _count_pairs(pd.Series(raters).groupby([key, raters]).size().to_numpy())
    if repeats > 0.05 * expected_repeats:
        return []
    keys_that_differ = (cells.groupby(key).nunique() > 1).sum()
    differing = keys_that_differ.index[keys_that_differ > 0.1 * (sizes > 1).sum()].tolist()
    # Among thousands of raters, chance gives few repeats. Most columns must then agree with the key.
    is_shown = expected_repeats >= _LEAST_EXPECTED_REPEATS or 2 * len(differing) + 1 < cells.shape[1]
    return differing if is_shown else []


def _count_pairs(sizes: np.ndarray) -> float:
    return float((sizes * (sizes - 1.0)).sum() / 2)


def _items(examples: Examples, columns: Collection[str] | None) -> np.ndarray:
    """[N], each row's item, numbered in the order of their first rows.

    The rows of an item have the same inputs, ID columns included, and the same group. No rater answers twice.
    """
    inputs, metadata = examples.inputs, examples.metadata
    keys: list[Any]
    if isinstance(inputs, Table):
        wanted = set(map(name_key, inputs.frame if columns is None else columns))
        keys = [distinct_texts(cells)[0] for name, cells in inputs.frame.items() if name_key(name) in wanted]
    elif isinstance(inputs, ImageFiles):
        keys = [[getattr(path, "data", path) for path in inputs.paths]]
    elif isinstance(inputs, DatasetItems):
        keys = [[hash(inputs.input(i).tobytes()) for i in range(len(inputs))]]
    else:
        keys = [row_hashes(inputs)]
    if metadata.group is not None:
        keys.append(metadata.group)
    same_inputs = pd.factorize(pd.Series(zip(*keys, strict=True)))[0]
    rows = pd.DataFrame({"inputs": same_inputs, "rater": pd.factorize(metadata.rater)[0]})
    rows["repeat"] = rows.groupby(["inputs", "rater"]).cumcount()
    return rows.groupby(["inputs", "repeat"], sort=False).ngroup().to_numpy()


def _majority_rows(items: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each item, a row that gives its commonest answer. Chance breaks a tie."""
    rows = pd.DataFrame({"item": items, "label": pd.factorize(labels)[0]})
    rows["votes"] = rows.groupby(["item", "label"])["item"].transform("size")
    return rows.sample(frac=1, random_state=0).groupby("item")["votes"].idxmax().to_numpy()


def all_given_labels(examples: Examples) -> np.ndarray:
    """The examples' labels, followed by all their raters' answers. An answer may never win a vote."""
    labels = np.asarray(examples.labels)
    items = examples.metadata.answers
    if items is None:
        return labels
    return np.append(labels, np.array([label for answers in items for _, label, _ in answers], labels.dtype))


def items_of_rows(examples: Examples) -> np.ndarray:
    """For each row that was read, its item's position among the examples, or -1. Empty without raters."""
    if examples.metadata.answers is None:
        return np.zeros(0, int)
    items = np.full(examples.total, -1)
    for item, answers in enumerate(examples.metadata.answers):
        items[[position for _, _, position in answers]] = item
    return items
