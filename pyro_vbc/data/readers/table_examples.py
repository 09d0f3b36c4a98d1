"""Splits a table into inputs and labels. A column of image files makes it a list of images."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import Examples, ReadOptions, Table
from pyro_vbc.data.labels import NO_LABEL, label_matrix, without_error_cells
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.readers.extras import from_column
from pyro_vbc.data.readers.image_lists import image_list
from pyro_vbc.data.tables.cells import distinct_texts, name_key
from pyro_vbc.data.tables.numbers import readings, with_shown_mark
from pyro_vbc.data.tables.overrides import find_column
from pyro_vbc.data.tags import LISTS, separator_of, with_tags
from pyro_vbc.errors import InputError, listing, warn


def table_examples(table: Table, reading: ReadOptions, folder: Path) -> Examples:
    """`folder` is where relative image paths start."""
    present = {name_key(name) for name in table.frame}
    if reading.may_lack_labels and not any(name_key(name) in present for name in reading.target):
        reading = replace(reading, labelled=False)
    if reading.labelled and not reading.target and table.layout.get("no_header"):
        reading = replace(reading, target=(table.frame.columns[-1],))
        warn(f"the last column of {table.name} is taken as the label; --target names another, counted from 1")
    if reading.labelled and not reading.target:
        raise InputError(
            f"name the label column of {table.name} with --target; it has {listing(table.frame, 30)}"
        )
    targets = [find_column(table, name) for name in reading.target] if reading.labelled else []
    needed = reading.for_training  # rows for a trained model may come without them
    roles = {
        role: find_column(table, n) for role, n in reading.extras.items() if needed or name_key(n) in present
    }
    if both := set(targets) & set(roles.values()):
        raise InputError(f"{listing(both)} is the target, so it cannot be the group, the time or the weight")
    dropped = [*targets, *roles.values(), *(find_column(table, name) for name in reading.ignore)]
    inputs = replace(table, frame=table.frame.drop(columns=dropped))
    examples = image_list(inputs, reading, folder) or Examples(inputs, name=table.name)
    if roles:
        table = with_shown_mark(table, [name for name in inputs.frame if name not in reading.categorical])
    layout = table.layout | examples.layout | {"target": targets}
    examples = replace(
        examples,
        layout=layout | ({"header": list(table.frame)} if table.frame.shape[1] <= MAX_COLUMNS else {}),
        extras={role: from_column(role, table, name) for role, name in roles.items()},
        kept=table.frame[[find_column(table, name) for name in reading.keep]] if reading.keep else None,
    )
    if not targets:
        return examples
    if len(targets) > 1:
        return replace(
            examples, labels=label_matrix(replace(table, frame=table.frame[targets])), label_names=targets
        )
    return _with_labels(examples, table, targets[0], reading)


def _with_labels(examples: Examples, table: Table, target: str, reading: ReadOptions) -> Examples:
    """Whether the column holds tags, and what in it means no label, is guessed only in training."""
    cells = table.frame[target]
    if cells.dtype == object and any(isinstance(cell, LISTS) for cell in cells):
        return with_tags(examples, cells, reading.tags or "|")
    if reading.tags:
        return with_tags(examples, cells, reading.tags)
    codes, texts = distinct_texts(cells)
    texts = without_error_cells(texts, reading.classes)
    classes = [text for text in reading.classes or texts if text and text.casefold() not in NO_LABEL]
    if len(classes) > 1 and all(re.fullmatch(r"[+-]?(0|[1-9]\d*)", text) for text in classes):
        texts = np.where([t.casefold() in NO_LABEL and t not in reading.classes for t in texts], "", texts)
    if reading.for_training and name_key(target) not in map(name_key, reading.categorical):
        distinct = dict.fromkeys(filter(None, texts))
        if separator := separator_of(distinct, f"the target {target!r} of {table.name}"):
            return with_tags(examples, cells, separator)
        _check_classes(table, target, set(distinct))
    return replace(examples, labels=texts[codes])


def _check_classes(table: Table, target: str, classes: set[str]) -> None:
    hint = f"choose another --target from {listing(table.frame, 30)}"
    if len(classes) == 1:
        raise InputError(
            f"the target {target!r} of {table.name} has only one class, {listing(classes)}: {hint}"
        )
    cells = readings(replace(table, frame=table.frame[[target]]), target)
    values, other = np.fmin(cells.point, cells.comma), cells.text
    mostly_distinct = len(classes) > len(table) / 2
    fractions = bool((values[np.isfinite(values)] % 1 > 0).any())
    if not other.any() and (
        (fractions and (len(classes) > 20 or mostly_distinct)) or (mostly_distinct and len(classes) > 20)
    ):
        raise InputError(
            f"the target {target!r} of {table.name} is continuous, with {len(classes)} values: {hint}"
        )
    if len(classes) == len(table) > 20:
        raise InputError(f"the target {target!r} of {table.name} differs in every row: {hint}")
