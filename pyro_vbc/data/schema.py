"""What a run expects of its inputs and labels. It is fitted on training rows and saved with the weights."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pyro_vbc.data.columns import Column
from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.labels import LabelSchema
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.table_schema import Oddities, TableSchema


def holds_images(inputs: Inputs) -> bool:
    if isinstance(inputs, DatasetItems):
        return inputs.input(0).ndim > 1
    return isinstance(inputs, ImageFiles) or (isinstance(inputs, np.ndarray) and inputs.ndim > 2)


@dataclass(frozen=True)
class Schema:
    inputs: TableSchema | ImageSchema
    labels: LabelSchema

    def encode(self, inputs: Inputs, oddities: Oddities | None = None, check_first: bool = False) -> Rows:
        """Empty cells and new categories are counted in `oddities`, or else warned of at once."""
        if isinstance(self.inputs, ImageSchema):
            return self.inputs.encode(inputs, check_first)
        counts = oddities or Oddities()
        rows = self.inputs.encode(inputs, counts)
        if oddities is None:
            counts.report()
        return rows

    def to_json(self) -> dict[str, Any]:
        kind = "images" if isinstance(self.inputs, ImageSchema) else "table"
        return {kind: asdict(self.inputs), "labels": asdict(self.labels)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        labels = LabelSchema(**saved["labels"])
        if "images" in saved:
            return cls(ImageSchema(**saved["images"]), labels)
        columns = [Column(**column) for column in saved["table"]["columns"]]
        return cls(TableSchema(**saved["table"] | {"columns": columns}), labels)
