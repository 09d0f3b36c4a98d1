"""Reads a table of what each mistake costs."""

from pathlib import Path

import numpy as np

from pyro_vbc.data.cells import category_text, parse_numbers
from pyro_vbc.data.examples import Reading
from pyro_vbc.data.readers.tables import read_table
from pyro_vbc.errors import InputError, listing

_LAYOUT = "its first column names the true class, and each further column is headed by an answer"


def read_costs(path: Path, classes: list[str], decimal: str | None) -> np.ndarray:
    """[true class, answer]. A table of the three columns true, predicted and cost serves too.

    A right answer that the table leaves out costs 0.
    """
    table = read_table(path, Reading(decimal=decimal))
    first, *others = table.frame
    place = {category_text(name): i for i, name in enumerate(classes)}
    is_list = len(others) == 2 and not any(category_text(name) in place for name in others)
    if "predict" in first.casefold() and "true" not in first.casefold() and "actual" not in first.casefold():
        raise InputError(f"{path} starts with {first!r}, and the true class must come first")
    costs = np.full((len(classes), len(classes)), np.nan)
    for column in others[-1:] if is_list else others:
        values, is_text = parse_numbers(table, column)
        answers = table.frame[others[0]] if is_list else [column] * len(table)
        for row, pair in enumerate(zip(table.frame[first], answers, strict=True)):
            if unknown := [name for name in pair if category_text(name) not in place]:
                raise InputError(
                    f"{path} names {listing(unknown)}, and the classes are {listing(classes)}: {_LAYOUT}"
                )
            cell = tuple(place[category_text(name)] for name in pair)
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
