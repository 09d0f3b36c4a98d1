"""Labels as users give them -> class indices, or a matrix in the model's column order."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.cells import as_text, category_text, distinct_texts, name_key
from pyro_vbc.data.examples import UNKNOWN, Examples, Table
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.errors import InputError, listing, warn

_TRUTH = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0}
_TRUTH |= dict.fromkeys(["", "?", "na", "n/a", "nan", "-1"], UNKNOWN)


@dataclass(frozen=True)
class LabelSchema:
    classes: list[Any]
    dtype: str
    """NumPy's name for the type in which the user gave the classes."""
    multilabel: bool = False

    @classmethod
    def fit(cls, examples: Examples) -> "LabelSchema":
        labels = examples.labels
        assert labels is not None
        if labels.ndim == 2:
            _check_has_zeros(labels, examples.name)
            classes = np.array(examples.label_names or range(labels.shape[1]))
        else:
            classes = _distinct_classes(labels, examples.name)
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"{examples.name} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}"
            )
        plain = [c.item() if isinstance(c, np.generic) else c for c in classes.tolist()]
        if not all(isinstance(c, str | int | float) for c in plain):
            raise InputError(
                f"Unknown label type: {type(plain[0]).__name__}. Labels must be text or whole numbers"
            )
        return cls(plain, classes.dtype.str, labels.ndim == 2)

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.classes, dtype=self.dtype)

    @cached_property
    def names(self) -> list[str]:
        return [as_text(c) for c in self.classes]

    def index(self, label: Any) -> int:
        """The position of a class, given in any spelling."""
        if (found := self._positions.get(category_text(label))) is None:
            raise InputError(
                f"the model does not know the label {as_text(label)!r}; it knows {listing(self.names)}"
            )
        return found

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {category_text(c): i for i, c in enumerate(self.classes)}

    def encode(self, examples: Examples) -> Tensor:
        """Class indices [N], or a matrix [N, C] of floats with NaN for unknown labels."""
        labels = examples.labels
        if labels is None:
            raise InputError(f"{examples.name} has no labels")
        if (labels.ndim == 2) != self.multilabel:
            have, want = ("one class", "a set of labels")[:: 1 if self.multilabel else -1]
            raise InputError(f"{examples.name} has {have} a row, and the model predicts {want}")
        if self.multilabel:
            matrix = torch.from_numpy(self._aligned(examples, labels)).float()
            return matrix.masked_fill_(matrix == UNKNOWN, torch.nan)
        codes, texts = distinct_texts(pd.Series(labels))
        if strangers := [text for text in texts if text not in self._positions]:
            raise InputError(
                f"{examples.name} has the classes {listing(strangers)}, which the model does not know "
                f"(it knows {listing(self.names)}): remove them, or pass them as unfamiliar data with --ood"
            )
        return torch.from_numpy(np.array([self._positions[text] for text in texts], np.int64)[codes])

    def _aligned(self, examples: Examples, labels: np.ndarray) -> np.ndarray:
        if examples.label_names is None or (self.dtype[1] == "i" and not examples.tagged):
            if labels.shape[1] != len(self.classes):
                raise InputError(
                    f"{examples.name} has {labels.shape[1]} labels, and the model {len(self.classes)}"
                )
            return labels
        key = category_text if examples.tagged or set(examples.label_names) <= set(self.classes) else name_key
        given = {key(name): i for i, name in enumerate(examples.label_names)}
        wanted = [key(name) for name in self.classes]
        if not examples.tagged and (missing := [c for c in self.classes if key(c) not in given]):
            raise InputError(f"{examples.name} lacks the labels {listing(missing)}")
        if extra := given.keys() - set(wanted):
            warn(
                f"{examples.name}: {len(extra)} labels that the model does not know are left "
                f"out: {listing(sorted(extra))}"
            )
        padded = np.pad(labels, ((0, 0), (0, 1)))
        return padded[:, [given.get(name, -1) for name in wanted]]


def _distinct_classes(labels: np.ndarray, name: str) -> np.ndarray:
    distinct = pd.unique(labels)
    if labels.dtype.kind in "OUS":
        distinct = np.array(list({category_text(c): c for c in distinct[::-1]}.values()), dtype=labels.dtype)
    try:
        classes = np.sort(distinct)
    except TypeError:  # numbers and text together
        classes = np.array(sorted(distinct, key=as_text), dtype=object)
    if any(isinstance(c, float | np.floating) and not float(c).is_integer() for c in classes):
        raise InputError(
            f"Unknown label type: continuous. The labels of {name} are measurements, not classes"
        )
    if len(classes) < 2:
        raise InputError(f"{name} has only one class, {listing(classes)}: a classifier needs two or more")
    return classes


def labelled_only(examples: Examples) -> Examples:
    """Without the rows that have no label, which a warning counts."""
    labels = examples.labels
    if labels is None:
        raise InputError(
            f"{examples.name} has no labels: use class folders, or name the column with --target"
        )
    if labels.ndim == 2:
        missing = (labels == UNKNOWN).all(1)
    else:
        codes, texts = distinct_texts(pd.Series(labels))
        missing = (texts == "")[codes]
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


def _check_has_zeros(matrix: np.ndarray, name: str) -> None:
    """In a matrix of -1 and +1, or of ticks and blanks, what reads as "unknown" was meant as a no."""
    if (matrix == UNKNOWN).any() and not (matrix == 0).any():
        raise InputError(
            f'{name} has no label that is 0: write 0 for "no", since -1, NaN and empty cells mean "unknown"'
        )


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
