"""What the text in a table's cells means: numbers in either convention, empty cells, names."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Table
from pyro_vbc.errors import InputError

# These mean "no value" only among numbers. Among other texts, NA is a category like any other.
_NO_NUMBER = ["", "na", "n/a", "n.a.", "nan", "null", "none", "?", "-", "--", "—", ".", "<na>", "missing"]
_NO_NUMBER += ["#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#wert!", "\\n"]
_INFINITE = r"[+-]?(?:inf|infinity|∞)"
_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_BLANKS = " \u00a0\u202f\u2009"


def _pattern(mark: str) -> str:
    group = f"[{',' if mark == '.' else '.'}'’{_BLANKS}]"
    # The second form of grouping is the Indian one, 12,34,567.
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}|\d+)"
    number = rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    return number.replace(r"\d", "[0-9]")  # other scripts' digits would match, and then fail to convert


def name_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def as_text(value: Any) -> str:
    """One spelling for a category or a label, whichever format held it. Empty if it is missing."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.replace("\u00a0", " ").strip("\0").strip())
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
    return text.split(".")[0] if re.fullmatch(r"-?(0|[1-9]\d*)\.0", text) else text


def distinct_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A code for each cell and the `category_text` of each code, at the cost of the distinct cells."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, np.array([category_text(value) for value in values], dtype=object)


def _strings(column: pd.Series) -> pd.Series:
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(as_text)
    return column.astype("string[pyarrow]").fillna("")


def _bare(text: pd.Series) -> pd.Series:
    """Without currency signs, and with a plain minus in front."""
    text = text.str.replace("[−–]", "-", regex=True).str.replace(f"[$€£¥₹]|^[{_BLANKS}\t]+", "", regex=True)
    text = text.str.strip().str.replace(r"^\((.*\d)\)$", r"-\1", regex=True)
    return text.str.replace(r"^([\d.,]*\d)-$", r"-\1", regex=True).str.replace(r"^- +", "-", regex=True)


def _read(text: pd.Series, mark: str) -> np.ndarray:
    percent = text.str.endswith("%").to_numpy(bool)
    text = text.str.rstrip("%" + _BLANKS)
    valid = text.str.fullmatch(_pattern(mark)).to_numpy(bool)
    digits = text[valid].str.replace(rf"[^\d{mark}eE+-]", "", regex=True).str.replace(",", ".")
    values = np.full(len(text), np.nan)
    values[valid] = _floats(digits)
    return np.where(percent, values / 100, values)


def _floats(text: pd.Series) -> np.ndarray:
    return text.str.removeprefix("+").astype("float64[pyarrow]").to_numpy(float)


def decimal_mark(frame: pd.DataFrame) -> str | None:
    """The mark that the table's numbers show, if any of them can be read in only one way."""
    votes = {".": 0, ",": 0}
    for _, column in frame.head(5000).items():
        if pd.api.types.is_numeric_dtype(column):
            continue
        text = _strings(column)
        text = text[text.str.contains(r"\d")]
        if not text.str.contains("[.,]").any():
            continue
        text = _bare(text).str.rstrip("%" + _BLANKS)
        fits = {mark: text.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in votes}
        if (fits["."] | fits[","]).mean() > 0.9:
            votes["."] += int((fits["."] & ~fits[","]).sum())
            votes[","] += int((fits[","] & ~fits["."]).sum())
    return max(votes, key=lambda mark: votes[mark]) if any(votes.values()) else None


def usual_mark(frame: pd.DataFrame) -> str | None:
    """A point, where only forms like 1.234 occur. 1,234 stays in doubt."""
    texts = (_strings(column) for _, column in frame.items() if pd.api.types.is_string_dtype(column.dtype))
    return None if any(text.str.contains(r"\d,\d{3}").any() for text in texts) else "."


def parse_numbers(table: Table, name: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column as floats, NaN where it has no number, and a mask of the cells that hold other text."""
    column = table.frame[name]
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    text = _strings(column)
    plain = text.str.fullmatch(_PLAIN if table.mark == "." else r"[+-]?[0-9]+").to_numpy(bool)
    values, other = np.full(len(text), np.nan), np.zeros(len(text), bool)
    values[plain] = _floats(text if plain.all() else text[plain])
    if plain.all():
        return values, other

    rest = np.flatnonzero(~plain)
    text = _bare(text.iloc[rest])
    read = _read(text, table.mark or ".")
    if table.mark is None:
        comma = _read(text, ",")
        for at in np.flatnonzero((read != comma) & ~np.isnan(read + comma))[:1]:
            raise InputError(
                f"{table.place(rest[at])}, column {name!r}: {text.iloc[at]!r} may be {read[at]:g} or "
                f"{comma[at]:g}; convert the column, or name the mark with --decimal . or --decimal ,"
            )
        read = np.where(np.isnan(read), comma, read)
    lower = text.str.lower()
    read[lower.str.fullmatch(_INFINITE).to_numpy(bool)] = np.inf
    values[rest] = read
    other[rest] = np.isnan(read) & ~lower.isin(_NO_NUMBER).to_numpy(bool)
    return values, other


def fits_other_mark(table: Table, name: Any) -> np.ndarray:
    """Which cells would be numbers under the decimal mark that the table does not use."""
    return ~np.isnan(_read(_bare(_strings(table.frame[name])), "." if table.mark == "," else ","))
