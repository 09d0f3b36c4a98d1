"""Finds guides and priors by name: the name is that of the file that defines one."""

import pkgutil
from importlib import import_module
from typing import Any

from pyro_vbc.errors import InputError, listing
from pyro_vbc.interfaces import Guide, Prior

_KINDS = {"guide": ("pyro_vbc.guides", Guide), "prior": ("pyro_vbc.priors", Prior)}


def names(kind: str) -> list[str]:
    modules = pkgutil.iter_modules(import_module(_KINDS[kind][0]).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find(kind: str, name: str) -> Any:
    """The class of the guide or prior called `name`."""
    package, base = _KINDS[kind]
    if name not in names(kind):
        raise InputError(f"there is no {kind} {name!r}: choose from {listing(names(kind))}")
    module = import_module(f"{package}.{name}")
    found = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
    ]
    if len(found) != 1:
        raise InputError(f"{module.__file__} must define one subclass of {base.__name__}, not {len(found)}")
    return found[0]
