"""Brings a saved run of any released format up to date, one format after the other."""

from typing import Any

from torch import Tensor

from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store import format1, format6, format7

Json = dict[str, Any]

RELEASED_FORMATS = {1: format1, 6: format6, 7: format7}
"""Each module converts its format to the next. Formats 2 to 5 were never released."""


def upgrade_json(version: int, config: Json, schema: Json) -> tuple[Json, Json]:
    """The contents of config.json and schema.json, in the current format."""
    for number, migration in RELEASED_FORMATS.items():
        if version <= number:
            config, schema = migration.migrate_json(config, schema)
    return config, schema


def upgrade_tensors(version: int, tensors: dict[str, Tensor], predictor: Predictor) -> dict[str, Tensor]:
    """The contents of weights.safetensors, in the current format. `predictor` is built but not yet loaded."""
    for number, migration in RELEASED_FORMATS.items():
        if version <= number:
            tensors = migration.migrate_weights(tensors, predictor)
    return tensors
