"""Finds guides and priors: by name, which is that of the file that defines one, or in the user's own file."""

import hashlib
import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Guide, Prior

_KINDS = {"guide": ("pyro_vbc.guides", Guide), "prior": ("pyro_vbc.priors", Prior)}


def names(kind: str) -> list[str]:
    modules = pkgutil.iter_modules(import_module(_KINDS[kind][0]).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find(kind: str, name: str) -> Any:
    """The class of the guide or prior called `name`. A path is no name, so a saved run cannot load a file."""
    if name not in names(kind):
        raise InputError(
            f"there is no {kind} {name!r}: choose from {listing(names(kind))}, or pass a .py file of your own"
        )
    return _only(kind, import_module(f"{_KINDS[kind][0]}.{name}"))


def is_file(part: Any) -> bool:
    return isinstance(part, os.PathLike) or (isinstance(part, str) and part.endswith(".py"))


def loaded(kind: str, part: Any) -> Any:
    """The class in `part` if that is a file, and else `part` itself. Only for what the user has passed in."""
    return _only(kind, run_file(Path(part))) if is_file(part) else part


def defined_in(module: ModuleType, base: Any) -> list[Any]:
    found = (v for v in vars(module).values() if isinstance(v, type) and issubclass(v, base))
    return [value for value in dict.fromkeys(found) if value.__module__ == module.__name__]


def run_file(path: Path) -> ModuleType:
    """Runs the file once for each content, so that an edit shows in a live process."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    source = path.read_bytes()
    name = f"_pyro_vbc_part_{hashlib.sha256(source).hexdigest()[:12]}"
    if name not in sys.modules:
        # pickle and dataclasses look a class's module up by name.
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{path} does not load: {type(error).__name__}: {error}") from error
    return sys.modules[name]


def _only(kind: str, module: ModuleType) -> Any:
    base = _KINDS[kind][1]
    defined = defined_in(module, base)
    found = [one for one in defined if not any(one in other.__mro__[1:] for other in defined)]
    if len(found) != 1:
        raise InputError(
            f"{module.__file__} must define one subclass of pyro_vbc.{base.__name__}, not {len(found)}"
        )
    return found[0]
