"""Data as it was read, before any schema has been applied."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor

from pyro_vbc.data.images.decode import Embedded, Scale, as_shown
from pyro_vbc.data.metadata import Metadata

UNKNOWN = -1
"""In a 0/1 label matrix, a label that is not known for that row."""


PART_INDEX = ["part of the table", "place in the part"]
"""The levels of a table's index, if the table was read from several files."""
TRAIN_ONLY = "train_only"
"""The name of the column that marks rows which were chosen and not drawn at random."""


class FileLayout(TypedDict, total=False):
    """How a file was read. A run saves its training file's layout, so that later files are read the same way.

    Each key is present only where it applies.
    """

    header: list[str]
    """The names of all the table's columns, in order."""
    repeats: dict[str, str]
    """For each column that repeats an earlier one's name, such as Labels.1, that name."""
    no_header: bool
    """The user said that the file has no header."""
    target: list[str]
    """The label columns."""
    encoding: str
    """The text encoding that the user named."""
    detected_encoding: str
    """The text encoding that was detected, unless it is a form of Unicode."""
    fasttext: bool
    """The file is in fastText's format."""
    text_files: bool
    """Each row was a text file in a folder."""
    sheet: str
    """The workbook's sheet that was read."""
    sheet_named: bool
    """Whether the user chose that sheet."""
    first_index: int
    """Whether a LIBSVM file numbers its features from 0 or from 1."""
    image_column: str
    """The column that holds the images or their paths."""
    image_folder: str
    """The absolute path of the folder that the user named for those images."""
    test_image_folder: str | None
    """That folder for the test file. Only a run's `Origin` has this key."""


@dataclass(frozen=True)
class Table:
    """Named columns. Cells read from a text file are still text: a schema decides what they mean."""

    frame: pd.DataFrame
    name: str = "the table"
    decimal: str | None = None
    """The decimal mark of numbers written as text, if the user has named it."""
    common_decimal: str | None = None
    """The decimal mark of most numeric columns. It applies to a column whose cells do not reveal theirs."""
    format_decimal: str | None = "."
    """The decimal mark that is usual in this file format. With None, a cell such as 1.234 is ambiguous."""
    unit: str = "row"
    """What messages call an entry of the frame's index: "line" in a text file, for example."""
    max_levels: int = 500
    """A categorical column fitted to this table keeps this many of its most frequent categories."""
    named: bool = True
    """False for a bare matrix, and for a DataFrame of numbers whose columns have only numbers as names."""
    stated: dict[str, str] = field(default_factory=dict)
    """The column types that the user or the file states: "numeric", "categorical", "text" or "index".

    Two more mark a column that is not learnt from.
    A "subgroup" column only gives the subgroups, and an "answer" column describes a rater's answer.
    """
    date_order: str = ""
    """Empty, or the order that the user named: "day-first", "month-first" or "year-first"."""
    layout: FileLayout = field(default_factory=FileLayout)
    malformed: dict[int, str] | None = None
    """What is wrong with each line that the reader could not split into cells, by the frame's index."""
    parsed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """A cache of the `ParsedNumbers` of the columns that were parsed last, by column name."""

    @cached_property
    def column_names(self) -> list[Any]:
        return self.frame.columns.tolist()

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Table":
        frame = pd.DataFrame(matrix, columns=cls.positions(matrix.shape[1]))
        return cls(frame.infer_objects(), "X", named=False)

    @staticmethod
    def positions(width: int) -> list[str]:
        """The names given to the columns of a bare matrix: x0, x1 and so on."""
        return [f"x{i}" for i in range(width)]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> "Table":
        return replace(self, frame=self.frame.iloc[rows])

    @property
    def is_sparse(self) -> bool:
        """Whether every column is sparse with a fill value of 0, and no column's type is stated."""
        dtypes = self.frame.dtypes
        only_sparse = all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes)
        return len(dtypes) > 0 and only_sparse and not self.stated

    @property
    def is_matrix(self) -> bool:
        """Whether the table is a bare matrix: only numbers, with no column names and no stated types."""
        if self.named or self.stated:
            return False
        return all(dtype.kind in "biuf" for dtype in self.frame.dtypes)

    def sparse_values(self) -> sparse.csr_array:
        return sparse.csr_array(self.frame.sparse.to_coo())

    def place(self, position: int) -> str:
        """Where a row is, for a message: "data.csv, line 7", for example."""
        index = self.frame.index
        source, number = index[position] if index.names == PART_INDEX else (self.name, index[position])
        return f"{source}, {self.unit} {number}"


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
    """The values of black and white, if the items are images of more than 8 bits."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> "DatasetItems":
        return replace(self, indices=self.indices[rows])

    def item(self, position: int) -> Any:
        """One input as the dataset gives it, without its label."""
        item = self.dataset[int(self.indices[position])]
        return item[0] if isinstance(item, tuple | list) else item

    def input(self, position: int) -> np.ndarray:
        """One input as an array."""
        item = self.item(position)
        if isinstance(item, Image.Image):
            item = as_shown(item, self.scale)
        return np.asarray(tensors_to_numpy(item))


Inputs: TypeAlias = Table | ImageFiles | DatasetItems | np.ndarray | sparse.csr_array


def tensors_to_numpy(value: Any) -> Any:
    """Converts a tensor, or each tensor in a list, to a NumPy array. Anything else is returned unchanged."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return list(map(tensors_to_numpy, value))
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.bfloat16:  # NumPy has no such type
        value = value.float()
    return value.detach().cpu().numpy()


