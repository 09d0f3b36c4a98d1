"""Normalises the text of column names and cells, and lists the spellings of an empty cell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.errors import MalformedRows

ERROR_CELLS = {
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NULL!", "#NAME?", "#SPILL!", "#CALC!", "#ERROR!"),
    *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#N/D", "#N/B", "#WAARDE!"),
    *("#¡VALOR!", "#¡DIV/0!", "#¡REF!", "#¿NOMBRE?", "#VALOR!", "#VALORE!", "#RIF!", "#NOME?"),
    *(f"Err:{number}" for number in range(501, 541)),
}
"""What spreadsheets write where a formula failed. Such a cell is empty, in a column of any kind."""
NO_NUMBER = {
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "null",
    "none",
    "?",
    "-",
    "--",
    "—",
    ".",
    "<na>",
    "missing",
    "\\n",
}
NO_NUMBER |= {cell.lower() for cell in ERROR_CELLS}
"""Lower-case spellings of a missing number. In a column of categories, NA is a category like any other."""

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts that put no space between words: Thai, Lao, Burmese, Khmer, kana and Han."""
LISTS = (list, tuple, set, frozenset, np.ndarray)
_SLIPS = re.compile(r"""(?<=[^\W\d])[-_ ](?=[^\W\d])|(?<=\w)[.,;:!]+$|^['"]|['"]$""")


class NumberCell(str):
    """A spreadsheet cell that holds a true number, to which no decimal mark applies."""


def name_key(name: object) -> str:
    """A key under which names match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def positions_by(key: Callable[[str], str], names: Sequence[str]) -> dict[str, int]:
    """The position of each name, under its key. A key that several names share is left out."""
    keys = [key(name) for name in names]
    counts = Counter(keys)
    return {key: position for position, key in enumerate(keys) if counts[key] == 1}


class ClassIndex:
    """Finds a class by any spelling. Case counts only where two classes differ in nothing else."""

    def __init__(self, classes: Iterable[Any]) -> None:
        names = list(map(category_text, classes))
        self._exact = {name: position for position, name in enumerate(names)}
        self._caseless = positions_by(name_key, names)

    def find(self, label: Any) -> int | None:
        text = category_text(label)
        return self._exact.get(text, self._caseless.get(name_key(text)))


def near_duplicate_names(names: Sequence[str]) -> list[str]:
    """The names that differ from another one only in case, in spacing or hyphens, or in a final full stop."""
    keys = [_SLIPS.sub("", name_key(name)) for name in names]
    counts = Counter(keys)
    return [name for name, key in zip(names, keys, strict=True) if counts[key] > 1]


def commonest_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each text, the commonest of the texts that differ from it only in case or spacing.

    In an alphabet, such as the classes of handwritten letters, the case is meant.
    """
    if len(counts) > 10 and all(len(text) == 1 for text in counts):
        return {text: text for text in counts}
    commonest: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        commonest.setdefault(name_key(text), text)
    return {text: commonest[name_key(text)] for text in counts}


def well_formed(value: Any) -> Any:
    """Replaces the surrogates in a text, or in a mapping's values, because Arrow cannot store them.

    Text that was cut in the middle of an emoji holds half a surrogate pair.
    """
    if isinstance(value, Mapping):
        return {key: well_formed(cell) for key, cell in value.items()}
    if type(value) is str and not value.isascii():
        return re.sub("[\ud800-\udfff]", "\ufffd", value)
    return value


def as_text(value: Any) -> str:
    """A category or a label as text, spelt the same from every file format. A missing value gives ""."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if type(value) is str and value.isascii():
        return value.strip("\0").strip()
    if isinstance(value, str):
        return unicodedata.normalize("NFC", well_formed(value).replace("\u00a0", " ").strip("\0").strip())
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def category_text(value: Any) -> str:
    """Like `as_text`, but also undoes a spreadsheet's respelling: 3.0 becomes 3, and TRUE becomes True."""
    text = as_text(value)
    if text.casefold() in ("true", "false"):
        return text.capitalize()
    if text.endswith(".0") and re.fullmatch(r"-?(0|[1-9]\d*)\.0", text):
        return text[:-2]
    return text


def loose_text(text: str) -> str:
    """A key that ignores how other programs respell a category: case, decimal mark and padding zeros."""
    text = name_key(text)
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+", text):
        text = text.replace(",", ".").rstrip("0").rstrip(".")
    return {"true": "1", "false": "0"}.get(text, re.sub(r"^0+(?=[0-9]+$)", "", text))


def distinct_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A code for each cell [N], and the `category_text` of each code. Equal cells are converted once."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        _refuse_nested_cells(column)
        codes, values = pd.factorize(np.array([list_text(cell) for cell in column], object))
    return codes, np.array([category_text(value) for value in values], dtype=object)


def _items(cell: Any) -> list[Any]:
    return list(cell) if isinstance(cell, LISTS) else [cell]


def _refuse_nested_cells(column: pd.Series) -> None:
    is_nested = np.array([not all(map(pd.api.types.is_scalar, _items(cell))) for cell in column], bool)
    if column.name is None or is_nested.any():
        subject = "y" if column.name is None else f"the column {column.name!r}"
        problem = f"{subject} holds nested lists or other objects"
        advice = "give one value a cell, or leave the column out with --ignore"
        raise MalformedRows(f"{problem}: {advice}", is_nested, problem)


def list_text(cell: Any) -> str:
    """A list's items, joined with "|". Any other cell is given as `as_text` does."""
    texts = list(map(as_text, _items(cell)))
    return "|".join(sorted(texts) if isinstance(cell, set | frozenset) else texts)
