"""The SQLite file that holds all state of a work folder. docs/triage.md describes the format."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pyro_vbc.errors import InputError

FILE = "work.sqlite"
FORMAT_VERSION = 1
_WAIT_SECONDS = 3600
_TABLES = (
    "settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "inputs (first_id INTEGER PRIMARY KEY, form TEXT NOT NULL, data BLOB NOT NULL)",
    "features (first_id INTEGER PRIMARY KEY, model TEXT NOT NULL, data BLOB NOT NULL)",
    "classes (code INTEGER PRIMARY KEY, label TEXT NOT NULL)",
    """rows (
        id INTEGER PRIMARY KEY, batch INTEGER NOT NULL, name TEXT NOT NULL, copy_key INTEGER NOT NULL,
        label INTEGER, guess INTEGER, doubt REAL, audit INTEGER,
        step INTEGER UNIQUE, round INTEGER, chance REAL, bet REAL, sampled REAL NOT NULL DEFAULT 0
    )""",
    "told (number INTEGER PRIMARY KEY, id INTEGER NOT NULL, label INTEGER NOT NULL, time TEXT NOT NULL)",
    "audits (number INTEGER PRIMARY KEY, needed REAL NOT NULL, end_id INTEGER NOT NULL, outcome TEXT)",
)


@contextmanager
def transaction(folder: Path, writes: bool = False) -> Iterator[sqlite3.Connection]:
    """All that the block writes is kept, or none of it. A second writer waits for the first."""
    path = folder / FILE
    try:
        with closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a copy") from error


def is_made(folder: Path) -> bool:
    """Whether the folder holds work. A kill while it was being made leaves an empty database."""
    if not (folder / FILE).is_file():
        return False
    with transaction(folder) as database:
        version = _version(database)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has the newer format {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade pyro-vbc"
        )
    return version > 0


def make_tables(database: sqlite3.Connection) -> bool:
    """Returns False if another process has just made them."""
    if _version(database):
        return False
    for table in _TABLES:
        database.execute(f"CREATE TABLE {table}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    return True


def read_settings(database: sqlite3.Connection) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in database.execute("SELECT name, value FROM settings")}


def write_settings(database: sqlite3.Connection, **settings: Any) -> None:
    values = [(name, json.dumps(value)) for name, value in settings.items()]
    database.executemany("REPLACE INTO settings VALUES (?, ?)", values)


def _version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]
