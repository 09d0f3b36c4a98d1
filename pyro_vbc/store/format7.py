"""Opens runs of format 7."""

from typing import Any

import numpy as np
from torch import Tensor

from pyro_vbc.data.privacy import is_free_text
from pyro_vbc.data.tables.columns.category import Category
from pyro_vbc.data.tables.numbers import Notation
from pyro_vbc.predictor.predictor import Predictor

Json = dict[str, Any]


def migrate_json(saved: Json, schema: Json) -> tuple[Json, Json]:
    if "table" not in schema:
        return saved, schema
    table = schema["table"]
    columns = [_column(dict(column), table["decimal"]) for column in table["columns"]]
    return saved, schema | {"table": table | {"columns": columns}}


def _column(column: Json, decimal: str | None) -> Json:
    """Free text among the categories is hashed, and each column of numbers gets the table's decimal mark."""
    if column["kind"] == "category":
        category = Category(column["name"], column["note"], column["levels"])
        return category.with_hashes(list(map(is_free_text, category.levels))).to_json()
    if column["kind"] not in ("number", "quantity", "duration"):
        return column
    # Numbers with a unit had no part in the table's mark.
    mark = decimal or ("" if column["kind"] == "quantity" else ".")
    notation = Notation(mark, "." if mark == "." else None, largest=column.pop("largest", 0.0))
    return column | {"notation": notation}


def migrate_weights(old: dict[str, Tensor], predictor: Predictor) -> dict[str, Tensor]:
    """The column profile's two lowest quantiles show how small a column's numbers may be."""
    magnitudes = predictor.cell_limits.magnitudes
    quantiles = old["profile.marks"][: len(magnitudes.offsets)]
    if len(quantiles):
        lowest, first_decile = (quantiles[:, :2].T + magnitudes.offsets).double().numpy()
        magnitudes.set_smallest(np.maximum(lowest, 0), first_decile)
    return old | magnitudes.state_dict(prefix="cell_limits.magnitudes.")
