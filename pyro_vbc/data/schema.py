"""A schema says what inputs a classifier expects. It is fitted on training rows, and saved in the run."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.subgroups import Subgroups
from pyro_vbc.errors import listing, warn

Missing = Counter[tuple[str, str]]
"""Counts of the cells read as missing values, keyed by the cause ("empty" or "unseen") and the column."""


class Schema:
    kind: ClassVar[str]
    """The schema's key in schema.json."""
    subgroups: Subgroups | None = None
    """The subgroups within which the promises hold. Only a table can have any."""

    @property
    def only_text(self) -> str:
        """The name of the text column, if that column is the only feature. Otherwise empty."""
        return ""

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        """Encodes the inputs as the network reads them.

        Missing values are counted in `missing` if it is given. Otherwise they cause a warning at once.
        With `check_first`, every file is decoded now, so that a broken file is reported before training.
        """
        raise NotImplementedError

    def digest(self, rows: Rows, y: Tensor) -> str:
        """A hash of encoded rows and their labels, by which a run recognises a data set that it has seen."""
        return rows.digest(y)

    def undated(self, rows: Rows) -> Rows:
        """Encoded rows with one value in place of all their dates. Rows that have none are unchanged."""
        return rows

    def remembered_hashes(self, rows: Rows, extras: Mapping[str, np.ndarray]) -> np.ndarray:
        """The hashes by which `recognises` finds these rows again. `extras` come from `group_duplicates`."""
        hashes = rows.hashes()[~extras["common"]]
        undated = self.undated(rows)
        return np.union1d(hashes, hashes if undated is rows else undated.hashes()[~extras["common_undated"]])

    def recognises(self, rows: Rows, remembered: np.ndarray) -> np.ndarray:
        """[N] booleans that mark the remembered rows, and rows that differ from one only in their dates."""
        is_known = np.isin(rows.hashes(), remembered)
        undated = self.undated(rows)
        return is_known if undated is rows else is_known | np.isin(undated.hashes(), remembered)

    def averaged(self, sample: Tensor, units: np.ndarray | None = None) -> Tensor:
        """Encoded rows without their rare numbers, so that a run may save their quantiles."""
        return sample

    def summary(self) -> list[str]:
        """How the inputs are read, as lines for the user."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved)


def warn_of_missing_cells(missing: Missing) -> None:
    """Warns once of all the cells that were read as missing values."""
    totals = []
    columns = []
    for cause, description in (("empty", "empty {}"), ("unseen", "{} with a category not learnt")):
        counts = {
            column: count for (cell_cause, column), count in missing.items() if cell_cause == cause and count
        }
        if counts:
            total = sum(counts.values())
            totals.append(f"{total} {description.format('cell' if total == 1 else 'cells')}")
            columns.append(f"in {listing(counts)}")
    if totals:
        warn(
            f"{' and '.join(totals)} ({'; '.join(columns)}): "
            "each was read as a missing value, and no row was dropped"
        )
