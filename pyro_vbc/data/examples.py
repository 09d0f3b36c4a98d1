"""Data as it was read, before any schema has been applied."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from pyro_vbc.data.pictures import as_shown

UNKNOWN = -1
"""A label that a row of a 0/1 label matrix does not state."""


@dataclass(frozen=True)
class Table:
    """Named columns. Cells read from a text file are still text: a schema decides what they mean."""

    frame: pd.DataFrame
    name: str = "the table"
    decimal: str | None = None
    """The decimal mark of numbers written as text, if the cells or the user have settled it."""
    usual: str | None = "."
    """The mark to assume otherwise. None means that a cell such as 1.234 must be refused."""
    unit: str = "row"
    """What the frame's index counts, for messages."""
    max_levels: int = 500
    """A column that is fitted to it keeps this many of its most frequent categories."""

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "Table":
        return replace(self, frame=self.frame.iloc[rows])

    @property
    def mark(self) -> str | None:
        return self.decimal or self.usual

    @property
    def is_sparse(self) -> bool:
        kinds = self.frame.dtypes
        return bool(len(kinds)) and all(isinstance(k, pd.SparseDtype) and k.fill_value == 0 for k in kinds)

    def sparse_values(self, names: Any = slice(None)) -> sparse.csr_array:
        return sparse.csr_array(self.frame.loc[:, names].sparse.to_coo())

    def place(self, position: int) -> str:
        return f"{self.name}, {self.unit} {self.frame.index[position]}"


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> "ImageFiles":
        return ImageFiles([self.paths[i] for i in np.arange(len(self))[rows]])


@dataclass(frozen=True)
class DatasetItems:
    """Rows of a map-style torch Dataset, fetched only when a batch needs them."""

    dataset: Any
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> "DatasetItems":
        return DatasetItems(self.dataset, self.indices[rows])

    def input(self, position: int) -> np.ndarray:
        item = self.dataset[int(self.indices[position])]
        x = item[0] if isinstance(item, tuple | list) else item
        if isinstance(x, Image.Image):
            x = as_shown(x)
        return x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)


Inputs: TypeAlias = Table | ImageFiles | DatasetItems | np.ndarray | sparse.csr_array


def count(inputs: Inputs) -> int:
    return inputs.shape[0] if isinstance(inputs, sparse.csr_array) else len(inputs)


def holds_images(inputs: Inputs) -> bool:
    if isinstance(inputs, DatasetItems):
        return inputs.input(0).ndim > 1
    return isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim > 2)


@dataclass(frozen=True)
class Examples:
    """Inputs, with labels where there are any."""

    inputs: Inputs
    labels: np.ndarray | None = None
    """[N] of any type, where None and NaN are missing; or [N, C] of 0, 1 and UNKNOWN."""
    label_names: list[Any] | None = None
    """The columns of a label matrix, where they have names."""
    ids: np.ndarray = field(default_factory=lambda: np.empty(0))
    """What `predict` and the report call each row. Row numbers from 0 unless given."""
    name: str = "the data"
    tagged: bool = False
    """The label matrix came from lists of tags, so a label without a column is a "no"."""
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """[N] each, where they are known: "group", "time" and "weight", and the "unit" that no split may cut."""
    kept: pd.DataFrame | None = None
    """The columns that `predict` copies to its output."""
    positions: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Where the rows stood among the `total` that were read."""
    total: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", self.total or len(self))
        for name in ("ids", "positions"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.arange(len(self)))

    def __len__(self) -> int:
        return count(self.inputs)

    def __getitem__(self, rows: Any) -> "Examples":
        labels = None if self.labels is None else self.labels[rows]
        extras = {name: values[rows] for name, values in self.extras.items()}
        some = {name: getattr(self, name)[rows] for name in ("inputs", "ids", "positions")}
        return replace(self, labels=labels, extras=extras, **some)


@dataclass(frozen=True)
class Reading:
    """What the user says about how to read a file."""

    target: tuple[str, ...] = ()
    tags: str | None = None
    """The separator, if the one target column lists several tags."""
    ignore: tuple[str, ...] = ()
    decimal: str | None = None
    expected: tuple[str, ...] = ()
    """Columns that a trained model needs. They help to find the header under title rows."""
    images: bool = False
    """A trained model needs images, so a table must be a list of image files."""
    labelled: bool = True
    may_lack_labels: bool = False
    """Data without its labels is read as unlabelled, and not refused."""
    extras: dict[str, str] = field(default_factory=dict)
    """The columns of "group", "time" and "weight". They are not learnt from."""
    keep: tuple[str, ...] = ()
