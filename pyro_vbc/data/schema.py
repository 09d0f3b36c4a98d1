"""What a classifier expects of its inputs. It is fitted on training rows and saved with the weights."""

from collections import Counter
from typing import Any, ClassVar, Self

from torch import Tensor

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import listing, warn

Missing = Counter[tuple[str, str]]
"""Cells that were read as missing values, by their cause ("empty" or "unseen") and their column."""


class Schema:
    kind: ClassVar[str]
    """Its key in schema.json."""

    @property
    def only_text(self) -> str:
        """The name of a text column, if nothing else is learnt from."""
        return ""

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        """Missing values are counted in `missing`, or else warned of at once.

        With `check_first` every file is decoded now, so that a broken one is named before training.
        """
        raise NotImplementedError

    def digest(self, rows: Rows, y: Tensor) -> str:
        """The hash by which a run knows a whole set of encoded rows and their labels again."""
        return rows.digest(y)

    def summary(self) -> list[str]:
        """How the inputs are read, as lines for the user."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved)


def warn_of(missing: Missing) -> None:
    parts = []
    for cause, cells in (("empty", "empty cells"), ("unseen", "cells with a category not learnt")):
        if counts := {column: count for (own, column), count in missing.items() if own == cause and count}:
            parts.append((f"{sum(counts.values())} {cells}", counts))
    if parts:
        counted = " and ".join(text for text, _ in parts)
        columns = "; ".join(f"in {listing(counts)}" for _, counts in parts)
        warn(f"{counted} ({columns}): each was read as a missing value, and no row was dropped")
