"""Finds the tables in a folder or an archive: train.csv beside test.csv, or the parts of one table."""

import re
from pathlib import Path

from pyro_vbc.data.images import decode
from pyro_vbc.data.readers import columnar, workbooks
from pyro_vbc.data.readers.compression import format_suffix
from pyro_vbc.data.readers.folders import file_names, with_suffix
from pyro_vbc.data.readers.image_lists import part_in_name
from pyro_vbc.data.readers.json_records import JSON_SUFFIXES
from pyro_vbc.errors import InputError, listing

_SUFFIXES = {".csv", ".tsv", *JSON_SUFFIXES, *workbooks.SUFFIXES, *columnar.SUFFIXES}
_SHARD = re.compile(r"(^|/)(part|round|batch)[-._ ]?\d+|-\d+-of-\d+\.", re.IGNORECASE)
"""How Spark, Dask and Hugging Face name the parts of a table, and people their rounds of labelling."""


def table_names(folder: Path) -> list[str]:
    """The tables below the folder. There are none if it holds images, or is mostly files of other kinds."""
    names = [name for name in file_names(folder) if not Path(name).name.startswith("_")]
    tables = [name for name in names if format_suffix(Path(name)) in _SUFFIXES]
    others = len(names) - len(tables)
    return [] if others > len(tables) + 3 or with_suffix(names, decode.SUFFIXES) else tables


def table_files(folder: Path, names: list[str], part: str) -> list[Path]:
    """The files of the "train" or the "test" table, among the `table_names`.

    Parquet files in folders such as label=spam are given as `folder` itself, which pyarrow reads.
    """
    if any("=" in Path(name).parent.name for name in names):
        return [folder] if part == "train" else []
    parts = [part_in_name(Path(name).name) or part_in_name(name) for name in names]
    if len(names) == 1 or not {"train", "test"}.intersection(parts):
        parts = ["train"] * len(names)
    chosen = [name for name, its_part in zip(names, parts, strict=True) if its_part == part]
    if len(chosen) > 1 and not all(map(_SHARD.search, chosen)):
        raise InputError(
            f"{folder} holds several tables ({listing(chosen, 5)}): name one file, "
            "or call the parts of one table part1.csv, part2.csv and so on"
        )
    return [folder / name for name in chosen]
