"""Rows for people as a CSV file, and their labels from such a file.

Only the id and the label are read back. An id such as `kqztb-57-1203` names the work, how many labels it had
when the file was written, and the row. So a file of another work shows itself, and so does a stale one.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import ImageFiles, Inputs, ReadOptions, Table
from pyro_vbc.data.readers.tables import read_table
from pyro_vbc.data.rounds import path_from, unescaped_cell, write_round
from pyro_vbc.data.tables.cells import as_text, name_key
from pyro_vbc.errors import InputError, listing
from pyro_vbc.triage.answers import as_series, known_codes
from pyro_vbc.triage.ledger import Ledger
from pyro_vbc.triage.stored_inputs import read_inputs

ID, LABEL, SOURCE = "id", "label", "source"
ID_IN_LABEL_STUDIO = "triage_id"
"""Label Studio has an id of its own."""
NEW_CLASS = "new_class"
"""The field in which its users type a class that is not offered."""


def stamped(ledger: Ledger, ids: np.ndarray) -> list[str]:
    start = f"{ledger.settings['token']}-{ledger.num_told}"
    return [f"{start}-{row}" for row in ids]


def shown_inputs(ledger: Ledger, folder: Path, ids: np.ndarray) -> Table | ImageFiles:
    inputs: Inputs = read_inputs(ledger.database, folder)[ids]
    if isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        return Table.of_matrix(inputs)
    if not isinstance(inputs, Table | ImageFiles):
        raise InputError(f"the rows of {folder} are arrays, which no file can show to people: use Python")
    return inputs


def write_rows(
    path: Path, ledger: Ledger, folder: Path, ids: np.ndarray, answers: pd.DataFrame | None = None
) -> None:
    """A round with empty labels, or the rows with their `answers`."""
    inputs = shown_inputs(ledger, folder, ids)
    columns: dict[str, Any] = {ID: stamped(ledger, ids)}
    if isinstance(inputs, Table):
        for name, cells in inputs.frame.items():
            is_taken = name_key(name) in (ID, LABEL, SOURCE, ID_IN_LABEL_STUDIO)
            columns[f"{name} (data)" if is_taken else name] = cells.tolist()
    elif answers is None:
        columns["image"] = [path_from(path.resolve().parent, str(picture)) for picture in inputs.paths]
    else:
        columns["image"] = ledger.column("name")[ids]
    write_round(path, columns | ({LABEL: [""] * len(ids)} if answers is None else answers.to_dict("list")))


def read_cells(path: Path) -> pd.Series:
    """The file's labels, on its ids as they are written."""
    table = read_table([path], ReadOptions(header=True, target=(ID, LABEL)))
    columns = {name_key(name): cells for name, cells in table.frame.items()}
    ids = columns.get(ID_IN_LABEL_STUDIO, columns.get(ID))
    if ids is None or LABEL not in columns:
        raise InputError(f"{path} needs the columns id and label, and has {listing(table.frame)}")
    labels = [unescaped_cell(as_text(cell)) for cell in columns[LABEL]]
    if ID_IN_LABEL_STUDIO in columns and NEW_CLASS in columns:
        labels = [as_text(typed) or ticked for typed, ticked in zip(columns[NEW_CLASS], labels, strict=True)]
    return pd.Series(labels, list(map(as_text, ids)), object)


def new_labels(cells: pd.Series, ledger: Ledger, path: Path) -> pd.Series:
    """The labels on their rows' ids, without those that only repeat an answer. A wrong file is an error."""
    cells = cells[(cells.index != "") | (cells != "")]
    matches = [re.fullmatch(rf"{ledger.settings['token']}-(\d+)-(\d+)", text.lower()) for text in cells.index]
    strangers = [text for text, match in zip(cells.index, matches, strict=True) if not match]
    if strangers:
        raise InputError(f"{path} has the ids {listing(strangers, 3)}, which this work did not write")
    written_at, ids = np.array([match.groups() for match in matches if match], np.int64).reshape(-1, 2).T
    labels = as_series(cells.set_axis(ids), len(ledger.rows))
    if not len(labels):
        raise InputError(f"{path} has no label: fill in its column 'label', and save it")
    ids, written_at = labels.index.to_numpy(), pd.Series(written_at, ids).groupby(level=0).max()

    codes = known_codes(labels, ledger.classes)
    rows = ledger.rows.loc[ids]
    from_model = ledger.is_released[ids] & (rows["guess"] == codes).to_numpy()
    is_repeat = (rows["label"] == codes).to_numpy() | (from_model & rows["label"].isna().to_numpy())
    history = pd.read_sql("SELECT number, id, label FROM told", ledger.database)
    had_label = pd.MultiIndex.from_arrays([ids, codes]).isin(
        pd.MultiIndex.from_frame(history[["id", "label"]])
    )
    changed_at = history.groupby("id")["number"].max().reindex(ids, fill_value=0).to_numpy()
    is_stale = ~is_repeat & (had_label | from_model) & (changed_at > written_at[ids].to_numpy())
    if is_stale.any():
        raise InputError(
            f"{path} is stale: it would undo later corrections of the rows {listing(ids[is_stale], 5)}. "
            "Empty those labels, or make the change in a new file from triage answers"
        )
    return labels[~is_repeat]
