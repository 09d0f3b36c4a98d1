"""Matches the labels of some examples with the classes that the user has declared."""

import difflib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.tables.cells import ClassIndex, category_text, distinct_texts, name_key
from pyro_vbc.errors import InputError, listing


def with_declared_classes(examples: Examples, classes: Collection[Any] | None) -> Examples:
    """The examples with these as their only classes, and with each label spelt as its class is."""
    if not classes:
        return examples
    if examples.labels is not None and examples.labels.ndim == 2:
        raise InputError(f"classes is for one class a row, and {examples.name} has a set of labels a row")
    is_mixed = len({isinstance(label, str) for label in classes}) > 1
    declared = np.array(list(classes), object if is_mixed or isinstance(next(iter(classes)), str) else None)
    names = list(map(category_text, declared))
    if len(set(names)) < len(names):
        raise InputError(f"classes names a class twice, in two spellings: {listing(_repeated(names))}")
    examples = replace(examples, declared_classes=declared, classes_are_stated=True)
    if examples.labels is None:
        return examples
    codes, texts = distinct_texts(pd.Series(examples.labels))
    index = ClassIndex(declared)
    spellings = np.full(len(texts), None)
    for number, text in enumerate(texts):
        position = index.find(text)
        if position is not None:
            spellings[number] = declared[position]
        elif text:
            raise InputError(_undeclared(text, int((codes == number).sum()), names, examples.name))
    return replace(examples, labels=spellings[codes])


def nearest_name(label: str, names: list[str], likeness: float = 0) -> str | None:
    """The name that is spelt most like the label, if their `likeness` from 0 to 1 is at least so large."""
    by_key = {name_key(name): name for name in names}
    nearest = difflib.get_close_matches(name_key(label), by_key, n=1, cutoff=likeness)
    return by_key[nearest[0]] if nearest else None


def _repeated(names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if names.count(name) > 1]


def _undeclared(label: str, rows: int, names: list[str], source: str) -> str:
    counted = "1 row" if rows == 1 else f"{rows:,} rows"
    return (
        f"{source} has {counted} with the label {label!r}, which is not among the declared classes; "
        f"the nearest is {nearest_name(label, names)!r}: correct the label, or declare it"
    )
