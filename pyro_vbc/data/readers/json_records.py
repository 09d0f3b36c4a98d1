"""Reads JSON Lines, a JSON list of records, and Label Studio's export."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import multimode
from typing import Any

import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.data.readers.text_files import open_text
from pyro_vbc.data.tables.cells import well_formed
from pyro_vbc.data.tags import UNKNOWN_TAGS
from pyro_vbc.errors import InputError, warn

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Long integers stay text. Beside a null, pandas would round them to floats, and they are often IDs.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 16 else digits)


def json_table(path: Path, encoding: str, keeps_malformed: bool = False) -> Table:
    """A key that a record lacks is an empty cell. A nested object's keys become columns such as "a.b"."""
    with open_text(path, encoding) as file:
        text = file.read()
    records = {}  # by their line, or their position in a list, counted from 1
    malformed = {}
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
        if all(map(_is_label_studio_task, objects)):
            objects = _label_studio_rows(objects, path)
        frame = pd.json_normalize(list(map(well_formed, objects)))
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


def _is_label_studio_task(record: dict[str, object]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _label_studio_rows(tasks: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Each task's data, and a column for each question. If any answer has several choices, all are lists."""
    try:
        answers = [_agreed_answers(task["annotations"]) for task in tasks]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its annotations are not as Label Studio writes them ({error!r})") from error
    tied = sum(None in by_question.values() for by_question in answers)
    if tied:
        warn(f"{path}: the annotators of {tied} tasks are evenly split, so those tasks have no label")
    tag_questions = {name for row in answers for name, choices in row.items() if len(choices or ()) > 1}
    questions = dict.fromkeys(name for row in answers for name in row)

    def cell(question: str, choices: tuple[str, ...] | None) -> object:
        if question in tag_questions:
            return UNKNOWN_TAGS if choices is None else list(choices)
        return choices[0] if choices else None

    return [
        task["data"] | {question: cell(question, row.get(question)) for question in questions}
        for task, row in zip(tasks, answers, strict=True)
    ]


def _agreed_answers(annotations: list[dict[str, Any]]) -> dict[str, tuple[str, ...] | None]:
    """For each question, the choices that most annotators made, or None for a tie. A ground truth wins."""
    counted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    counted = [annotation for annotation in counted if annotation.get("ground_truth")] or counted
    votes: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for annotation in counted:
        for result in annotation["result"]:
            if "choices" in result.get("value", {}):
                votes[result["from_name"]].append(tuple(sorted(result["value"]["choices"])))
    winners = {question: multimode(choices) for question, choices in votes.items()}
    return {question: best[0] if len(best) == 1 else None for question, best in winners.items()}
