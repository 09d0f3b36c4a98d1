"""Parses ARFF as Weka does.

liac-arff refuses Weka's comments, ranges, tabs and weights, and cuts 1.7 to 1 in an integer attribute.
SciPy reads no sparse row and no string. Both leave the escapes in a quoted name.
"""

import math
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pyro_vbc.data.limits import MAX_SPARSE_COLUMNS
from pyro_vbc.errors import InputError

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(_QUOTED + r"""|%.*|[{}'"]|[^ \t,{}\r\n]+""")
"""Commas and whitespace both separate tokens. A lone quotation mark is one that is never closed.

Within a word, a quotation mark or a percent sign is a letter, as in Mulan's own files.
"""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_EMPTY_CELL = re.compile(r"(^|,)\s*(,|$)")
_KEEL_KEYWORDS = ("@inputs", "@outputs", "@input", "@output")
"""Header lines that KEEL adds. They are ignored."""


@dataclass
class Attribute:
    """A column, as the header declares it."""

    type: Literal["numeric", "nominal", "string"]
    codes: dict[str, int] = field(default_factory=dict)
    """The code of each text. A string attribute gains codes as the rows are read."""

    def encode(self, token: str) -> float:
        """A cell's number, or the code of its text. A missing value is NaN."""
        if token == "?":
            return math.nan
        if self.type == "numeric":
            return float(token.strip("'\""))
        if self.type == "string":
            return self.codes.setdefault(_unquote(token), len(self.codes))
        code = self.codes.get(_unquote(token))
        if code is None:
            raise ValueError(f"{token[:60]} is not among its attribute's values")
        return code


@dataclass
class Arff:
    """A parsed file. `values`, `indices` and `indptr` are a CSR matrix of numbers and of texts' codes."""

    relation: str = ""
    attributes: dict[str, Attribute] = field(default_factory=dict)
    values: "array[float]" = field(default_factory=lambda: array("d"))
    indices: "array[int]" = field(default_factory=lambda: array("i"))
    indptr: list[int] = field(default_factory=lambda: [0])
    weights: list[float] = field(default_factory=list)
    is_sparse: bool = True
    """Whether every row is written in the sparse form."""


def parse_arff(lines: Iterable[str], path: Path) -> Arff:
    """Parses the lines of a file. `path` is for messages."""
    parsed = Arff()
    columns: list[Attribute] = []  # empty until @data ends the header
    for line_number, line in enumerate(lines, 1):
        tokens = _TOKEN.findall(line)
        if tokens and tokens[-1].startswith("%"):  # a comment
            tokens.pop()
        if not tokens:
            continue
        try:
            keyword = "" if columns else tokens[0].lower()
            if keyword == "@relation":
                parsed.relation = re.sub("""['"]""", "", line.strip()[len(keyword) :])
            elif "'" in tokens or '"' in tokens:
                raise ValueError("a quotation mark is not closed")
            elif columns:
                _add_row(parsed, columns, _row_tokens(line, tokens, len(columns)))
            elif keyword == "@attribute" and len(tokens) > 2:
                _add_attribute(parsed, _unquote(tokens[1]), _type_tokens(line, tokens[2:]))
            elif keyword == "@data" and parsed.attributes:
                columns = list(parsed.attributes.values())
            elif keyword not in _KEEL_KEYWORDS:
                raise ValueError("the header must be @relation, each @attribute with its type, and @data")
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path} is not valid ARFF: line {line_number}: {str(error)[:200]}") from error
    return parsed


def _row_tokens(line: str, tokens: list[str], width: int) -> list[str]:
    """Weka's tokens of a row, unless they do not fit and a split at the commas does."""
    fits = len(tokens) == width and not _EMPTY_CELL.search(line)
    if fits or "{" in tokens:
        return tokens
    cells = _split_at_commas(line)
    return cells if len(cells) == width else tokens


def _type_tokens(line: str, tokens: list[str]) -> list[str]:
    """The tokens of an attribute's type. A list of unquoted nominal values is split at its commas."""
    unquoted_values = re.search(r"\{([^'\"]*,[^'\"]*)\}", line)
    if unquoted_values and tokens[0] == "{":
        return ["{", *_split_at_commas(unquoted_values[1]), "}"]
    return tokens


def _split_at_commas(text: str) -> list[str]:
    """Splits at commas alone, for writers other than Weka, which leave cells empty and spaces unquoted."""
    cells = re.findall(rf"\s*({_QUOTED}|[^,]*?)\s*,", text + ",")
    return [cell or "?" for cell in cells]


def _unquote(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1])


def _add_attribute(parsed: Arff, name: str, tokens: list[str]) -> None:
    if name in parsed.attributes:
        raise ValueError(f"more than one attribute is named {name!r}")
    if len(parsed.attributes) == MAX_SPARSE_COLUMNS:
        raise ValueError(f"there are more than {MAX_SPARSE_COLUMNS:,} attributes, which is the limit")
    type_name = tokens[0].lower().partition("[")[0]
    if type_name == "{" and "}" in tokens:
        levels = dict.fromkeys(map(_unquote, tokens[1 : tokens.index("}")]))
        parsed.attributes[name] = Attribute("nominal", {level: code for code, level in enumerate(levels)})
    elif type_name in ("numeric", "real", "integer"):
        parsed.attributes[name] = Attribute("numeric")
    elif type_name in ("string", "date"):
        parsed.attributes[name] = Attribute("string", {"": 0})
    else:
        raise ValueError(f"the attribute {name!r} has the type {tokens[0]!r}, which cannot be read")


def _add_row(parsed: Arff, columns: list[Attribute], tokens: list[str]) -> None:
    """Adds a dense row, "a, b", or a sparse one, "{0 a, 1 b}". Either may end with a weight, "{2}"."""
    width = len(columns)
    weight = 1.0
    if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
        weight = float(tokens[-2])
        tokens = tokens[:-3]
    if tokens[0] == "{" and tokens[-1] == "}" and len(tokens) % 2 == 0:
        indices = list(map(int, tokens[1:-1:2]))
        tokens = tokens[2:-1:2]
        if len(set(indices)) < len(indices) or not all(0 <= index < width for index in indices):
            raise ValueError(f"a sparse row must name each of the {width} attributes at most once, from 0")
    elif len(tokens) == width:
        indices = list(range(width))
        parsed.is_sparse = False
    else:
        raise ValueError(f"{len(tokens)} values for {width} attributes; quote values that hold spaces")
    parsed.values.extend([columns[index].encode(token) for index, token in zip(indices, tokens, strict=True)])
    parsed.indices.extend(indices)
    parsed.indptr.append(len(parsed.indices))
    parsed.weights.append(weight)
