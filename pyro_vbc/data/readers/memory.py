"""Reads what the estimator is handed: arrays, DataFrames, sparse matrices, paths and torch Datasets."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image
from scipy import sparse

from pyro_vbc.data.examples import (
    UNKNOWN,
    DatasetItems,
    Examples,
    FileLayout,
    ImageFiles,
    Inputs,
    Table,
    count,
    tensors_to_numpy,
)
from pyro_vbc.data.images.decode import SUFFIXES
from pyro_vbc.data.labels import are_yes_no, label_matrix, stated_order, without_error_cells
from pyro_vbc.data.rounds import unescaped
from pyro_vbc.data.tables.cells import LISTS, as_text, well_formed
from pyro_vbc.data.tags import are_classes, with_tags
from pyro_vbc.errors import InputError, listing, warn


def as_inputs(x: Any, text: str = "") -> Inputs:
    """Converts the X of `fit` or `predict` to one of the types of `Inputs`.

    `text` is the column's name, if the model was trained on one text column alone.
    A flat list is then read as that column.
    """
    if isinstance(x, ImageFiles):
        return x
    x = tensors_to_numpy(x)
    if isinstance(x, torch.utils.data.IterableDataset | torch.utils.data.DataLoader):
        raise InputError("X must be a map-style Dataset, with __len__ and __getitem__: pass loader.dataset")
    if isinstance(x, torch.utils.data.Dataset):
        return _dataset_items(x)
    if isinstance(x, str) and text:
        raise InputError("X is one text: pass a list of texts")
    if isinstance(x, str | os.PathLike):
        raise InputError(
            f"X is one path, {str(x)!r}: pass a list of image files, or read the table with pandas"
        )
    x = _as_pandas(x)
    if isinstance(x, pd.DataFrame):
        return _table(x)
    if _is_column(x) and not isinstance(x, np.ndarray | pd.Series):
        x = np.asarray(x)
    if isinstance(x, list | tuple) or _is_column(x):
        return _from_sequence(x, text)
    return _from_array(x)


def _from_sequence(rows: Any, text_column: str) -> Inputs:
    """Reads a list or a flat array of image paths, texts, dicts, images or rows of cells."""
    first: Any = next(iter(rows), None)
    if not text_column and _names_image(first) and (os.path.exists(first) or all(map(_names_image, rows))):
        return _image_files(rows)
    if pd.api.types.is_scalar(first) and (text_column or any(map(_is_text, rows))):
        name = text_column or getattr(rows, "name", None) or "text"
        return _table(pd.DataFrame({name: list(map(well_formed, rows))}))
    if isinstance(first, Mapping):
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError("the first row of X is a dict, and some other row is not")
        return _table(pd.DataFrame(list(map(well_formed, rows))))
    if isinstance(first, list | tuple) and any(isinstance(cell, str) for row in rows for cell in row):
        rows = np.array(rows, dtype=object)
    if isinstance(first, Image.Image):
        return _dataset_items(list(rows))
    if np.ndim(first) > 1 and len({np.shape(image) for image in rows}) > 1:  # images of several sizes
        return _dataset_items(list(rows))
    return _from_array(rows)


def _from_array(x: Any) -> Inputs:
    """Reads a dense or sparse array. A matrix that holds more than numbers becomes a table."""
    is_array = isinstance(x, np.ndarray) and type(x) is not np.matrix
    if is_array and x.ndim > 1 and x.size and x.dtype.kind in "iuf":
        return np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else x
    if is_array and x.ndim == 2 and x.size and x.dtype.kind in "OUS" and any(map(_is_non_numeric, x.flat)):
        return Table.of_matrix(x)
    from sklearn.utils import check_array

    dtypes = [np.float64, np.float32, np.uint8]
    checked = check_array(x, accept_sparse="csr", allow_nd=True, ensure_all_finite=False, dtype=dtypes)
    return sparse.csr_array(checked) if sparse.issparse(checked) else checked


def _is_column(x: Any) -> bool:
    """Whether `x` is a flat array of NumPy, pandas, pyarrow or polars."""
    if sparse.issparse(x):
        return False
    return getattr(x, "ndim", 0) == 1 or isinstance(x, pa.Array | pa.ChunkedArray) or hasattr(x, "to_arrow")


def _is_text(cell: object) -> bool:
    """Whether a cell is a string that is no number."""
    return isinstance(cell, str) and not re.fullmatch(r"[-+\d.,eE]*", cell.strip())


def _names_image(cell: object) -> bool:
    return isinstance(cell, str | os.PathLike) and Path(cell).suffix.lower() in SUFFIXES


def _is_non_numeric(cell: object) -> bool:
    return isinstance(cell, str | bytes | date | timedelta | pd.Interval) or cell is pd.NA


def _as_pandas(x: Any) -> Any:
    """Converts a table of another library, a record array or a dict to a DataFrame.

    A dict holds columns, or the cells of one row. Anything that is no table is returned as it is.
    """
    if isinstance(x, Mapping) and not sparse.issparse(x):
        is_one_row = all(map(pd.api.types.is_scalar, x.values()))
        try:
            return pd.DataFrame([x] if is_one_row else dict(x))
        except ValueError as error:
            raise InputError(f"the dict is no table of columns: {error}") from error
    if isinstance(x, pd.DataFrame):
        return x
    if isinstance(x, np.ndarray):
        return pd.DataFrame(x) if x.dtype.names else x
    names = getattr(x, "column_names", None)
    if isinstance(names, list):
        _check_distinct(names)
    frame = narwhals.from_native(pa.table(x) if isinstance(x, pa.RecordBatch) else x, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    return frame.to_pandas() if isinstance(frame, narwhals.DataFrame) else x


def _image_files(paths: Collection[Any]) -> ImageFiles:
    for row, path in enumerate(paths):
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"X lists image files, and row {row} holds {path!r}: give its path, or drop the row"
            )
    return ImageFiles([Path(path) for path in paths])


def _dataset_items(dataset: Any) -> DatasetItems:
    if not len(dataset):
        raise InputError("the Dataset is empty")
    return DatasetItems(dataset, np.arange(len(dataset)))


def _table(frame: pd.DataFrame) -> Table:
    if not len(frame):
        raise InputError("the DataFrame has no rows")
    columns = frame.columns.tolist()
    is_bare_matrix = all(isinstance(column, int) for column in columns) and all(
        dtype.kind in "biuf" for dtype in frame.dtypes
    )
    names = list(map(str, columns))
    _check_distinct(names)
    if not all(type(column) is str for column in columns):
        frame = frame.set_axis(names, axis=1)
    return unescaped(Table(frame, "the DataFrame", named=not is_bare_matrix))


def _check_distinct(names: list[str]) -> None:
    duplicates = [name for name, times in Counter(names).items() if times > 1]
    if duplicates:
        raise InputError(f"the DataFrame has more than one column named {listing(duplicates)}: rename them")


def as_examples(
    x: Any,
    y: Any,
    name: str = "the data",
    classes: Collection[str] = (),
    text: str = "",
    may_lack_labels: bool = False,
) -> Examples:
    """Pairs inputs with their labels. A Dataset of (input, label) pairs needs no `y`.

    `classes` are those of a trained model, if there is one. `text` is as in `as_inputs`.
    """
    inputs = as_inputs(x, text)
    if y is None and isinstance(x, torch.utils.data.Dataset):
        y = _dataset_labels(x)
    if y is None and may_lack_labels:
        return Examples(inputs, name=name)
    if y is None:
        raise InputError("VBClassifier requires y to be passed, but the target y is None")
    y = _as_pandas(tensors_to_numpy(y))
    cells = y.iloc[:, 0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else y
    series = narwhals.from_native(cells, series_only=True, pass_through=True)
    order = stated_order(series.to_pandas() if isinstance(series, narwhals.Series) else cells)
    if _lists_tags(cells):
        cells = cells if isinstance(cells, list | tuple) else np.asarray(cells)
        examples = with_tags(Examples(inputs, name=name), cells, "|")
        if not classes and len(examples.label_names or ()) > 1 and are_classes(examples):
            warn(
                "y lists tags, so the model predicts label sets, but no row has two: for one class a row, "
                "give the classes themselves, and None for a row without a label"
            )
    else:
        labels, names = as_labels(y)
        examples = Examples(inputs, without_error_cells(labels, classes), names, name=name, label_order=order)
    num_labels = len(np.asarray(examples.labels))
    if num_labels != count(inputs):
        raise InputError(f"X and y have inconsistent numbers of samples: {count(inputs)} and {num_labels}")
    # `categorical=` can name y as it names a file's target.
    target = str(getattr(cells, "name", None) or "y")
    return replace(examples, layout=FileLayout(header=[target], target=[target]))


def _lists_tags(y: Any) -> bool:
    """Whether `y` holds a list of tags for each row.

    Lists that all have one length are a label matrix, unless they hold more than yes and no.
    """
    is_column = _is_column(y)
    if not (is_column or isinstance(y, list | tuple)):
        return False
    cells = np.asarray(y) if is_column else y
    if is_column and cells.dtype != object:
        return False
    lists = [cell for cell in cells if isinstance(cell, LISTS)]
    if not lists or any(isinstance(cell, np.ndarray) and not cell.ndim for cell in lists):
        return False
    if len(lists) < len(cells) or len(set(map(len, lists))) > 1 or isinstance(lists[0], set | frozenset):
        return True
    values = pd.Series([value for row in lists for value in row]).dropna()
    if is_column:
        return not values.isin([0, 1, UNKNOWN]).all()
    return len(lists[0]) > 1 and isinstance(lists[0][0], str) and not are_yes_no(values.unique())


def _dataset_labels(dataset: Any) -> Any:
    # torchvision's sets list their labels, which saves decoding every image.
    if hasattr(dataset, "targets") and getattr(dataset, "target_transform", True) is None:
        return dataset.targets
    if not isinstance(dataset[0], tuple | list) or len(dataset[0]) < 2:
        return None
    return np.stack([np.asarray(tensors_to_numpy(dataset[i][1])) for i in range(len(dataset))])


def as_labels(y: Any) -> tuple[np.ndarray, list[Any] | None]:
    """Returns flat labels [N] or a matrix [N, C] of 0, 1 and UNKNOWN, and any names of its columns."""
    if isinstance(y, pd.DataFrame) and y.shape[1] > 1:
        return label_matrix(Table(y, "y")), list(y.columns)
    y = tensors_to_numpy(y)
    if sparse.issparse(y):
        if not np.isin(sparse.csr_array(y).data, (0, 1)).all():
            raise InputError("a sparse y must hold only 0 and 1")
        y = y.astype(np.int8).toarray()
    labels = np.asarray(y)
    if labels.dtype == object and labels.ndim == 1 and len(labels):
        if isinstance(labels[0], LISTS):
            labels = np.array(labels.tolist())
        elif any(isinstance(label, pd.Interval) for label in labels):
            labels = np.array(list(map(as_text, labels)), dtype=object)
    if labels.dtype.kind == "U" and isinstance(y, list) and any(isinstance(label, float) for label in y):
        labels = np.array(y, dtype=object)  # NumPy would make NaN the text "nan"
    if labels.ndim == 2 and labels.shape[1] != 1:
        return _as_label_matrix(labels), None
    return _as_flat_labels(labels), None


def _as_flat_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise InputError("y holds infinity, which is no class")
    if labels.ndim == 1 and labels.dtype.kind != "c":
        return labels
    from sklearn.utils import column_or_1d

    return column_or_1d(labels, warn=True)


def _as_label_matrix(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "biuf":
        return label_matrix(Table(pd.DataFrame(labels), "y"))
    is_unknown = np.isnan(labels) | (labels == UNKNOWN)
    if not (is_unknown | (labels == 0) | (labels == 1)).all():
        raise InputError("Unknown label type: a 2-D y is multi-label, and must hold 0, 1, or NaN for unknown")
    return np.where(is_unknown, np.int8(UNKNOWN), labels == 1)
