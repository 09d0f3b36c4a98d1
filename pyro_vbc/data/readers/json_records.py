"""Reads JSON Lines, and a JSON list of records."""

import json
import re
from pathlib import Path

import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers.delimited import open_text
from pyro_vbc.data.tables.cells import well_formed
from pyro_vbc.errors import InputError


def json_table(path: Path, reading: ReadOptions) -> Table:
    """A key that a record lacks is an empty cell. A nested object's keys become columns such as "a.b"."""
    with open_text(path, reading) as file:
        text = file.read()
    records, number = {}, 0
    try:
        if text.lstrip().startswith("["):
            records = dict(enumerate(json.loads(text), 1))
        else:
            for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
                if line.strip():
                    records[number] = json.loads(line)
        if not all(isinstance(record, dict) for record in records.values()):
            raise ValueError("each record must be an object, with the columns as its keys")
        if len(records) == 1 and _holds_columns(only := next(iter(records.values()))):
            return Table(pd.DataFrame(well_formed(only)), unit="record")
        frame = pd.json_normalize(list(map(well_formed, records.values())))
    except (ValueError, RecursionError, OverflowError) as error:
        raise InputError(
            f"{path}{f', line {number},' * bool(number)} is not a table in JSON: {error}"
        ) from error
    return Table(frame.set_axis(list(records)), unit="record")


def _holds_columns(record: dict[str, object]) -> bool:
    """pandas' own layout: for each column, its cells by their rows' numbers."""
    return bool(record) and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in record.values())
