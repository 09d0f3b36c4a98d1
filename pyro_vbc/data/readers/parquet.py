"""Reads Parquet."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from pyro_vbc.errors import InputError


def parquet_frames(path: Path, cells: int) -> Iterator[pd.DataFrame]:
    """The table in pieces of about this many cells."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            start = 0
            for batch in file.iter_batches(max(1, cells // max(1, len(file.schema_arrow)))):
                frame = batch.to_pandas(ignore_metadata=True).drop(
                    columns="__index_level_0__", errors="ignore"
                )
                yield frame.set_axis(range(start, start + len(frame)))
                start += len(frame)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error})") from error
