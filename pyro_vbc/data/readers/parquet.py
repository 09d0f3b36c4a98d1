"""Reads Parquet."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow

from pyro_vbc.data.examples import Table
from pyro_vbc.errors import InputError, listing


def parquet_tables(path: Path, cells: int) -> Iterator[Table]:
    """The table in pieces of about this many cells."""
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            schema, start = file.schema_arrow, 0
            if twice := [name for name, times in Counter(schema.names).items() if times > 1]:
                raise InputError(f"{path} has more than one column named {listing(twice)}: rename them")
            index = [
                name
                for name in (schema.pandas_metadata or {}).get("index_columns", ())
                if name in schema.names
            ]
            classes = _class_names(schema)
            for batch in file.iter_batches(cells // max(1, len(schema)) + 1):
                frame = batch.to_pandas(ignore_metadata=True).drop(
                    columns="__index_level_0__", errors="ignore"
                )
                frame = frame.assign(**{name: frame[name].map(own) for name, own in classes.items()})
                frame.index = pd.RangeIndex(start, start := start + len(frame))
                yield Table(frame, stated={name: "index" for name in index if name in frame})
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error})") from error


def _class_names(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """What the numbers stand for, in a set of images from Hugging Face. There, -1 is no label."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = {
        n: own for n, own in about.get("info", {}).get("features", {}).items() if isinstance(own, dict)
    }
    if not any(own.get("_type") == "Image" for own in features.values()):
        return {}
    return {
        n: dict(enumerate(own["names"]))
        for n, own in features.items()
        if "names" in own and n in schema.names
    }
