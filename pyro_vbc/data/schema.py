"""A schema says what inputs a classifier expects. It is fitted on training rows, and saved in the run."""

from collections import Counter
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.metadata import Metadata
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.subgroups import Subgroups
from pyro_vbc.errors import InputError, listing, warn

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

    def subgroups_of(self, rows: Rows) -> np.ndarray:
        """[N], the code of each encoded row's subgroup. Without subgroups, all rows have the code 0."""
        if self.subgroups is None:
            return np.zeros(len(rows), np.int16)
        if rows.subgroups is None:
            raise InputError(
                f"the sets and the error bound depend on a row's {listing(self.subgroups.columns)}: "
                "give every column of the subgroups, even one that is not learnt from"
            )
        return rows.subgroups

    def digest(self, rows: Rows, y: Tensor) -> str:
        """A hash of encoded rows and their labels, by which a run recognises a data set that it has seen."""
        return rows.digest(y)

    def undated(self, rows: Rows) -> Rows:
        """Encoded rows with one value in place of all their dates. Rows that have none are unchanged."""
        return rows

    def remembered_hashes(self, rows: Rows, metadata: Metadata, hashes: np.ndarray) -> np.ndarray:
        """The hashes by which `recognises` finds these screened rows again. `hashes` are all of theirs."""
        assert metadata.is_common is not None and metadata.is_common_undated is not None
        hashes = hashes[~metadata.is_common]
        undated = self.undated(rows)
        if undated is rows:
            return np.unique(hashes)
        return np.union1d(hashes, undated.hashes()[~metadata.is_common_undated])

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
