"""What is known of rows beside their inputs and their labels."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Metadata:
    """Each field has a value for each of N rows, or is None."""

    # What the user gives.
    group: np.ndarray | None = None
    time: np.ndarray | None = None
    """Each row's rank in time."""
    weight: np.ndarray | None = None
    rater: np.ndarray | None = None
    selection: np.ndarray | None = None
    """The probability with which each row was drawn from its source, or CHOSEN. None means all at random."""

    # What screening finds.
    is_random: np.ndarray | None = None
    """Marks the rows that together are a simple random sample of the source. None means that all are."""
    unit: np.ndarray | None = None
    """Numbers the sets of rows that no split may separate."""
    is_common: np.ndarray | None = None
    is_common_undated: np.ndarray | None = None
    """Mark the rows that new data will repeat by chance, with their dates and without them."""
    answers: np.ndarray | None = None
    """For each item, a list of its raters' answers as (rater, label, position among the rows read)."""
    labelled_position: np.ndarray | None = None
    """Each row's position among the labelled rows that were read."""

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, **{name: values[rows] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that are not None, by name."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def units(self, num_rows: int) -> np.ndarray:
        """[N], each row's unit. Before screening, each row is a unit of its own."""
        return np.arange(num_rows) if self.unit is None else self.unit

    def random_rows(self, num_rows: int) -> np.ndarray:
        """The positions of the rows that may calibrate a model, test it or describe the source."""
        return np.arange(num_rows) if self.is_random is None else np.flatnonzero(self.is_random)
