"""Reads Label Studio's JSON export as a table, with a row for each task or for each annotation."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import multimode
from typing import Any

import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.tables.cells import as_text, name_key, well_formed
from pyro_vbc.data.tags import UNKNOWN_TAGS
from pyro_vbc.errors import warn

Record = dict[str, Any]
Answers = dict[str, tuple[Any, ...] | None]
"""The values that were given for each question. None stands for a tie between annotators."""
_RATER = "completed_by"


def is_export(records: list[Record]) -> bool:
    return bool(records) and all(
        isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)
        for record in records
    )


def with_choices_as_text(record: Record) -> Record:
    """The short export writes one choice as it is, and several as {"choices": [...]}, like the CSV export."""
    return {
        name: json.dumps(cell) if isinstance(cell, dict) and list(cell) == ["choices"] else cell
        for name, cell in record.items()
    }


def export_table(tasks: list[Record], path: Path, options: ReadOptions) -> Table:
    """Each task's data, and a column for each question. If the raters are wanted, each gets a row."""
    wants_raters = options.labelled and name_key(options.extras.get("rater", "")) == _RATER
    try:
        if wants_raters:
            rows = [row for task in tasks for row in _rows_of_raters(task)]
        else:
            rows = [(task["data"], _agreed_answers(_annotations(task))) for task in tasks]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its annotations are not as Label Studio writes them ({error!r})") from error
    questions = list(dict.fromkeys(name for _, answers in rows for name in answers))
    targets = [name for name in questions if name_key(name) in map(name_key, options.target)]
    if wants_raters and targets:  # a rater's other answers would keep an item's rows apart
        questions = targets
    tied = sum(any(answers.get(name, ()) is None for name in targets) for _, answers in rows)
    if tied:
        warn(f"{path}: the annotators of {tied} tasks are evenly split, so those tasks have no label")
    have_lists = {name for _, answers in rows for name, values in answers.items() if len(values or ()) > 1}

    def cell(question: str, values: tuple[Any, ...] | None) -> object:
        if question in have_lists:
            return UNKNOWN_TAGS if values is None else list(values)
        return values[0] if values else None

    records = [data | {name: cell(name, answers.get(name)) for name in questions} for data, answers in rows]
    frame = pd.json_normalize(list(map(well_formed, records)))
    return Table(frame.set_axis(range(1, len(frame) + 1)), unit="answer" if wants_raters else "record")


def _annotations(task: Record) -> list[Record]:
    return [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]


def _rows_of_raters(task: Record) -> list[tuple[Record, Answers]]:
    """A task that nobody has answered keeps one row, without a label."""
    rows = []
    for annotation in _annotations(task):
        rater = annotation[_RATER]
        rater = rater["id"] if isinstance(rater, dict) else rater  # some versions write the whole user
        rows.append((task["data"] | {_RATER: as_text(rater)}, _agreed_answers([annotation])))
    return rows or [(task["data"] | {_RATER: ""}, {})]


def _agreed_answers(annotations: list[Record]) -> Answers:
    """What most annotators gave. A ground truth wins."""
    counted = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    votes = defaultdict(list)
    for annotation in counted:
        for result in annotation["result"]:
            values = _values(result.get("value", {}))
            if values is not None:
                votes[result["from_name"]].append(tuple(sorted(values)))
    winners = {question: multimode(values) for question, values in votes.items()}
    return {question: best[0] if len(best) == 1 else None for question, best in winners.items()}


def _values(answer: Record) -> list[Any] | None:
    """The classes or the number in an answer. None for any other kind, such as a box in a picture."""
    if "taxonomy" in answer:
        return [" > ".join(path) for path in answer["taxonomy"]]
    numbers = [answer[kind] for kind in ("rating", "number") if kind in answer]
    return numbers or answer.get("choices")
