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
    """[true class, answer]. A table of the three columns true, predicted and cost serves too.

    A right answer that the table leaves out costs 0.
    """
    table = read_table(path, ReadOptions(decimal=decimal, header=True))
    table = with_shown_mark(table, table.frame)
    exact = {category_text(name): i for i, name in enumerate(classes)}
    loose = {name_key(name): i for name, i in exact.items()}

    def place(name: object) -> int | None:
        return exact.get(category_text(name), loose.get(name_key(category_text(name))))

    # A column of text holds no costs, even if it is headed "true" and that is a class.
    answers = [c for c in table.frame if place(c) is not None and not parse_numbers(table, c)[1].all()]
    first, *others = [column for column in table.frame if column not in answers] or [""]
    if not first or (not answers and len(others) < 2):
        raise InputError(f"{path} does not fit the classes {listing(classes)}: {_LAYOUT}")
    if re.match(r"predict|answer", first, re.IGNORECASE) and not re.search(
        "true|actual", first, re.IGNORECASE
    ):
        raise InputError(f"{path} starts with {first!r}, and the true class must come first")
    costs = np.full((len(classes), len(classes)), np.nan)
    for column in answers or others[1:2]:
        values, is_text = parse_numbers(table, column)
        given = [column] * len(table) if answers else table.frame[others[0]]
        for row, pair in enumerate(zip(table.frame[first], given, strict=True)):
            if unknown := [name for name in pair if place(name) is None]:
                raise InputError(
                    f"{path} names {listing(unknown)}, and the classes are {listing(classes)}: {_LAYOUT}"
                )
            cell = tuple(map(place, pair))
            if is_text[row] or np.isinf(values[row]) or not np.isnan(costs[cell]):
                raise InputError(
                    f"{table.place(row)}: the cost of {listing(pair)} must be one finite number, given once"
                )
            costs[cell] = values[row]
    np.fill_diagonal(costs, np.nan_to_num(costs.diagonal()))
    for true, answer in np.argwhere(np.isnan(costs))[:1]:
        raise InputError(
            f"{path} has no cost for answering {classes[answer]!r} when the truth is {classes[true]!r}: "
            + _LAYOUT
        )
    return costs
