"""Splits a table into inputs and labels. A column of image files makes it a list of images."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data import pictures
from pyro_vbc.data.cells import as_text, distinct_texts, name_key, parse_numbers
from pyro_vbc.data.examples import Examples, ImageFiles, Reading, Table
from pyro_vbc.data.labels import label_matrix, with_tags
from pyro_vbc.data.readers.extras import from_column
from pyro_vbc.errors import InputError, listing

_NO_LABEL = {"na", "n/a", "#n/a", "nan", "null", "?", "-", "."}
"""Among classes that are numbers, these mean that the row has none."""


def table_examples(table: Table, reading: Reading, folder: Path) -> Examples:
    """`folder` is where relative image paths start."""
    present = {name_key(name) for name in table.frame}
    if reading.may_lack_labels and not any(name_key(name) in present for name in reading.target):
        reading = replace(reading, labelled=False)
    if reading.labelled and not reading.target:
        raise InputError(
            f"name the label column of {table.name} with --target; it has {listing(table.frame, 30)}"
        )
    targets = [find_column(table, name) for name in reading.target] if reading.labelled else []
    needed = not (reading.expected or reading.images)  # rows for a trained model may come without them
    roles = {
        role: find_column(table, n) for role, n in reading.extras.items() if needed or name_key(n) in present
    }
    if both := set(targets) & set(roles.values()):
        raise InputError(f"{listing(both)} is the target, so it cannot be the group, the time or the weight")
    dropped = [*targets, *roles.values(), *(find_column(table, name) for name in reading.ignore)]
    inputs = replace(table, frame=table.frame.drop(columns=dropped))
    examples = replace(
        _image_list(inputs, reading, folder) or Examples(inputs, name=table.name),
        extras={role: from_column(role, table, name) for role, name in roles.items()},
        kept=table.frame[[find_column(table, name) for name in reading.keep]] if reading.keep else None,
    )
    if not targets:
        return examples
    if len(targets) > 1:
        return replace(
            examples, labels=label_matrix(replace(table, frame=table.frame[targets])), label_names=targets
        )
    cells = table.frame[targets[0]]
    if cells.dtype == object and any(isinstance(cell, list | np.ndarray) for cell in cells.head(100)):
        return with_tags(examples, cells, "|")
    codes, texts = distinct_texts(cells)
    numbers = [text for text in texts if text and text.casefold() not in _NO_LABEL]
    if len(numbers) > 1 and all(re.fullmatch(r"[+-]?(0|[1-9]\d*)", text) for text in numbers):
        texts = np.where([text.casefold() in _NO_LABEL for text in texts], "", texts)
    if separator := reading.tags or ("|" if _are_tags(texts) else None):
        return with_tags(examples, cells, separator)
    if not reading.expected and not reading.images:
        _check_classes(table, targets[0], set(texts) - {""})
    return replace(examples, labels=texts[codes])


def find_column(table: Table, name: str) -> str:
    found = [name] if name in table.frame else [c for c in table.frame if name_key(c) == name_key(name)]
    if len(found) != 1:
        raise InputError(f"{table.name} has no column {name!r}; its columns are {listing(table.frame, 30)}")
    return found[0]


def _are_tags(texts: np.ndarray) -> bool:
    """Cells such as "a|b" are tags if their parts also occur in other cells."""
    parts = [part.strip() for text in texts for part in text.split("|") if text]
    return any("|" in text for text in texts) and len(set(parts)) < len(parts)


def _check_classes(table: Table, target: str, classes: set[str]) -> None:
    hint = f"choose another --target from {listing(table.frame, 30)}"
    if len(classes) == 1:
        raise InputError(
            f"the target {target!r} of {table.name} has only one class, {listing(classes)}: {hint}"
        )
    values, other = parse_numbers(replace(table, usual="."), target)
    mostly_distinct = len(classes) > len(table) / 2
    fractions = bool((values % 1 > 0).any())
    if not other.any() and (
        (fractions and (len(classes) > 20 or mostly_distinct)) or (mostly_distinct and len(classes) > 20)
    ):
        raise InputError(
            f"the target {target!r} of {table.name} is continuous, with {len(classes)} values: {hint}"
        )
    if len(classes) == len(table) > 20:
        raise InputError(f"the target {target!r} of {table.name} differs in every row: {hint}")


def _image_list(table: Table, reading: Reading, folder: Path) -> Examples | None:
    if reading.expected:  # the model reads columns
        return None
    for name, cells in table.frame.items():
        if pd.api.types.is_numeric_dtype(cells):
            continue
        if not all(Path(as_text(cell)).suffix.lower() in pictures.SUFFIXES for cell in cells.head(5)):
            continue
        names = [str(cell).strip() for cell in cells]
        paths = [folder / name.replace("\\", "/") for name in names]
        missing = [row for row, path in enumerate(paths) if not path.is_file()]
        if len(missing) == len(paths) and table.frame.shape[1] > 1 and not reading.images:
            continue  # features that were computed from pictures which are not here
        if missing:
            raise InputError(
                f"{table.place(missing[0])}, column {name!r}: there is no file {paths[missing[0]]}"
            )
        return Examples(ImageFiles(paths), ids=np.array(names, dtype=object), name=table.name)
    return None
