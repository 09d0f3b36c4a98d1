"""Reads the labels that people give, and matches them with the work's classes."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.declared import nearest_name
from pyro_vbc.data.labels import without_error_cells
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.data.tables.cells import (
    LISTS,
    ClassIndex,
    as_text,
    category_text,
    commonest_spellings,
    distinct_texts,
    name_key,
)
from pyro_vbc.errors import InputError, listing
from pyro_vbc.triage.ledger import SET_ASIDE, Ledger

NOBODY_KNOWS = "?"
"""The label with which people set a row aside."""


def as_series(labels: Any, num_rows: int) -> pd.Series:
    """The labels that are not empty, on their ids."""
    if isinstance(labels, pd.DataFrame) and "label" in labels:
        labels = labels["label"]
    if not isinstance(labels, pd.Series | dict):
        raise InputError("labels must be a Series on the rows' ids, such as pd.Series(labels, todo.index)")
    labels = pd.Series(labels, dtype=object)
    strangers = labels.index[~labels.index.isin(range(num_rows))]
    if len(strangers) or labels.index.dtype == bool:
        raise InputError(f"the work has the ids 0 to {num_rows - 1}, and not {listing(strangers, 5)}")
    if any(isinstance(label, LISTS) for label in labels):
        raise InputError("Triage takes one class a row, and these labels are lists")
    labels[:] = without_error_cells(labels.to_numpy())
    codes, texts = distinct_texts(labels)
    keys = pd.Series(list(map(name_key, texts)), dtype=object).to_numpy()[codes]
    labels, keys = labels[keys != ""], keys[keys != ""]
    disputed = pd.Series(keys, labels.index).groupby(level=0).nunique().loc[lambda kinds: kinds > 1]
    if len(disputed):
        raise InputError(f"the rows {listing(disputed.index, 5)} have two different labels: keep one of each")
    labels = labels[~labels.index.duplicated()]
    return labels.set_axis(labels.index.astype(int))


def known_codes(labels: pd.Series | np.ndarray, classes: list[Any]) -> np.ndarray:
    """The code of each label's class, in whatever case it is spelt. A label of no class gets NaN."""
    positions, texts = distinct_texts(pd.Series(labels, dtype=object))
    index = ClassIndex(classes)
    codes = [SET_ASIDE if text == NOBODY_KNOWS else index.find(text) for text in texts]
    return np.array(codes, float)[positions]


def codes_of(labels: pd.Series | np.ndarray, ledger: Ledger) -> np.ndarray:
    """As `known_codes`, after the labels of no class have become classes, in their commonest spelling."""
    unknown = pd.Series(labels, dtype=object)[np.isnan(known_codes(labels, ledger.classes))]
    texts = unknown.map(category_text)
    spellings = commonest_spellings(texts.value_counts().to_dict())
    is_first = ~texts.duplicated().to_numpy()
    for label, text in zip(unknown[is_first], texts[is_first], strict=True):
        if spellings[text] == text:
            ledger.add_class(_as_class(label, ledger.classes))
    if len(ledger.classes) > MAX_CLASSES:
        raise InputError(f"the labels have {len(ledger.classes):,} classes, and the limit is {MAX_CLASSES:,}")
    return known_codes(labels, ledger.classes).astype(int)


def describe_new_classes(classes: list[Any], num_old: int) -> str:
    """Names each class after the first `num_old`, beside any earlier one that it may be a slip for."""
    names = list(map(as_text, classes))
    described = []
    for position, name in enumerate(names[num_old:], num_old):
        alike = nearest_name(name, names[:position], likeness=0.85)
        described.append(f"{name!r} (like {alike!r})" if alike else repr(name))
    return f"new classes: {', '.join(described)}. If one is a slip, tell its rows again with the right label"


def _as_class(label: Any, classes: list[Any]) -> Any:
    """A plain value, of the type that the other classes have. A file gives even numbers as text."""
    text = category_text(label)
    if classes and not isinstance(classes[0], str):
        is_number = text.removeprefix("-").isdecimal()
        if text not in ("True", "False") and not is_number:
            raise InputError(f"the classes are numbers, and the label {text!r} is none: correct it")
        return int(text) if is_number else text == "True"
    if classes or isinstance(label, str):
        return as_text(label)
    return _as_class(label, [0])
