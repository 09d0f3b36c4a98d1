"""Reads JSON Lines, and a JSON list of records."""

import json
import re
from pathlib import Path

import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers.delimited import open_text
from pyro_vbc.data.tables.cells import well_formed
from pyro_vbc.errors import InputError


def json_table(path: Path, options: ReadOptions) -> Table:
    """A key that a record lacks is an empty cell. A nested object's keys become columns such as "a.b"."""
    with open_text(path, options) as file:
        text = file.read()
    records = {}  # by their line, or their position in a list, counted from 1
    line_number = 0
    try:
        if text.lstrip().startswith("["):
            records = dict(enumerate(json.loads(text), 1))
        else:
            for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
                if line.strip():
                    records[line_number] = json.loads(line)
        objects = list(records.values())
        if not all(isinstance(record, dict) for record in objects):
            raise ValueError("each record must be an object, with the columns as its keys")
        if len(objects) == 1 and _holds_columns(objects[0]):
            return Table(pd.DataFrame(well_formed(objects[0])), unit="record")
        frame = pd.json_normalize(list(map(well_formed, objects)))
    except (ValueError, RecursionError, OverflowError) as error:
        place = f"{path}, line {line_number}," if line_number else path
        raise InputError(f"{place} is not a table in JSON: {error}") from error
    return Table(frame.set_axis(list(records)), unit="record")


def _holds_columns(record: dict[str, object]) -> bool:
    """Whether the record is a whole table in pandas' default layout: {column: {row number: cell}}."""
    return bool(record) and all(
        isinstance(column, dict) and all(map(str.isdigit, column)) for column in record.values()
    )
