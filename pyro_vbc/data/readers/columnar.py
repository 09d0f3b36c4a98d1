"""Reads the binary formats with typed columns: Parquet, Feather, ORC, Stata, SAS and SPSS."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers.compression import format_suffix
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError, listing

SUFFIXES = {".parquet": "Parquet", ".pq": "Parquet", ".feather": "Feather", ".arrow": "Arrow", ".orc": "ORC"}
STATISTICS_FORMATS = {".dta": "Stata", ".sas7bdat": "SAS", ".xpt": "SAS", ".sav": "SPSS", ".zsav": "SPSS"}
_READERS = {"Stata": pd.read_stata, "SAS": pd.read_sas, "SPSS": pd.read_spss}


def arrow_tables(path: Path, options: ReadOptions, cells_per_piece: int) -> Iterator[Table]:
    """The table in pieces of about this many cells. `path` is a file, or a folder of Parquet files."""
    format_name = SUFFIXES.get(format_suffix(path), "Parquet")
    try:
        schema, batches = _open(path, format_name, cells_per_piece)
        duplicates = [name for name, count in Counter(schema.names).items() if count > 1]
        if duplicates:
            raise InputError(f"{path} has more than one column named {listing(duplicates)}: rename them")
        saved_index = (schema.pandas_metadata or {}).get("index_columns", ())
        index_columns = [name for name in saved_index if name in schema.names]
        class_names = _class_names(schema, options)
        start = 0
        for batch in batches:
            # Beside a null, an integer would otherwise become a float, and a long ID would lose digits.
            frame = batch.to_pandas(ignore_metadata=True, types_mapper=_nullable_integers(batch).get)
            frame = frame.drop(columns="__index_level_0__", errors="ignore")
            for column, names in class_names.items():
                frame[column] = [_named(cell, names) for cell in frame[column]]
            frame.index = pd.RangeIndex(start, start + len(frame))
            start += len(frame)
            yield Table(frame, stated={name: "index" for name in index_columns if name in frame})
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a readable {format_name} file ({error})") from error


def _open(path: Path, format_name: str, cells: int) -> tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]:
    if format_name == "Parquet" and path.is_file():
        from pyarrow import parquet

        file = parquet.ParquetFile(path)
        return file.schema_arrow, file.iter_batches(cells // max(1, len(file.schema_arrow)) + 1)
    from pyarrow import dataset

    # Spark moves the columns that it partitions by into folder names such as label=spam.
    parts = dataset.dataset(path, format=format_name.lower(), partitioning="hive" if path.is_dir() else None)
    return parts.schema, parts.to_batches(batch_size=cells // max(1, len(parts.schema)) + 1)


def _nullable_integers(batch: pyarrow.RecordBatch) -> dict[pyarrow.DataType, Any]:
    nullable = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
    with_nulls = {column.type for column in batch.columns if column.null_count}
    return {kind: dtype for kind, dtype in nullable.items() if kind in with_nulls}


def _class_names(schema: pyarrow.Schema, options: ReadOptions) -> dict[str, dict[int, str]]:
    """For each label column of a Hugging Face data set, the class that each number stands for.

    A model that was trained on the bare numbers goes on getting them.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    declared = metadata.get("info", {}).get("features", {})
    targets = set(map(name_key, options.target))
    names = {}
    for column, feature in declared.items():
        if isinstance(feature, dict) and name_key(column) in targets and column in schema.names:
            classes = feature.get("feature", feature).get("names")  # a list of labels nests its feature
            if classes and not (options.classes and set(classes).isdisjoint(options.classes)):
                names[column] = dict(enumerate(classes))
    return names


def _named(cell: Any, names: dict[int, str]) -> Any:
    """Hugging Face writes -1 for no label. That number has no name, and so becomes an empty cell."""
    return [names.get(number) for number in cell] if isinstance(cell, np.ndarray) else names.get(cell)


def statistics_table(path: Path) -> Table:
    format_name = STATISTICS_FORMATS[format_suffix(path)]
    try:
        return Table(_READERS[format_name](path))
    except ImportError as error:
        raise InputError(
            f"{path} is in {format_name}'s format, which needs: pip install pyreadstat"
        ) from error
    except Exception as error:  # these readers raise many kinds for a damaged file
        raise InputError(f"{path} is not a readable {format_name} file ({error})") from error
