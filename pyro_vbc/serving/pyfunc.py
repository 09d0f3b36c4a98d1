"""What MLflow loads. An exported model names this module, and carries its own copy of the package."""

import base64
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_vbc.data.examples import ImageFiles
from pyro_vbc.data.images.decode import Embedded
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.errors import InputError
from pyro_vbc.estimator import VBClassifier

RUN = "run"
SETTINGS = "decide.json"
IMAGE_COLUMN = "image"


class Decider:
    """Answers with `decide`, at the error bound and the coverage of the export."""

    def __init__(self, classifier: VBClassifier, settings: dict[str, float]) -> None:
        self.classifier = classifier
        self.settings = settings

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        from mlflow.exceptions import MlflowException

        inputs: Any = model_input
        if isinstance(self.classifier._predictor.schema, ImageSchema):
            inputs = ImageFiles(
                [Embedded("the image", _file_bytes(cell)) for cell in model_input[IMAGE_COLUMN]]
            )
        try:
            answers = self.classifier.decide(inputs, **self.settings)
        except InputError as error:  # MLflow's server then answers with the status 400
            raise MlflowException.invalid_parameter_value(str(error)) from error
        return answers.set_axis(model_input.index)


def _file_bytes(cell: object) -> bytes:
    """JSON carries a file as base64. A text is never taken for a path, so a caller cannot read our files."""
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    with suppress(ValueError, TypeError):
        return base64.b64decode(cell)  # type: ignore[arg-type]
    return b""


def _load_pyfunc(data_path: str) -> Decider:
    """MLflow calls this with the model's data folder."""
    folder = Path(data_path)
    own_parts: dict[str, Any] = {file.stem: file for file in folder.glob("*.py")}
    classifier = VBClassifier.load(folder / RUN, **own_parts)
    return Decider(classifier, json.loads((folder / SETTINGS).read_text("utf-8")))
