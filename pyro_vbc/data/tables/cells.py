"""What the text in a table's cells means: names, categories, and the marks of an empty cell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.errors import InputError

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
"""In lower case. These mean "no value" only among numbers: among other texts, NA is a category."""


class NumberCell(str):
    """A spreadsheet cell that holds a true number, to which no decimal mark applies."""


def name_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def alike_names(names: Sequence[str]) -> list[str]:
    """The names that differ from another one only in case or spacing."""
    times = Counter(keys := [name_key(name) for name in names])
    return [name for name, key in zip(names, keys, strict=True) if times[key] > 1]


def well_formed(value: Any) -> Any:
    """Text that was cut in the middle of an emoji holds half a surrogate pair, which Arrow cannot store."""
    if isinstance(value, Mapping):
        return {key: well_formed(cell) for key, cell in value.items()}
    return re.sub("[\ud800-\udfff]", "\ufffd", value) if type(value) is str and not value.isascii() else value


def as_text(value: Any) -> str:
    """One spelling for a category or a label, whichever format held it. Empty if it is missing."""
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
    """`as_text`, and blind to how a spreadsheet respells whole numbers and truth values."""
    text = as_text(value)
    if text.casefold() in ("true", "false"):
        return text.capitalize()
    return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?(0|[1-9]\d*)\.0", text) else text


def loose_text(text: str) -> str:
    """Equal for the spellings that one category takes on its way through other programs."""
    text = name_key(text)
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+", text):
        text = text.replace(",", ".").rstrip("0").rstrip(".")
    return {"true": "1", "false": "0"}.get(text, re.sub(r"^0+(?=[0-9]+$)", "", text))


def distinct_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A code for each cell and the `category_text` of each code, at the cost of the distinct cells."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"{'y' if column.name is None else f'the column {column.name!r}'} holds lists or other objects: "
            "give one value a cell, or leave the column out with --ignore"
        ) from error
    return codes, np.array([category_text(value) for value in values], dtype=object)
