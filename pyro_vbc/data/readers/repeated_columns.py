"""Tells apart the columns of one name. An issue tracker repeats a column for each label or comment."""

from collections import Counter
from itertools import count
from pathlib import Path

import pandas as pd

from pyro_vbc.data.examples import ReadOptions, Table
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError, listing


def numbered(path: Path, names: list[str], options: ReadOptions) -> list[str]:
    """The names as pandas gives them: Labels, Labels.1, Labels.2. A column that must be one is refused."""
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if not repeated:
        return names
    trained = set(map(name_key, options.inputs))
    trained_as_one = [name for name in options.expected if name_key(f"{name}.1") not in trained]
    targets = options.target if options.labelled else ()
    needed_as_one = set(map(name_key, (*targets, *options.extras.values(), *options.keep, *trained_as_one)))
    unclear = [name for name in repeated if name_key(name) in needed_as_one]
    if unclear:
        raise InputError(f"{path} has more than one column named {listing(unclear)}: rename all but one")
    in_file = set(names)
    distinct: dict[str, None] = {}
    for name in names:
        numbered_names = (f"{name}.{number}" for number in count(1))
        free_names = (other for other in numbered_names if other not in in_file and other not in distinct)
        distinct[next(free_names) if name in distinct else name] = None
    return list(distinct)


def table_of(frame: pd.DataFrame, repeats: dict[str, str], options: ReadOptions) -> Table:
    """An export has only as many repeats as its rows need. Any further ones of training are empty."""
    of_training = options.training_layout.get("repeats", {})
    absent = {repeat: "" for repeat, name in of_training.items() if name in frame and repeat not in frame}
    return Table(frame.assign(**absent) if absent else frame, layout={"repeats": repeats} if repeats else {})
