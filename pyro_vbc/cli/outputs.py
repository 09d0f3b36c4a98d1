"""The one check that every command makes before it writes: no output may replace a user's data."""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pyro_vbc.cli.arguments import INPUT_FLAGS, flat
from pyro_vbc.data.examples import TRAIN_ONLY, ReadOptions
from pyro_vbc.data.images import decode
from pyro_vbc.data.readers.tables import table_pieces
from pyro_vbc.data.tables.cells import name_key
from pyro_vbc.errors import InputError
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, read_options_for

_RUN_FILES = (*store.FILES, store.CHECKPOINT)
_ANSWER_COLUMNS = {"confidence", "ood_score", "ood"}
"""By these, the CSV of an earlier `predict` is known."""


def check_output_file(path: Path, args: Any, predictor: Predictor | None) -> None:
    """Refuses a file that cannot be written, or whose old contents must not be lost.

    `args` are the command's flags, and `predictor` is its run. Call this before the work starts.
    """
    resolved = path.resolve()
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not resolved.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    if (resolved.parent / store.WEIGHTS).exists() and resolved.name.lower() in _RUN_FILES:
        raise InputError(f"{path} is a file of the run {resolved.parent}: choose another file")
    if not path.is_file():
        return
    origin = Origin.of(predictor) if predictor else None
    _check_spares(path, list(_inputs(args)), "the input")
    _check_spares(path, origin.sources if origin else [], "the run's data")
    contents = _valuable_contents(path, predictor)
    if contents:
        raise InputError(f"{path} would replace {contents}: choose another file")


def check_run_folder(folder: Path, args: Any) -> None:
    """Refuses a folder in which a new run would replace anything but an older run."""
    store.check_replaceable(folder)
    files = [source for source in _inputs(args) if os.path.isfile(source)]
    for name in _RUN_FILES:
        if (folder / name).is_file():
            _check_spares(folder / name, files, "the input")


def _inputs(args: Any) -> Iterator[str]:
    """Whatever the flags name that may be a file or a folder to read."""
    for flag in INPUT_FLAGS:
        value = getattr(args, flag, None)
        for source in flat(value) if isinstance(value, tuple) else [value]:
            if source:
                yield os.path.expanduser(source)


def _check_spares(path: Path, sources: list[str], role: str) -> None:
    """Refuses an existing file that is one of the sources, or lies in one. A link may lead to either."""
    places = {path.resolve(), path.absolute().parent.resolve() / path.name, Path(os.path.abspath(path))}
    for source in filter(os.path.exists, sources):
        if path.samefile(source):
            raise InputError(f"{path} would replace {role} {source}: choose another file")
        folders = (Path(source).resolve(), Path(os.path.abspath(source)))
        if any(place.is_relative_to(folder) for place in places for folder in folders):
            raise InputError(f"{path} would replace a file in {role} {source}: choose another file")


def _valuable_contents(path: Path, predictor: Predictor | None) -> str:
    """What the file holds, if that is a user's data. This also finds data of which the run has no path."""
    if path.suffix.lower() in decode.SUFFIXES:
        return "a picture"
    options = read_options_for(predictor, ReadOptions()) if predictor else ReadOptions()
    columns: set[str] = set()
    pieces = table_pieces(path, ReadOptions(keeps_malformed=True))
    with suppress(InputError), warnings.catch_warnings(action="ignore"), closing(pieces):
        columns = set(map(name_key, next(pieces).column_names))
    if columns >= _ANSWER_COLUMNS:
        return ""
    if TRAIN_ONLY in columns:
        return "a round of labels"
    has_inputs = options.expected and columns.issuperset(map(name_key, options.expected))
    return "a table with the run's columns" if has_inputs else ""
