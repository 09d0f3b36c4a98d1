"""What a kind of column states: how it is recognised, encoded, described and saved."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Missing


@dataclass(frozen=True)
class Column:
    """Its dataclass fields are what it learnt from the training rows, and are saved in schema.json."""

    kind: ClassVar[str]

    name: str
    note: str = ""

    @classmethod
    def detect(cls, table: Table, name: str) -> "Column | None":
        """The column fitted to these training rows, or None if it is of another kind."""
        raise NotImplementedError

    def fitted(self, table: Table) -> "Column":
        """For a kind whose fit is too slow to be part of `detect`."""
        return self

    @property
    def left_out_by_guess(self) -> bool:
        return not self.learnt and self.note not in ("constant", "empty")

    @property
    def fields(self) -> list["Column"]:
        """The `Number` and `Category` inputs that it gives the network, each with a name of its own."""
        return []

    @property
    def slots(self) -> int:
        """The number of places that a text takes, after all fields of an encoded row."""
        return 0

    @property
    def learnt(self) -> bool:
        return bool(self.slots or self.fields)

    def encode(self, table: Table, name: Any, missing: Missing) -> list[np.ndarray]:
        """The values [N] of each field, with NaN for empty. `name` is this table's own for the column."""
        return []

    def encode_cell(self, cell: Any) -> float | None:
        """What `encode` gives for a cell whose meaning is plain, in a column of one field. Else None."""
        return None

    def describe(self) -> str:
        return self.kind if self.fields else f"ignored: {self.note}"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class Ignored(Column):
    """A column with nothing to learn from. Its note says why."""

    kind = "ignored"

    @classmethod
    def detect(cls, table: Table, name: str) -> Column:
        return cls(name, "an ID or a name")
