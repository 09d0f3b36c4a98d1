"""What MLflow loads. An exported model names this module, and carries its own copy of the package."""

import base64
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import ImageFiles, Inputs
from pyro_vbc.data.images.decode import Embedded
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, listing
from pyro_vbc.predictor.batch import decide_all, probability_columns
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.terms import Terms
from pyro_vbc.store import folder as store
from pyro_vbc.utils.devices import in_float32

RUN = "run"
COSTS = "costs.npy"
IMAGE_COLUMN = "image"
_SPARK_ZONE = "spark.sql.session.timeZone"


class Decider:
    """Answers with the columns of `decide`, and then each class's probability."""

    def __init__(self, predictor: Predictor, costs: np.ndarray | None) -> None:
        self.predictor = predictor
        self.costs = costs

    @in_float32()
    def predict(self, model_input: Any, params: dict[str, Any]) -> pd.DataFrame:
        """MLflow fills in the signature's defaults for the `params` that a request leaves out."""
        from mlflow.exceptions import MlflowException

        schema = self.predictor.schema
        try:
            rows = (
                _matrix(model_input, schema) if reads_matrix(self.predictor) else _one_row_each(model_input)
            )
            if isinstance(schema, ImageSchema):
                inputs: Inputs = ImageFiles(
                    [Embedded("the image", _file_bytes(cell)) for cell in rows[IMAGE_COLUMN]]
                )
            else:
                inputs = as_inputs(_with_spark_zone(rows, schema))
            terms = Terms.checked(self.predictor.task, costs=self.costs, **params)
            answers, probs = decide_all(self.predictor, inputs, rows.index, terms)
        except InputError as error:  # MLflow's server then answers with the status 400
            raise MlflowException.invalid_parameter_value(str(error)) from error
        probabilities = pd.DataFrame(probs, rows.index, probability_columns(self.predictor.task))
        return pd.concat([answers, probabilities], axis=1)


def reads_matrix(predictor: Predictor) -> bool:
    """Whether the model was trained on columns without names."""
    return isinstance(predictor.schema, TableSchema) and not predictor.schema.named


def _matrix(rows: Any, schema: Any) -> pd.DataFrame:
    """The columns x0, x1 and so on. Columns without names, or with numbers for names, match by position."""
    names = [column.name for column in schema.columns]
    if isinstance(rows, Mapping):
        rows = {name: np.atleast_1d(cells) for name, cells in rows.items()}
    try:
        frame = pd.DataFrame(rows).rename(columns=str)
    except (ValueError, TypeError) as error:
        raise InputError(f"the request is no matrix: {error}") from error
    if list(frame.columns) == list(map(str, range(len(names)))):
        return frame.set_axis(names, axis=1)
    if not set(names) <= set(frame.columns):
        raise InputError(f"the model needs rows of {len(names)} values, or the columns {listing(names)}")
    return frame[names]


def _one_row_each(frame: pd.DataFrame) -> pd.DataFrame:
    """MLflow hands over a request's lists of texts as one row, with a whole list in each cell."""
    if len(frame) != 1 or not any(map(_is_list_of_texts, frame.iloc[0])):
        return frame
    cells = frame.iloc[0]
    lengths = {len(cell) if _is_list_of_texts(cell) else None for cell in cells}
    return pd.DataFrame(cells.to_dict()) if len(lengths) == 1 else frame


def _is_list_of_texts(cell: object) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)


def _with_spark_zone(rows: pd.DataFrame, schema: Any) -> pd.DataFrame:
    """Spark hands over timestamps without their zone, on the clock of its session."""
    task = sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None
    zoned = {column.name for column in schema.used if getattr(column, "zone", "")}
    names = [name for name in zoned if pd.api.types.is_datetime64_dtype(rows[name])]
    if task is None or not names:
        return rows
    zone = task.getLocalProperty(_SPARK_ZONE)
    if not zone:
        raise InputError(
            f"Spark does not name the time zone of {listing(names)}: set {_SPARK_ZONE}, for example to UTC"
        )
    # In the hour that is repeated when summer time ends, the two readings cannot be told apart.
    return rows.assign(**{name: rows[name].dt.tz_localize(zone, ambiguous=False) for name in names})


def _file_bytes(cell: object) -> bytes:
    """JSON carries a file as base64. A text is never taken for a path, so a caller cannot read our files."""
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    with suppress(ValueError, TypeError):
        return base64.b64decode(cell)  # type: ignore[arg-type]
    return b""


@in_float32()
def _load_pyfunc(data_path: str) -> Decider:
    """MLflow calls this with the model's data folder."""
    folder = Path(data_path)
    own_parts: dict[str, Any] = {file.stem: file for file in folder.glob("*.py")}
    costs = np.load(folder / COSTS) if (folder / COSTS).exists() else None
    return Decider(store.load(folder / RUN, **own_parts), costs)
