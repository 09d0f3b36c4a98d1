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

from pyro_vbc.data.limits import MAX_SPARSE_COLUMNS
from pyro_vbc.errors import InputError

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(_QUOTED + r"""|%.*|[{}'"]|[^ \t,{}\r\n]+""")
"""Commas and blanks both part tokens. A lone quotation mark is one that is never closed.

Within a word, a quotation mark or a percent sign is a letter, as in Mulan's own files.
"""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass
class Kind:
    name: str
    """numeric, nominal or string."""
    codes: dict[str, int] = field(default_factory=dict)

    def value(self, token: str) -> float:
        if token == "?":
            return math.nan
        if self.name == "numeric":
            return float(token.strip("'\""))
        if self.name == "string":
            return self.codes.setdefault(_text(token), len(self.codes))
        if (code := self.codes.get(_text(token))) is None:
            raise ValueError(f"{token[:60]} is not among its attribute's values")
        return code


@dataclass
class Arff:
    """The rows are a CSR matrix of numbers and of the texts' codes."""

    relation: str = ""
    kinds: dict[str, Kind] = field(default_factory=dict)
    values: "array[float]" = field(default_factory=lambda: array("d"))
    places: "array[int]" = field(default_factory=lambda: array("i"))
    ends: list[int] = field(default_factory=lambda: [0])
    weights: list[float] = field(default_factory=list)
    is_sparse: bool = True


def parse(lines: Iterable[str], path: Path) -> Arff:
    parsed, kinds = Arff(), list[Kind]()
    for number, line in enumerate(lines, 1):
        tokens = _TOKEN.findall(line)
        tokens = tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens
        if not tokens:
            continue
        try:
            keyword = "" if kinds else tokens[0].lower()
            if keyword == "@relation":
                parsed.relation = re.sub("""['"]""", "", line.strip()[len(keyword) :])
            elif "'" in tokens or '"' in tokens:
                raise ValueError("a quotation mark is not closed")
            elif kinds:
                odd = len(tokens) != len(kinds) or re.search(r"(^|,)\s*(,|$)", line)
                loose = odd and "{" not in tokens and len(_cells(line)) == len(kinds)
                _add_row(parsed, kinds, _cells(line) if loose else tokens)
            elif keyword == "@attribute" and len(tokens) > 2:
                if (listed := re.search(r"\{([^'\"]*,[^'\"]*)\}", line)) and tokens[2] == "{":
                    tokens[3:] = [*_cells(listed[1]), "}"]
                _add_attribute(parsed, _text(tokens[1]), tokens[2:])
            elif keyword in ("@inputs", "@outputs", "@input", "@output"):  # KEEL's additions
                pass
            elif keyword != "@data" or not (kinds := list(parsed.kinds.values())):
                raise ValueError("the header must be @relation, each @attribute with its type, and @data")
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path} is not valid ARFF: line {number}: {str(error)[:200]}") from error
    return parsed


def _cells(text: str) -> list[str]:
    """Parted by commas alone. Writers other than Weka leave cells empty, and spaces unquoted."""
    cells = re.findall(rf"\s*({_QUOTED}|[^,]*?)\s*,", text + ",")
    return [cell or "?" for cell in cells]


def _text(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), token[1:-1])


def _add_attribute(parsed: Arff, name: str, tokens: list[str]) -> None:
    if name in parsed.kinds:
        raise ValueError(f"more than one attribute is named {name!r}")
    if len(parsed.kinds) == MAX_SPARSE_COLUMNS:
        raise ValueError(f"there are more than {MAX_SPARSE_COLUMNS:,} attributes, which is the limit")
    kind = tokens[0].lower().partition("[")[0]
    if kind == "{" and "}" in tokens:
        levels = dict.fromkeys(map(_text, tokens[1 : tokens.index("}")]))
        parsed.kinds[name] = Kind("nominal", {level: code for code, level in enumerate(levels)})
    elif kind in ("numeric", "real", "integer"):
        parsed.kinds[name] = Kind("numeric")
    elif kind in ("string", "date"):
        parsed.kinds[name] = Kind("string", {"": 0})
    else:
        raise ValueError(f"the attribute {name!r} has the type {tokens[0]!r}, which cannot be read")


def _add_row(parsed: Arff, kinds: list[Kind], tokens: list[str]) -> None:
    weighted = len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}"
    tokens, weight = (tokens[:-3], float(tokens[-2])) if weighted else (tokens, 1.0)
    if tokens[0] == "{" and tokens[-1] == "}" and len(tokens) % 2 == 0:
        places, tokens = list(map(int, tokens[1:-1:2])), tokens[2:-1:2]
        if len(set(places)) < len(places) or not all(0 <= place < len(kinds) for place in places):
            raise ValueError(
                f"a sparse row must name each of the {len(kinds)} attributes at most once, from 0"
            )
    elif len(tokens) == len(kinds):
        places, parsed.is_sparse = list(range(len(kinds))), False
    else:
        raise ValueError(f"{len(tokens)} values for {len(kinds)} attributes; quote values that hold spaces")
    parsed.values.extend([kinds[place].value(token) for place, token in zip(places, tokens, strict=True)])
    parsed.places.extend(places)
    parsed.ends.append(len(parsed.places))
    parsed.weights.append(weight)
