"""Decides, from training rows, whether a column holds numbers, categories or nothing to learn from."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyro_vbc.data.cells import distinct_texts, fits_other_mark, parse_numbers
from pyro_vbc.data.examples import Table
from pyro_vbc.errors import InputError

MAX_LEVELS = 500
"""A column keeps this many of its most frequent categories."""

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?\.?[- ][^\W\d]{3,9}\.?[- ,]+\d{2,4}"
    r"|[^\W\d]{3,9}\.? \d\d?, \d{4})([ T].*)?|\d\d?:\d\d(:\d\d)?.{0,10}"
)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|key|index|idx|no|nr|row)\.?$|^id[\W_]|^unnamed)|[a-z]I[Dd]$")


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "category", "ignored"]
    levels: list[str] = field(default_factory=list)
    has_gaps: bool = False
    """A number column had empty cells in training, so the network is told where they are."""
    note: str = ""

    def describe(self) -> str:
        if self.kind == "category":
            return f"{len(self.levels)} categories{self.note}"
        return (
            f"ignored: {self.note}" if self.kind == "ignored" else "number" + ", some empty" * self.has_gaps
        )


def infer_column(table: Table, name: str) -> Column:
    cells = table.frame[name]
    if cells.dtype.kind in "mM":
        return Column(name, "ignored", note="dates or times")
    if cells.dtype.kind != "b" and not isinstance(cells.dtype, pd.CategoricalDtype):
        values, other = parse_numbers(table, name)
        if not other.any() and not _are_codes(cells):
            return _number_column(name, values)
        _refuse_spoilt_numbers(table, name, values, other)
    return _text_column(name, cells)


def _are_codes(cells: pd.Series) -> bool:
    """Digits with leading zeros, such as postcodes, name things and do not count them."""
    if pd.api.types.is_numeric_dtype(cells):
        return False
    texts = pd.Series(distinct_texts(cells.head(5000))[1], dtype=str)
    texts = texts[texts != ""]
    padded = texts.str.fullmatch(r"0\d+")
    # One stray "05" among counts does not make them codes. Codes share a width, or many are padded.
    return bool(
        padded.any() and (padded.mean() > 0.2 or (texts.str.len().nunique() == 1 and len(texts.iloc[0]) > 2))
    )


def _number_column(name: str, values: np.ndarray) -> Column:
    present = values[~np.isnan(values)]
    gaps = len(present) < len(values)
    if not len(present):
        return Column(name, "ignored", note="empty")
    if present.min() == present.max() and not gaps:
        return Column(name, "ignored", note="constant")
    if len(present) >= 10 and np.isfinite(present).all() and (present == present.round()).all():
        distinct = len(np.unique(present)) == len(present)
        # Held-out rows leave holes in a running number, so it need not be quite consecutive.
        running = len(present) >= 30 and np.ptp(present) < 1.6 * len(present)
        in_order = bool((np.diff(present) > 0).all())
        if distinct and (_ID_NAME.search(name) or (running and in_order)):
            return Column(name, "ignored", note="an ID")
    return Column(name, "number", has_gaps=gaps)


def _refuse_spoilt_numbers(table: Table, name: str, values: np.ndarray, other: np.ndarray) -> None:
    """Measurements with a few stray cells must not quietly turn into categories."""
    numbers = values[np.isfinite(values)]
    if not other.any():
        return
    fractions, stray = bool((numbers != numbers.round()).any()), int(other.sum())
    # Whole numbers among much text are more likely codes, such as ticket numbers.
    mostly = len(numbers) >= (stray if fractions else 4 * stray) or table.frame[name][other].nunique() <= 2
    respelt = int((other & fits_other_mark(table, name)).sum())
    if (mostly and (fractions or len(np.unique(numbers)) > 20)) or respelt > 0.9 * stray:
        raise not_a_number(table, name, other, f", or leave the column out with --ignore {name!r}")


def not_a_number(table: Table, name: Any, other: np.ndarray, mend: str = "") -> InputError:
    at = int(other.argmax())
    mark = f" with the decimal mark {table.mark!r}" if fits_other_mark(table[[at]], name)[0] else ""
    return InputError(
        f"{table.place(at)}, column {name!r}: "
        f"{str(table.frame[name].iloc[at])[:60]!r} is not a number{mark}; "
        f"correct or empty the cell{mend}"
    )


def _text_column(name: str, cells: pd.Series) -> Column:
    try:
        codes, texts = distinct_texts(cells)
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists or other objects: give one value a cell") from error
    counts = pd.Series(np.bincount(codes), index=texts).groupby(level=0).sum().drop("", errors="ignore")
    filled = int(counts.sum())
    if not filled:
        return Column(name, "ignored", note="empty")
    if len(counts) == 1 and filled == len(cells):
        return Column(name, "ignored", note="constant")
    if np.mean([bool(_DATE.fullmatch(text)) for text in counts.index[:200]]) > 0.9:
        return Column(name, "ignored", note="dates or times")
    kept = counts.sort_values(ascending=False, kind="stable").head(MAX_LEVELS)
    if len(counts) > 10:
        kept = kept[kept > 1]
        if len(counts) > filled / 2 or kept.sum() < filled / 4:
            return Column(name, "ignored", note="an ID or free text")
    note = f"; {len(counts) - len(kept)} rarer ones count as empty" if len(kept) < len(counts) else ""
    return Column(name, "category", levels=sorted(kept.index), note=note)