def count(inputs: Inputs) -> int:
    """The number of rows."""
    return inputs.shape[0] if isinstance(inputs, sparse.csr_array) else len(inputs)


def holds_images(inputs: Inputs) -> bool:
    if isinstance(inputs, DatasetItems):
        return inputs.input(0).ndim > 1
    return isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim > 2)


def column_names(inputs: Inputs) -> tuple[str, ...]:
    """The column names of a table or a matrix. Images have none."""
    if isinstance(inputs, Table):
        return tuple(inputs.frame)
    if isinstance(inputs, np.ndarray | sparse.csr_array) and inputs.ndim == 2:
        return tuple(Table.positions(inputs.shape[1]))
    return ()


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
    """Whether the label matrix came from lists of tags. If so, a label without a column means "no"."""
    classes_are_stated: bool = False
    """Whether classes that differ only in case are meant to differ, as those of two folders are."""
    declared_classes: np.ndarray | None = None
    """All classes, with or without rows, if the user has declared them."""
    label_order: tuple[str, ...] = ()
    """The classes from lowest to highest, if the labels' own type gives an order."""
    metadata: Metadata = field(default_factory=Metadata)
    kept: pd.DataFrame | None = None
    """The columns that `predict` copies to its output, or by which `evaluate` breaks its figures down."""
    pools: "tuple[Examples, ...]" = ()
    """Rows without labels that are learnt from too. Each part was read from one source."""
    positions: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[N], each row's position among all the rows that were read."""
    total: int = 0
    """How many rows were read, including any that were dropped since."""
    weightless: np.ndarray | None = None
    """The positions of the rows that were dropped for their weight of 0, if there were any."""
    layout: FileLayout = field(default_factory=FileLayout)

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", self.total or len(self))
        for name in ("ids", "positions"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.arange(len(self)))

    def __len__(self) -> int:
        return count(self.inputs)

    def __getitem__(self, rows: Any) -> "Examples":
        labels = None if self.labels is None else self.labels[rows]
        return replace(
            self,
            inputs=self.inputs[rows],
            labels=labels,
            ids=self.ids[rows],
            metadata=self.metadata[rows],
            kept=None if self.kept is None else self.kept.iloc[rows],
            positions=self.positions[rows],
        )

    @property
    def is_screened(self) -> bool:
        return self.metadata.labelled_position is not None

    def with_metadata(self, **fields: np.ndarray | None) -> "Examples":
        return replace(self, metadata=replace(self.metadata, **fields))


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about how to read a file."""

    target: tuple[str, ...] = ()
    tags: str | None = None
    """The separator, if the one target column lists several tags."""
    ignore: tuple[str, ...] = ()
    decimal: str | None = None
    date_order: str = ""
    expected: tuple[str, ...] = ()
    """Columns that a trained model needs. They help to find the header under title rows."""
    images: bool = False
    """Whether a trained model needs images. If so, a table must be a list of image files."""
    labelled: bool = True
    may_lack_labels: bool = False
    """Whether data without its labels is read as unlabelled, rather than refused."""
    extras: dict[str, str] = field(default_factory=dict)
    """The names of the columns of "group", "time", "weight", "rater" and "train_only". They are no inputs."""
    keep: tuple[str, ...] = ()
    """The columns that `predict` copies to its output."""
    subgroups: tuple[str, ...] = ()
    """These columns stay among the inputs even if they are ignored or are extras, but are not learnt from."""
    keeps_malformed: bool = False
    """Whether a line that is no whole row is kept and marked in `Table.malformed`, rather than refused."""
    categorical: tuple[str, ...] = ()
    """A target column named here holds classes, even if its cells look like tags or measurements."""
    sheet: str | None = None
    no_header: bool = False
    header: bool = False
    """Whether the first row is a header even if it looks like data, or if columns match by position."""
    encoding: str | None = None
    image_folder: Path | None = None
    inputs: tuple[str, ...] = ()
    """All of a trained model's columns in their order, for files that have no names."""
    classes: tuple[str, ...] = ()
    """A trained model's classes."""
    training_layout: FileLayout = field(default_factory=FileLayout)
    """The layout of a trained model's training file."""

    @property
    def for_training(self) -> bool:
        return not (self.expected or self.images)

    @property
    def header_names(self) -> tuple[str, ...]:
        """The names that the header should have."""
        names = (*self.target, *self.expected)
        image_column = self.training_layout.get("image_column")
        return (*names, image_column) if image_column else names
