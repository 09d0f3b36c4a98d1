"""Reads Parquet."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow

from pyro_vbc.data.examples import Table
from pyro_vbc.errors import InputError, listing


def parquet_tables(path: Path, cells_per_piece: int) -> Iterator[Table]:
    """The table in pieces of about this many cells."""
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            duplicates = [name for name, count in Counter(schema.names).items() if count > 1]
            if duplicates:
                raise InputError(f"{path} has more than one column named {listing(duplicates)}: rename them")
            saved_index = (schema.pandas_metadata or {}).get("index_columns", ())
            index_columns = [name for name in saved_index if name in schema.names]
            class_names = _class_names(schema)
            start = 0
            for batch in file.iter_batches(cells_per_piece // max(1, len(schema)) + 1):
                frame = batch.to_pandas(ignore_metadata=True)
                frame = frame.drop(columns="__index_level_0__", errors="ignore")
                for column, names in class_names.items():
                    frame[column] = frame[column].map(names)
                frame.index = pd.RangeIndex(start, start + len(frame))
                start += len(frame)
                yield Table(frame, stated={name: "index" for name in index_columns if name in frame})
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error})") from error


def _class_names(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """For each label column of a Hugging Face image data set, the class that each number stands for.

    Hugging Face writes -1 for no label. That number has no name, and so becomes an empty cell.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    declared = metadata.get("info", {}).get("features", {})
    features = {column: feature for column, feature in declared.items() if isinstance(feature, dict)}
    if not any(feature.get("_type") == "Image" for feature in features.values()):
        return {}
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if "names" in feature and column in schema.names
    }
