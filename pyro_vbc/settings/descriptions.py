"""Turns the fields of `Options` into numpydoc, so that `help()` and `--help` share one description."""

import ast
import inspect
import textwrap
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pyro_vbc.settings.config import Options

_TEXT_WIDTH = 96


def options_as_numpydoc() -> str:
    """One entry of a Parameters section for each field of `Options`, with its type and its default."""
    annotations = get_type_hints(Options)  # this leaves out pydantic's validators
    lines = []
    for name, description in _field_docstrings().items():
        lines.append(f"{name} : {_type_in_words(annotations[name])}, default={getattr(Options, name)!r}")
        wrapped = textwrap.fill(" ".join(description.split()), _TEXT_WIDTH, break_on_hyphens=False)
        lines.append(textwrap.indent(wrapped, "    "))
    return "\n".join(lines)


def _field_docstrings() -> dict[str, str]:
    """The string below each field of `Options`. Python discards these, so they are read from the source."""
    docstrings = {}
    class_definition = ast.parse(inspect.getsource(Options)).body[0]
    for statements in pairwise(ast.iter_child_nodes(class_definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                docstrings[name] = docstring
    return docstrings


def _type_in_words(annotation: Any) -> str:
    """A type as scikit-learn writes it, such as "int or None" or "{'on', 'off'}"."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return "{" + ", ".join(map(repr, arguments)) + "}"
    if origin in (Union, UnionType):
        return " or ".join(map(_type_in_words, arguments))
    if origin is tuple:
        return f"tuple of {_type_in_words(arguments[0])}"
    return "None" if annotation is NoneType else annotation.__name__
