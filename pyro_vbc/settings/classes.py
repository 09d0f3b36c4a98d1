"""The classes that a user declares, with what is known of each before it has a row."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from pyro_vbc.errors import InputError

About = str | tuple[float, ...] | None
"""A class's description, its attribute vector, or nothing."""
_FORMS = "a list of classes, or a dict from each class to its description or its attribute vector"


def declared_classes(given: Any) -> dict[Any, About]:
    """From any form that `classes` takes. A saved run lists pairs, since JSON's keys are always text."""
    if given is None:
        return {}
    if hasattr(given, "iterrows"):  # a DataFrame of attributes, with the classes as its index
        given = [(label, row.tolist()) for label, row in given.iterrows()]
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"classes must be {_FORMS}, not {given!r}")
    entries = given.items() if isinstance(given, Mapping) else given
    pairs = [
        entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, None) for entry in entries
    ]
    classes = {}
    for label, about in pairs:
        plain = _label(label)
        if plain in classes:
            raise InputError(f"classes names {plain!r} twice")
        classes[plain] = _about(plain, about)
    if len(classes) == 1:
        raise InputError("classes names only one class: a classifier needs two or more")
    sizes = {len(about) if isinstance(about, tuple) else None for about in classes.values()}
    if len(sizes) > 1:
        raise InputError("if one class has an attribute vector, all must have one of the same length")
    return classes


def has_attributes(classes: dict[Any, About]) -> bool:
    return any(isinstance(about, tuple) for about in classes.values())


def _label(label: Any) -> str | int:
    label = label.item() if hasattr(label, "item") else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, str | int) or not str(label).strip():
        raise InputError(f"a class must be a text or a whole number, not {label!r}")
    return label


def _about(label: Any, about: Any) -> About:
    if about is None or isinstance(about, str):
        return about or None
    values = about.tolist() if hasattr(about, "tolist") else about
    is_vector = isinstance(values, list | tuple) and all(isinstance(value, Real) for value in values)
    if not is_vector or not values or not all(abs(value) < float("inf") for value in values):
        raise InputError(f"the class {label!r} needs a description or a vector of numbers, not {about!r}")
    return tuple(map(float, values))
