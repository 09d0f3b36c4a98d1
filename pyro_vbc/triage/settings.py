"""Makes a work folder, or opens one and checks that it is what the caller expects."""

import json
import secrets
import sqlite3
from pathlib import Path
from typing import Any

from pyro_vbc.data.examples import Examples, Inputs, Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, listing
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import CUSTOM, PARTS, Config
from pyro_vbc.settings.validation import checked_max_error
from pyro_vbc.store import folder as store
from pyro_vbc.triage.column_kinds import read_as
from pyro_vbc.triage.database import FILE, is_made, make_tables, read_settings, transaction, write_settings
from pyro_vbc.triage.learner import START
from pyro_vbc.triage.ledger import Ledger

DEFAULT_MAX_ERROR = 0.05
_OWN = (*PARTS, "encoder")
_TOKEN_LETTERS = "bcdfghjklmnpqrstvwxz"
"""No spreadsheet takes a word of these for a number or a month."""


def opened(folder: Path, classifier: Any, max_error: float | None) -> tuple[Config, dict[str, Any]]:
    """The settings of the folder's model, and those of its parts that are the user's own."""
    if not isinstance(classifier, VBClassifier | None):
        raise InputError(f"classifier must be a VBClassifier, not {type(classifier).__name__}")
    max_error = None if max_error is None else checked_max_error(max_error)
    if not is_made(folder):
        if classifier is None and max_error is None:
            raise InputError(f"{folder} holds no work: to start one there, give a classifier or max_error")
        _make(folder, classifier or VBClassifier(), max_error or DEFAULT_MAX_ERROR)
    with transaction(folder) as database:
        saved = read_settings(database)
    if max_error not in (None, saved["max_error"]):
        raise InputError(f"{folder} promises a max_error of {saved['max_error']}, which cannot change")
    own = [kind for kind in _OWN if saved["config"][kind].startswith(CUSTOM)]
    if classifier is None:
        classifier = classifier_of(folder, {})
    config = _config_of(classifier)
    changed = [name for name, value in _as_json(config).items() if saved["config"].get(name, value) != value]
    if changed:
        raise InputError(f"{folder} was started with another {listing(changed)}: leave the classifier out")
    return config, {kind: getattr(config, kind) for kind in own}


def classifier_of(folder: Path, own_parts: dict[str, Any]) -> VBClassifier:
    """A classifier with the folder's settings."""
    with transaction(folder) as database:
        settings = read_settings(database)["config"]
    settings["random_state"] = settings.pop("seed")
    if isinstance(settings["class_weight"], list):
        settings["class_weight"] = dict(settings["class_weight"])
    missing = [kind for kind in _OWN if settings[kind].startswith(CUSTOM) and kind not in own_parts]
    if missing:
        raise InputError(
            f"the {missing[0]} of {folder} is your own, and a folder holds no code: "
            f"give the classifier again, or --{missing[0]} FILE.py"
        )
    return VBClassifier(**settings | own_parts)


def keep_schema(database: sqlite3.Connection, predictor: Predictor | None) -> None:
    if predictor and isinstance(predictor.schema, TableSchema):
        write_settings(database, schema=predictor.schema.to_json())


def check_readable(inputs: Inputs, settings: dict[str, Any], config: Config) -> None:
    """Refuses a table that the model cannot read. Once it was added, it would stop every later round."""
    if not isinstance(inputs, Table):
        return
    table = apply_column_overrides(Examples(inputs), config).inputs
    assert isinstance(table, Table)
    if "schema" in settings:
        TableSchema.from_json(settings["schema"]).encode(table, Missing())
        return
    for name in table.frame:
        read_as(table, name)


def _make(folder: Path, classifier: VBClassifier, max_error: float) -> None:
    config = _config_of(classifier)
    start: Predictor | None = getattr(classifier, "_predictor", None)
    if start and not start.task.is_multiclass:
        raise InputError("Triage takes one class a row, and this classifier predicts label sets")
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / FILE).exists()):
        raise InputError(f"{folder} is in use, and holds no work: choose a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    with transaction(folder, writes=True) as database:
        if not make_tables(database):
            return
        token = "".join(secrets.choice(_TOKEN_LETTERS) for _ in range(5))
        write_settings(database, max_error=max_error, config=_as_json(config), token=token)
        keep_schema(database, start)
        ledger = Ledger(database)
        for label in start.task.classes if start else config.classes or ():
            ledger.add_class(label)
        write_settings(database, first_classes=len(ledger.classes))
        if start:
            store.save(start, folder / START, overwrite=True)


def _config_of(classifier: VBClassifier) -> Config:
    return classifier._predictor.config if hasattr(classifier, "_predictor") else classifier._config()


def _as_json(config: Config) -> dict[str, Any]:
    """The device is left out, since the work may move to another machine."""
    weights = config.class_weight
    values = config.to_json() | {
        "class_weight": list(weights.items()) if isinstance(weights, dict) else weights
    }
    del values["device"]
    return json.loads(json.dumps(values, default=lambda number: number.item()))
