"""Splits a table into inputs and labels. A column of image files makes it a list of images."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import TRAIN_ONLY, Examples, ReadOptions, Table
from pyro_vbc.data.labels import NO_LABEL, label_matrix, stated_order, without_error_cells
from pyro_vbc.data.limits import MAX_COLUMNS
from pyro_vbc.data.readers.image_lists import image_list
from pyro_vbc.data.readers.metadata import from_columns
from pyro_vbc.data.tables.cells import LISTS, distinct_texts, name_key
from pyro_vbc.data.tables.numbers import readings, with_shown_mark
from pyro_vbc.data.tables.overrides import find_column
from pyro_vbc.data.tags import are_classes, are_lists_of_one, lists_tags, with_tags, with_tags_as_classes
from pyro_vbc.errors import InputError, listing, warn


def table_examples(table: Table, options: ReadOptions, folder: Path) -> Examples:
    """Splits a table into inputs, labels and metadata. Relative image paths start from `folder`."""
    present = {name_key(name) for name in table.frame}
    if options.may_lack_labels and not any(name_key(name) in present for name in options.target):
        options = replace(options, labelled=False)
    if options.labelled and not options.target:
        options = replace(options, target=(_default_target(table),))
    targets = [find_column(table, name) for name in options.target] if options.labelled else []
    if TRAIN_ONLY in table.frame and TRAIN_ONLY not in map(name_key, (*options.expected, *targets)):
        options = replace(options, extras={TRAIN_ONLY: TRAIN_ONLY} | options.extras)
    # Rows for a trained model may come without their group, time and weight.
    extra_columns = {
        role: find_column(table, name)
        for role, name in options.extras.items()
        if options.for_training or name_key(name) in present
    }
    overlap = set(targets) & set(extra_columns.values())
    if overlap:
        raise InputError(
            f"{listing(overlap)} is the target, so it cannot be the group, the time, the weight or the rater"
        )

    repeats = table.layout.get("repeats", {})
    ignored = [find_column(table, name) for name in options.ignore]
    ignored += [repeat for repeat, name in repeats.items() if name in ignored]
    left_out = [*extra_columns.values(), *ignored]
    subgroup_keys = set(map(name_key, options.subgroups))
    unlearnt = {name: "subgroup" for name in left_out if name_key(repeats.get(name, name)) in subgroup_keys}
    dropped = [*targets, *(name for name in left_out if name not in unlearnt)]
    inputs = replace(table, frame=table.frame.drop(columns=dropped), stated=table.stated | unlearnt)
    examples = image_list(inputs, options, folder) or Examples(inputs, name=table.name)
    if extra_columns:
        # Weights and times take the decimal mark that the input columns show.
        table = with_shown_mark(table, [name for name in inputs.frame if name not in options.categorical])
    layout = table.layout | examples.layout | {"target": targets}
    if table.frame.shape[1] <= MAX_COLUMNS:
        layout["header"] = list(table.frame)
    metadata = from_columns(table, extra_columns)
    kept = table.frame[[find_column(table, name) for name in options.keep]] if options.keep else None
    examples = replace(examples, layout=layout, metadata=metadata, kept=kept)

    if not targets:
        return examples
    if len(targets) > 1:
        labels = label_matrix(replace(table, frame=table.frame[targets]))
        return replace(examples, labels=labels, label_names=targets)
    return _with_labels(examples, table, targets[0], options)


def _default_target(table: Table) -> str:
    """The last column of a file with no header. Any other table needs --target."""
    if table.layout.get("target"):  # the format says which it is
        return table.layout["target"][0]
    if not table.layout.get("no_header"):
        raise InputError(
            f"name the label column of {table.name} with --target; it has {listing(table.frame, 30)}"
        )
    warn(f"the last column of {table.name} is taken as the label; --target names another, counted from 1")
    return table.frame.columns[-1]


def _with_labels(examples: Examples, table: Table, target: str, options: ReadOptions) -> Examples:
    """Adds the labels of one target column, which holds classes or tags.

    Whether the column holds tags, and which of its texts mean "no label", is guessed only in training.
    """
    cells = table.frame[target]
    if options.tags:
        return with_tags(examples, cells, options.tags)
    if cells.dtype == object and any(isinstance(cell, LISTS) for cell in cells):
        return _with_lists(examples, cells, options)
    codes, texts = distinct_texts(cells)
    texts = without_error_cells(texts, options.classes)
    classes = [text for text in options.classes or texts if text and text.casefold() not in NO_LABEL]
    if len(classes) > 1 and all(re.fullmatch(r"[+-]?(0|[1-9]\d*)", text) for text in classes):
        # Among whole numbers, a text such as NA is no class.
        is_missing = [text.casefold() in NO_LABEL and text not in options.classes for text in texts]
        texts = np.where(is_missing, "", texts)
    if set(options.classes).isdisjoint(texts) and are_lists_of_one(texts):
        return _with_lists(examples, cells, options)
    if options.for_training and not _is_categorical(target, options):
        distinct = dict.fromkeys(filter(None, texts))
        if lists_tags(distinct, f"the target {target!r} of {table.name}"):
            return _with_lists(examples, cells, options)
        _check_classes(table, target, set(distinct))
    return replace(examples, labels=texts[codes], label_order=stated_order(cells))


def _is_categorical(target: object, options: ReadOptions) -> bool:
    return name_key(target) in map(name_key, options.categorical)


def _with_lists(examples: Examples, cells: pd.Series, options: ReadOptions) -> Examples:
    """Lists are label sets if some row has two tags, or if a training file has just one tag."""
    tagged = with_tags(examples, cells, "|")
    may_be_yes_no = options.for_training and not _is_categorical(cells.name, options)
    is_yes_no = may_be_yes_no and len(tagged.label_names or ()) == 1
    return with_tags_as_classes(tagged) if are_classes(tagged) and not is_yes_no else tagged


def _check_classes(table: Table, target: str, classes: set[str]) -> None:
    """Refuses a target that is constant, continuous, or different in every row."""
    hint = f"choose another --target from {listing(table.frame, 30)}"
    if len(classes) == 1:
        raise InputError(
            f"the target {target!r} of {table.name} has only one class, {listing(classes)}: {hint}"
        )
    cells = readings(replace(table, frame=table.frame[[target]]), target)
    values = np.fmin(cells.point, cells.comma)
    has_fractions = bool((values[np.isfinite(values)] % 1 > 0).any())
    mostly_distinct = len(classes) > len(table) / 2
    many_classes = len(classes) > 20
    # Any two of these three signs mark a column of numbers as continuous.
    if not cells.text.any() and sum([has_fractions, mostly_distinct, many_classes]) >= 2:
        raise InputError(
            f"the target {target!r} of {table.name} is continuous, with {len(classes)} values: {hint}"
        )
    if len(classes) == len(table) > 20:
        raise InputError(f"the target {target!r} of {table.name} differs in every row: {hint}")
