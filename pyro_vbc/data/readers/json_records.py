"""Reads JSON Lines, a JSON list of records, and Label Studio's export."""

import json
import re
from pathlib import Path

import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.readers import label_studio
from pyro_vbc.data.readers.text_files import open_text
from pyro_vbc.data.tables.cells import well_formed
from pyro_vbc.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Long integers stay text. Beside a null, pandas would round them to floats, and they are often IDs.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 16 else digits)


def json_table(path: Path, encoding: str, options: ReadOptions) -> Table:
    """A key that a record lacks is an empty cell. A nested object's keys become columns such as "a.b"."""
    with open_text(path, encoding) as file:
        text = file.read()
    records = {}  # by their line, or their position in a list, counted from 1
    malformed = {}
    keeps_malformed = options.keeps_malformed
    line_number = 0
    try:
        if text.lstrip().startswith("["):
            records = dict(enumerate(_DECODER.decode(text), 1))
        else:
            for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
                if not line.strip():
                    continue
                record = _record_or_none(line) if keeps_malformed else _DECODER.decode(line)
                if record is None and keeps_malformed:
                    record = {}
                    malformed[line_number] = f"line {line_number} is not a JSON object"
                records[line_number] = record
            if malformed and len(malformed) == len(records):
                raise ValueError("none of its lines is a record")
        objects = list(records.values())
        if not all(isinstance(record, dict) for record in objects):
            raise ValueError("each record must be an object, with the columns as its keys")
        if len(objects) == 1 and _holds_columns(objects[0]):
            return Table(pd.DataFrame(well_formed(objects[0])), unit="record")
        if label_studio.is_export(objects):
            return label_studio.export_table(objects, path, options)
        frame = pd.json_normalize([well_formed(label_studio.with_choices_as_text(row)) for row in objects])
    except (ValueError, RecursionError, OverflowError) as error:
        place = f"{path}, line {line_number}," if line_number else path
        raise InputError(f"{place} is not a table in JSON: {error}") from error
    return Table(frame.set_axis(list(records)), unit="record", malformed=malformed)


def _record_or_none(line: str) -> dict[str, object] | None:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _holds_columns(record: dict[str, object]) -> bool:
    """Whether the record is a whole table in pandas' default layout: {column: {row number: cell}}."""
    return bool(record) and all(
        isinstance(column, dict) and all(map(str.isdigit, column)) for column in record.values()
    )
