"""A column of measurements or counts."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.cells import distinct_texts, fits_other_mark, parse_numbers
from pyro_vbc.data.columns.base import Column, Ignored
from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|key|index|idx|no|nr|row)\.?$|^id[\W_]|^unnamed)|[a-z]I[Dd]$")


@dataclass(frozen=True)
class Number(Column):
    kind = "number"

    has_gaps: bool = False
    """Whether it had empty cells in training. If so, the network is told where they are."""

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        cells = table.frame[name]
        if cells.dtype.kind in "bmM" or isinstance(cells.dtype, pd.CategoricalDtype):
            return None
        values, other = parse_numbers(table, name)
        if other.any():
            _check_numeric(table, name, values, other)
        return None if other.any() or _are_codes(cells) else _number_column(name, values)

    @property
    def fields(self) -> list[Column]:
        return [self]

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        values, other = parse_numbers(table, name)
        if other.any():
            raise _not_a_number(table, name, other)
        missing["empty", self.name] += check_finite(
            values[:, None], lambda row: f"{table.place(row)}, column {name!r}"
        )
        return [values]

    def describe(self) -> str:
        return "number" + ", some empty" * self.has_gaps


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
        return Ignored(name, "empty")
    if present.min() == present.max() and not gaps:
        return Ignored(name, "constant")
    if len(present) >= 10 and np.isfinite(present).all() and (present == present.round()).all():
        distinct = len(np.unique(present)) == len(present)
        # Held-out rows leave holes in a running number, so it need not be quite consecutive.
        running = len(present) >= 30 and np.ptp(present) < 1.6 * len(present)
        in_order = bool((np.diff(present) > 0).all())
        if distinct and (_ID_NAME.search(name) or (running and in_order)):
            return Ignored(name, "an ID")
    return Number(name, has_gaps=gaps)


def _check_numeric(table: Table, name: str, values: np.ndarray, other: np.ndarray) -> None:
    """Measurements with a few stray cells must not quietly turn into categories."""
    numbers = values[np.isfinite(values)]
    fractions, stray = bool((numbers != numbers.round()).any()), int(other.sum())
    # Whole numbers among much text are more likely codes, such as ticket numbers.
    mostly = len(numbers) >= (stray if fractions else 4 * stray) or table.frame[name][other].nunique() <= 2
    respelt = int((other & fits_other_mark(table, name)).sum())
    if (mostly and (fractions or len(np.unique(numbers)) > 20)) or respelt > 0.9 * stray:
        raise _not_a_number(table, name, other, f", or leave the column out with --ignore {name!r}")


def _not_a_number(table: Table, name: Any, other: np.ndarray, hint: str = "") -> InputError:
    at = int(other.argmax())
    mark = f" with the decimal mark {table.mark!r}" if fits_other_mark(table[[at]], name)[0] else ""
    return InputError(
        f"{table.place(at)}, column {name!r}: "
        f"{str(table.frame[name].iloc[at])[:60]!r} is not a number{mark}; "
        f"correct or empty the cell{hint}"
    )


def check_finite(values: np.ndarray, place: Callable[[int], str]) -> int:
    """Refuses infinity, and returns the number of NaNs. `place` names a row for the message."""
    if values.dtype.kind != "f" or not values.size:
        return 0
    with np.errstate(all="ignore"):
        # One quick pass settles the usual case.
        flat = values.reshape(-1) if values.flags.c_contiguous else None
        if flat is not None and np.einsum("i,i->", flat, flat) < _FLOAT32_MAX:
            return 0
        rows = np.flatnonzero(((values > _FLOAT32_MAX) | (values < -_FLOAT32_MAX) | np.isinf(values)).any(1))
    if len(rows):
        raise InputError(
            f"{place(rows[0])} holds infinity or a value too large for float32: correct or empty it"
        )
    return int(np.isnan(values).sum())
