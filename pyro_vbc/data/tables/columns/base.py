"""The base class of the column kinds. It says how a column is detected, encoded, described and saved."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing

ONLY_FOR_SUBGROUPS = "it only gives the subgroups"
OF_ANSWERS = "it describes an answer, not an item"


@dataclass(frozen=True)
class Column:
    """One column of a table. Its dataclass fields are fitted on training rows and saved in schema.json."""

    kind: ClassVar[str]

    name: str
    note: str = ""
    """Text for the summary: why the column is ignored, or a detail of how it is read."""

    @classmethod
    def detect(cls, table: Table, name: str) -> "Column | None":
        """The column fitted to these training rows, or None if it is of another kind."""
        raise NotImplementedError

    def fitted(self, table: Table) -> "Column":
        """Finishes the fit. A kind overrides this if its fit is too slow to be part of `detect`."""
        return self

    def without_private_values(self, table: Table, units: np.ndarray | None) -> "Column":
        """The column as a run may save it. A kind overrides this if it keeps the text of any cell.

        `units` [N] number the sets of training rows that belong together, as a patient's rows do.
        """
        return self

    @property
    def left_out_by_guess(self) -> bool:
        """Whether the column is ignored for a reason that the user may want to overrule."""
        return not self.learnt and self.note not in ("constant", "empty", ONLY_FOR_SUBGROUPS, OF_ANSWERS)

    @property
    def fields(self) -> list["Column"]:
        """The `Number` and `Category` inputs that the column gives the network. Each has a unique name."""
        return []

    @property
    def slots(self) -> int:
        """How many values a text column takes in an encoded row. They come after all the fields."""
        return 0

    @property
    def learnt(self) -> bool:
        """Whether the network gets any input from this column."""
        return bool(self.slots or self.fields)

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        """The values [N] of each field, with NaN for empty. `name` is the column's name in `table`."""
        return []

    def encode_cell(self, cell: Any) -> float | None:
        """A fast path for a column of one field: the value that `encode` would give for this cell.

        Returns None if the cell cannot be understood without the rest of its column.
        """
        return None

    def describe(self) -> str:
        """How the column is read, for the summary that the user sees."""
        return self.kind if self.fields else f"ignored: {self.note}"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class Ignored(Column):
    """A column with nothing to learn from. Its note says why."""

    kind = "ignored"
