"""Keeps paths out of a saved run, since they show the names of users, of their projects and of their files.

In config.json, a key such as <3f2a9c1b07de44a1> stands for each path. The path itself is noted in the user's
cache. So the run still finds its data wherever the run is moved, but only for that user.
"""

import copy
import hashlib
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyro_vbc.data.readers.named import cache_folder
from pyro_vbc.utils.files import write_whole

Json = dict[str, Any]

_PLACES = (
    ("config", "encoder"),
    ("config", "text_encoder"),
    ("config", "partition"),
    ("plan", "encoder"),
    ("training", "origin", "data"),
    ("training", "origin", "test_data"),
    ("training", "origin", "unlabelled"),
    ("training", "origin", "calibration_data"),
    ("training", "origin", "layout", "image_folder"),
    ("training", "origin", "layout", "test_image_folder"),
)
"""The entries of config.json that may hold a path."""
_MODEL_PREFIX = re.compile(r"(?:text:)?(?:hf:|timm:(?:local-dir:)?)?")
_HIDDEN = re.compile(r"<([0-9a-f]{16})>(?:/(.*))?", re.DOTALL)
"""In format 7, the key stands for a folder, and the file's name follows."""
_NO_CACHE = (OSError, RuntimeError)
"""A run must save and load without the cache. RuntimeError means that the user has no home folder."""


def hidden(saved: Json) -> Json:
    """The contents of config.json, with a key in place of each path."""
    return _with_paths(saved, _hide)


def restored(saved: Json) -> Json:
    """The contents of config.json, with the path put back for each key that this user's cache knows."""
    return _with_paths(saved, _restore)


def is_hidden(path: str) -> bool:
    return bool(_HIDDEN.fullmatch(path))


def _with_paths(saved: Json, change: Callable[[str], str]) -> Json:
    saved = copy.deepcopy(saved)
    for *parents, name in _PLACES:
        entry = saved
        for parent in parents:
            entry = entry.get(parent) or {}
        value = entry.get(name)
        if isinstance(value, str):
            path = _MODEL_PREFIX.sub("", value, count=1)
            if _is_path(name, value, path):
                entry[name] = value.removesuffix(path) + change(path)
    return saved


def _is_path(name: str, value: str, path: str) -> bool:
    """Whether an entry's `value` names a file or a folder. `path` is that value without any prefix."""
    if is_hidden(path) or Path(path).is_absolute():
        return True
    may_be_relative = name == "partition" or value.endswith((f"hf:{path}", f"local-dir:{path}"))
    return may_be_relative and path not in ("learnt", "random") and os.path.exists(os.path.expanduser(path))


def _note(key: str) -> Path:
    """The file in the cache that holds the path behind this key."""
    return cache_folder() / "folders" / key


def _salt() -> bytes:
    """This user's secret. Without it, anyone could confirm a guessed path from its key."""
    path = _note("salt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, secrets.token_bytes(16))
    return path.read_bytes()


def _hide(path: str) -> str:
    if is_hidden(path):  # it came from another user's run
        return path
    key = secrets.token_hex(8)
    with suppress(*_NO_CACHE):  # Without the note, `evaluate` asks for the data.
        key = hashlib.sha256(_salt() + os.fsencode(path)).hexdigest()[:16]
        write_whole(_note(key), os.fsencode(path))
    return f"<{key}>"


def _restore(text: str) -> str:
    match = _HIDDEN.fullmatch(text)
    if not match:
        return text
    key, name = match.groups()
    try:
        noted = os.fsdecode(_note(key).read_bytes())
    except _NO_CACHE:
        return text
    return str(Path(noted, name)) if name else noted
