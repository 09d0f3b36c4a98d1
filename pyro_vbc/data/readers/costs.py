"""Reads a table of what each mistake costs."""

import re
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.tables import read_table
from pyro_vbc.data.tables.cells import category_text, name_key
from pyro_vbc.data.tables.numbers import parse_numbers, with_shown_mark
from pyro_vbc.errors import InputError, listing

_LAYOUT = "its first column names the true class, and each further column is headed by an answer"


def read_costs(path: Path, classes: list[str], decimal: str | None) -> np.ndarray:
    """Returns the costs as a matrix [true class, answer].

    The file holds that matrix, or lists its entries in three columns: true class, answer and cost.
    A right answer that the file leaves out costs 0.
    """
    table = read_table([path], ReadOptions(decimal=decimal, header=True))
    table = with_shown_mark(table, table.frame)
    exact_indices = {category_text(name): i for i, name in enumerate(classes)}
    loose_indices = {name_key(name): i for name, i in exact_indices.items()}

    def class_index(name: object) -> int | None:
        text = category_text(name)
        return exact_indices.get(text, loose_indices.get(name_key(text)))

    # A column of text holds no costs, even if it is headed "true" and that is a class.
    answer_columns = [
        column
        for column in table.frame
        if class_index(column) is not None and not parse_numbers(table, column)[1].all()
    ]
    truth_column, *other_columns = [column for column in table.frame if column not in answer_columns] or [""]
    is_matrix = bool(answer_columns)
    if not truth_column or (not is_matrix and len(other_columns) < 2):
        raise InputError(f"{path} does not fit the classes {listing(classes)}: {_LAYOUT}")
    if _names_answers(truth_column):
        raise InputError(f"{path} starts with {truth_column!r}, and the true class must come first")

    costs = np.full((len(classes), len(classes)), np.nan)
    cost_columns = answer_columns if is_matrix else [other_columns[1]]
    for column in cost_columns:
        values, is_text = parse_numbers(table, column)
        answers = [column] * len(table) if is_matrix else table.frame[other_columns[0]]
        for row, pair in enumerate(zip(table.frame[truth_column], answers, strict=True)):
            unknown = [name for name in pair if class_index(name) is None]
            if unknown:
                raise InputError(
                    f"{path} names {listing(unknown)}, and the classes are {listing(classes)}: {_LAYOUT}"
                )
            entry = tuple(map(class_index, pair))
            if is_text[row] or np.isinf(values[row]) or not np.isnan(costs[entry]):
                raise InputError(
                    f"{table.place(row)}: the cost of {listing(pair)} must be one finite number, given once"
                )
            costs[entry] = values[row]
    np.fill_diagonal(costs, np.nan_to_num(costs.diagonal()))
    _check_complete(path, costs, classes)
    return costs


def _names_answers(heading: str) -> bool:
    """Whether a heading is like "predicted". One like "predicted / true" names both axes, and is not."""
    starts_with_answer = re.match("predict|answer", heading, re.IGNORECASE)
    return bool(starts_with_answer) and not re.search("true|actual", heading, re.IGNORECASE)


def _check_complete(path: Path, costs: np.ndarray, classes: list[str]) -> None:
    missing = np.argwhere(np.isnan(costs))
    if len(missing):
        truth, answer = missing[0]
        raise InputError(
            f"{path} has no cost for answering {classes[answer]!r} when the truth is {classes[truth]!r}: "
            + _LAYOUT
        )
