"""Finds guides, priors and likelihoods, by name or in the user's own file.

A built-in part has the name of the file that defines it. `kind` is "guide", "prior" or "likelihood".
"""

import hashlib
import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Guide, Likelihood, Prior

_PACKAGES = {"guide": "pyro_vbc.guides", "prior": "pyro_vbc.priors", "likelihood": "pyro_vbc.likelihoods"}
BASE_CLASSES = {"guide": Guide, "prior": Prior, "likelihood": Likelihood}
_FOR_LABEL_SETS = ("chain", "partition")
"""Label sets always take the chain, so its files are no choice."""


def names(kind: str) -> list[str]:
    """The names of the built-in parts of this kind."""
    modules = pkgutil.iter_modules(import_module(_PACKAGES[kind]).__path__)
    return sorted(name for _, name, _ in modules if not name.startswith("_") and name not in _FOR_LABEL_SETS)


def find(kind: str, name: str) -> Any:
    """The class of the part called `name`.

    A path is refused as a name, so that a saved run cannot make the package run a file.
    """
    if name not in names(kind):
        raise InputError(
            f"there is no {kind} {name!r}: choose from {listing(names(kind))}, or pass a .py file of your own"
        )
    return _part_class(kind, import_module(f"{_PACKAGES[kind]}.{name}"))


def is_file(part: Any) -> bool:
    return isinstance(part, os.PathLike) or (isinstance(part, str) and part.endswith(".py"))


def loaded(kind: str, part: Any) -> Any:
    """The class that `part` defines if it is a file, and otherwise `part` itself.

    It runs the file, so call it only on what the user has passed in.
    """
    return _part_class(kind, run_file(Path(part))) if is_file(part) else part


def defined_in(module: ModuleType, base: type | tuple[type, ...]) -> list[type]:
    """The subclasses of `base` that the module defines itself, and does not merely import."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    distinct = dict.fromkeys(cls for cls in classes if issubclass(cls, base))
    return [cls for cls in distinct if cls.__module__ == module.__name__]


def run_file(path: Path) -> ModuleType:
    """Runs a Python file as a module. It is cached by its content, so an edit shows in a live process."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    source = path.read_bytes()
    name = f"_pyro_vbc_part_{hashlib.sha256(source).hexdigest()[:12]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module  # pickle and dataclasses look a class's module up by name
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{path} does not load: {type(error).__name__}: {error}") from error
    return sys.modules[name]


def _part_class(kind: str, module: ModuleType) -> type:
    """The one part of this kind that the module defines. Its base classes in the same module do not count."""
    base = BASE_CLASSES[kind]
    defined = defined_in(module, base)
    leaves = [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        raise InputError(
            f"{module.__file__} must define one subclass of pyro_vbc.{base.__name__}, not {len(leaves)}"
        )
    return leaves[0]
