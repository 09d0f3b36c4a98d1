"""Who has answered each row, and what the audits have found. It is read and changed in one transaction."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.selection import CHOSEN
from pyro_vbc.stats.audit import Audit, wealth_needed
from pyro_vbc.triage.database import read_settings, transaction

SET_ASIDE = -1
"""In place of a class's code, for a row that nobody can label."""
PASSED, FAILED = "passed", "failed"
_COLUMNS = ("batch", "label", "guess", "doubt", "audit", "step", "round", "chance", "bet", "sampled")


class Ledger:
    """`rows` is a table on the ids, with NaN where a column does not apply:

    - `batch` counts the calls of `add`.
    - `label` is the code of a person's class, or SET_ASIDE.
    - `guess` and `doubt` are the model's answer and its chance of being wrong. They stop changing once the
      row goes to people, and while an audit holds the row.
    - `audit` is the attempt at a release that holds the row.
    - `step` numbers the rows in the order in which they went to people, and `round` counts the rounds.
    - `chance` is the row's chance of being asked in its round, and `bet` is the audit's stake on it.
    - `sampled` is the chance that any of the random draws would have taken the row.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.settings = read_settings(database)
        self.max_error: float = self.settings["max_error"]
        self.classes: list[Any] = [
            json.loads(label) for (label,) in database.execute("SELECT label FROM classes ORDER BY code")
        ]
        """In the order in which they came. A class's position is its code."""
        self.rows = self._table(f"SELECT {', '.join(_COLUMNS)} FROM rows ORDER BY id").astype(float)
        self.audits = self._table("SELECT needed, end_id, outcome FROM audits ORDER BY number")
        self.num_told: int = database.execute("SELECT count(*) FROM told").fetchone()[0]
        """How many labels and corrections people have given."""

    @classmethod
    @contextmanager
    def of(cls, folder: Path, writes: bool = False) -> Iterator["Ledger"]:
        with transaction(folder, writes) as database:
            yield cls(database)

    def _table(self, query: str) -> pd.DataFrame:
        cursor = self.database.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])

    # Where each row stands.

    @property
    def is_released(self) -> np.ndarray:
        """Whether the model has answered each row. A person may have corrected it since."""
        passed = np.flatnonzero(self.audits["outcome"] == PASSED)
        return (self.rows["audit"].isin(passed) & self.rows["step"].isna()).to_numpy()

    @property
    def labelled(self) -> np.ndarray:
        return np.flatnonzero(self.rows["label"] >= 0)

    @property
    def waiting(self) -> np.ndarray:
        """The rows that people were asked for, and have neither labelled nor set aside."""
        return np.flatnonzero(self.rows["step"].notna() & self.rows["label"].isna())

    @property
    def unasked(self) -> np.ndarray:
        """The open rows that have not gone to people."""
        return np.flatnonzero(self.rows["step"].isna() & self.rows["label"].isna() & ~self.is_released)

    def labels_of(self, codes: Iterable[float]) -> np.ndarray:
        """The classes with these codes, as objects. NaN and SET_ASIDE give None."""
        positions = np.nan_to_num(np.asarray(codes, float), nan=SET_ASIDE).astype(int)
        return np.array([*self.classes, None], object)[positions]

    def selection(self, ids: np.ndarray) -> np.ndarray:
        """For labelled rows, the chance that each would get a label, as `Metadata.selection` takes it.

        Chosen rows were sure to get one. They stand for the source only beside random rows of their batch.
        """
        rows = self.rows.loc[ids]
        chances = np.where(rows["chance"] < 1, rows["sampled"], 1.0)
        return np.where((rows["sampled"] > 0) & rows["round"].notna(), chances, CHOSEN)

    # The audits.

    @property
    def running(self) -> int | None:
        """The number of the attempt that has neither passed nor failed."""
        is_running = len(self.audits) and pd.isna(self.audits["outcome"].iloc[-1])
        return len(self.audits) - 1 if is_running else None

    def held_by(self, number: int) -> np.ndarray:
        """The rows that the model answers if this attempt passes."""
        return np.flatnonzero((self.rows["audit"] == number) & self.rows["step"].isna())

    def audit(self, number: int) -> Audit:
        rows = self.rows[(self.rows["audit"] == number) & self.rows["step"].notna()].sort_values("step")
        is_known = (rows["label"] >= 0).to_numpy()
        return Audit(
            self.max_error,
            self.audits["needed"][number],
            len(self.held_by(number)),
            rows["bet"].fillna(0).to_numpy(),
            is_wrong=is_known & (rows["label"] != rows["guess"]).to_numpy(),
            is_set_aside=(rows["label"] == SET_ASIDE).to_numpy(),
            is_waiting=rows["label"].isna().to_numpy(),
        )

    def next_audit(self, ids: np.ndarray) -> Audit:
        """A new attempt at these rows. It has the risk that the earlier attempts at any of them have left."""
        earlier_attempts = int((self.audits["end_id"] > ids.min()).sum())
        return Audit.new(self.max_error, wealth_needed(earlier_attempts), len(ids))

    def start_audit(self, ids: np.ndarray) -> None:
        """Fixes the model's answers for these rows."""
        number, needed, end_id = len(self.audits), self.next_audit(ids).needed, int(ids.max()) + 1
        self.database.execute("INSERT INTO audits VALUES (?, ?, ?, NULL)", (number, needed, end_id))
        self.audits.loc[number] = [needed, end_id, None]
        self.update(ids, audit=number)

    def end_audit(self, outcome: str) -> None:
        self.database.execute("UPDATE audits SET outcome = ? WHERE number = ?", (outcome, self.running))
        self.audits["outcome"] = [*self.audits["outcome"][:-1], outcome]

    # Changes.

    def update(self, ids: np.ndarray, **columns: Any) -> None:
        for name, values in columns.items():
            self.rows.loc[ids, name] = values
        assignments = ", ".join(f"{name} = ?" for name in columns)
        values = self.rows.loc[ids, list(columns)].assign(id=ids).to_numpy().tolist()
        self.database.executemany(f"UPDATE rows SET {assignments} WHERE id = ?", values)

    def add_class(self, label: Any) -> int:
        self.database.execute("INSERT INTO classes VALUES (?, ?)", (len(self.classes), json.dumps(label)))
        self.classes.append(label)
        return len(self.classes) - 1

    def add_rows(self, names: Iterable[str], copy_keys: np.ndarray) -> np.ndarray:
        ids = len(self.rows) + np.arange(len(copy_keys))
        batch = int(self.rows["batch"].max()) + 1 if len(self.rows) else 0
        values = zip(ids.tolist(), names, copy_keys.astype(np.int64).tolist(), strict=True)
        self.database.executemany(
            f"INSERT INTO rows (id, batch, name, copy_key) VALUES (?, {batch}, ?, ?)", values
        )
        self.rows = self.rows.reindex(range(len(self.rows) + len(ids))).fillna({"batch": batch, "sampled": 0})
        return ids

    def column(self, name: str) -> np.ndarray:
        """A column that `rows` leaves out: `name` or `copy_key`."""
        return np.array([value for (value,) in self.database.execute(f"SELECT {name} FROM rows ORDER BY id")])

    def send_to_people(self, chosen: np.ndarray, drawn: np.ndarray, among: np.ndarray, bet: float) -> None:
        """A round. The rows `drawn` were drawn in this order, from all rows `among` that were not chosen."""
        number = np.nan_to_num(self.rows["round"].max(), nan=-1) + 1
        chance = len(drawn) / max(len(among) - len(chosen), 1)
        self._take_steps(np.append(chosen, drawn))
        self.update(chosen, round=number, chance=1.0)
        self.update(drawn, round=number, chance=chance, bet=bet)
        if len(drawn):
            batches = self.rows[self.rows["batch"].isin(self.rows["batch"][among])]
            self.update(batches.index.to_numpy(), sampled=1 - (1 - batches["sampled"]) * (1 - chance))

    def record(self, ids: np.ndarray, codes: np.ndarray) -> None:
        """Keeps people's labels, and releases the model's answers if their audit now passes."""
        is_new = self.rows["label"].to_numpy()[ids] != codes
        ids, codes = ids[is_new], codes[is_new]
        # An open row that people label unasked leaves its audit, as a chosen row does.
        self._take_steps(np.intersect1d(ids, self.unasked))
        self.update(ids, label=codes)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        history = [(row, code, now) for row, code in zip(ids.tolist(), codes.tolist(), strict=True)]
        self.database.executemany("INSERT INTO told (id, label, time) VALUES (?, ?, ?)", history)
        self.num_told += len(history)
        if self.running is not None:
            audit = self.audit(self.running)
            if not audit.remaining or audit.has_passed:
                self.end_audit(PASSED if audit.remaining else FAILED)

    def _take_steps(self, ids: np.ndarray) -> None:
        self.update(ids, step=self.rows["step"].count() + np.arange(len(ids)))
