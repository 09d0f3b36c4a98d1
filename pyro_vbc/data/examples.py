"""Data as it was read, before any schema has been applied."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor

from pyro_vbc.data.images.decode import Embedded, Scale, as_shown

UNKNOWN = -1
"""A label that a row of a 0/1 label matrix does not state."""


@dataclass(frozen=True)
class Table:
    """Named columns. Cells read from a text file are still text: a schema decides what they mean."""

    frame: pd.DataFrame
    name: str = "the table"
    decimal: str | None = None
    """The decimal mark of numbers written as text, if the user has named it."""
    shown: str | None = None
    """The mark that the columns in use show, for a column whose own cells do not."""
    trained: str | None = None
    """The mark that the training table showed."""
    usual: str | None = "."
    """The mark that goes with the file's layout. None means that a cell such as 1.234 is in doubt."""
    unit: str = "row"
    """What the frame's index counts, for messages."""
    max_levels: int = 500
    """A column that is fitted to it keeps this many of its most frequent categories."""
    named: bool = True
    """False for a bare matrix, and for a DataFrame of numbers whose columns have only numbers as names."""
    stated: dict[str, str] = field(default_factory=dict)
    """The columns that the user or the file says are "numeric", "categorical", "text" or an "index"."""
    date_order: str = ""
    """"day-first", "month-first" or "year-first", if the user has said which."""
    layout: dict[str, Any] = field(default_factory=dict)
    """What was found out about the file. See `ReadOptions.trained`."""
    parsed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """The columns that were last parsed as numbers."""

    @cached_property
    def column_names(self) -> list[Any]:
        return self.frame.columns.tolist()

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Table":
        return cls(
            pd.DataFrame(matrix, columns=cls.positions(matrix.shape[1])).infer_objects(), "X", named=False
        )

    @staticmethod
    def positions(width: int) -> list[str]:
        """What the columns of a bare matrix are called."""
        return [f"x{i}" for i in range(width)]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "Table":
        return replace(self, frame=self.frame.iloc[rows])

    @property
    def is_sparse(self) -> bool:
        kinds = self.frame.dtypes
        only_sparse = all(isinstance(kind, pd.SparseDtype) and kind.fill_value == 0 for kind in kinds)
        return bool(len(kinds)) and only_sparse and not self.stated

    @property
    def is_matrix(self) -> bool:
        """Whether it has no names and only numbers, of which nothing is stated."""
        return not self.named and not self.stated and all(k.kind in "biuf" for k in self.frame.dtypes)

    def sparse_values(self) -> sparse.csr_array:
        return sparse.csr_array(self.frame.sparse.to_coo())

    def place(self, position: int) -> str:
        return f"{self.name}, {self.unit} {self.frame.index[position]}"


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path | Embedded]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> "ImageFiles":
        return ImageFiles([self.paths[i] for i in np.arange(len(self))[rows]])


@dataclass(frozen=True)
class DatasetItems:
    """Rows of a map-style torch Dataset, fetched only when a batch needs them."""

    dataset: Any
    indices: np.ndarray
    scale: Scale | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> "DatasetItems":
        return replace(self, indices=self.indices[rows])

    def item(self, position: int) -> Any:
        item = self.dataset[int(self.indices[position])]
        return item[0] if isinstance(item, tuple | list) else item

    def input(self, position: int) -> np.ndarray:
        if isinstance(x := self.item(position), Image.Image):
            x = as_shown(x, self.scale)
        return np.asarray(on_host(x))


Inputs: TypeAlias = Table | ImageFiles | DatasetItems | np.ndarray | sparse.csr_array


def on_host(value: Any) -> Any:
    """A tensor of any device as an array, and so each of a list of tensors. Anything else stays as it is."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return list(map(on_host, value))
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()


def count(inputs: Inputs) -> int:
    return inputs.shape[0] if isinstance(inputs, sparse.csr_array) else len(inputs)


def holds_images(inputs: Inputs) -> bool:
    if isinstance(inputs, DatasetItems):
        return inputs.input(0).ndim > 1
    return isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim > 2)


def column_names(inputs: Inputs) -> tuple[str, ...]:
    """Those of a table or a matrix. Images have none."""
    if isinstance(inputs, Table):
        return tuple(inputs.frame)
    is_matrix = isinstance(inputs, np.ndarray | sparse.csr_array) and inputs.ndim == 2
    return tuple(Table.positions(inputs.shape[1])) if is_matrix else ()  # type: ignore[union-attr]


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
    layout: dict[str, Any] = field(default_factory=dict)
    """What was found out about the file. See `ReadOptions.trained`."""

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
class ReadOptions:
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
    categorical: tuple[str, ...] = ()
    """A target among these holds classes, even if they look like tags or measurements."""
    sheet: str | None = None
    no_header: bool = False
    header: bool = False
    """There is a header, even if it looks like data, and even if the columns match by position."""
    encoding: str | None = None
    image_folder: Path | None = None
    inputs: tuple[str, ...] = ()
    """All of a trained model's columns in their order, for files that have no names."""
    classes: tuple[str, ...] = ()
    """A trained model's."""
    trained: dict[str, Any] = field(default_factory=dict)
    """The training file's layout, with what applied of: "sheet", "sheet_named", "header", "target",
    "no_header", "encoding", "image_column", "image_folder" and "first_index"."""

    @property
    def for_training(self) -> bool:
        return not (self.expected or self.images)

    @property
    def sought(self) -> tuple[str, ...]:
        """The names that the header should have."""
        column = self.trained.get("image_column")
        return *self.target, *self.expected, *([column] if column else [])
