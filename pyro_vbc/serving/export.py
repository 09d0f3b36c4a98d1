"""Writes a run as an MLflow model of the pyfunc flavour. Nothing in it is pickled."""

import re
import shutil
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import pyro_vbc.guides
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, import_extra
from pyro_vbc.predictor.batch import probability_columns
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.shortfall import warn_if_nothing_can_be_accepted
from pyro_vbc.serving import pyfunc
from pyro_vbc.store import folder as store
from pyro_vbc.utils.files import scratch_folder


def check_destination(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already, and an MLflow model needs a new or empty folder")
    if not path.resolve().parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")


def to_mlflow(
    predictor: Predictor,
    path: Path,
    max_error: float,
    coverage: float,
    own_parts: dict[str, Path],
    costs: np.ndarray | None = None,
) -> None:
    """`own_parts` has the file of each part that is the user's own, by the name that `load` gives it."""
    mlflow_pyfunc = import_extra("mlflow.pyfunc", "mlflow", "export --mlflow")
    check_destination(path)
    signature = _signature(predictor, {"max_error": max_error, "coverage": coverage, "check_batch": True})
    warn_if_nothing_can_be_accepted(predictor, predictor.policy(coverage, max_error, costs), max_error)
    destination = path.resolve()
    # The model is built beside its place, so that it appears whole or not at all.
    with scratch_folder(destination) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example was not provided")  # a run holds no rows
        data = scratch / "classifier"
        store.save(predictor, data / pyfunc.RUN)
        if costs is not None:
            np.save(data / pyfunc.COSTS, costs, allow_pickle=False)
        for kind, file in own_parts.items():
            shutil.copyfile(file, data / f"{kind}.py")
        mlflow_pyfunc.save_model(
            scratch / "model",
            loader_module=pyfunc.__name__,
            data_path=str(data),
            code_paths=[str(_copy_of_package(scratch))],
            signature=signature,
            pip_requirements=_requirements(predictor),
            metadata={"max_error": max_error, "coverage": coverage, "classes": predictor.task.names},
        )
        if destination.is_dir():
            destination.rmdir()  # Windows cannot rename onto a folder, even an empty one
        (scratch / "model").rename(destination)


def _signature(predictor: Predictor, defaults: dict[str, float]) -> Any:
    """The inputs have names and any type, so that our reader judges each cell.

    If they had types, MLflow would refuse a whole batch for one malformed cell, and whole numbers for floats.
    `defaults` are those of the parameters that a request may set.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    task = predictor.task
    types = {bool: DataType.boolean, int: DataType.long, float: DataType.double, str: DataType.string}
    class_types = {types[type(label)] for label in task.classes}
    if len(class_types) > 1:
        raise InputError("MLflow needs classes of one type, and these mix numbers and text: train on texts")
    class_type = class_types.pop()
    outputs = {
        "label": class_type if task.is_multiclass else Array(class_type),
        "confidence": DataType.float,
        "set": Array(class_type),
        "ood_score": DataType.float,
        "ood": DataType.boolean,
        "accept": DataType.boolean,
        "reason": DataType.string,
        "expected_cost": DataType.float,
    }
    outputs |= dict.fromkeys(probability_columns(task), DataType.float)
    inputs = Schema([ColSpec(AnyType(), name) for name in _input_columns(predictor)])
    return ModelSignature(
        None if pyfunc.reads_matrix(predictor) else inputs,  # with names, MLflow would refuse a bare matrix
        Schema([ColSpec(column_type, name) for name, column_type in outputs.items()]),
        ParamSchema([ParamSpec(name, types[type(value)], value) for name, value in defaults.items()]),
    )


def _input_columns(predictor: Predictor) -> list[str]:
    schema = predictor.schema
    if isinstance(schema, ImageSchema):
        if schema.white is None:
            raise InputError(
                "an MLflow model takes image files, and this run was trained on normalised arrays"
            )
        return [pyfunc.IMAGE_COLUMN]
    assert isinstance(schema, TableSchema)
    names = [column.name for column in schema.used]
    subgroup_columns = schema.subgroups.columns if schema.subgroups else []
    return list(dict.fromkeys([*names, *subgroup_columns]))


def _copy_of_package(folder: Path) -> Path:
    """The package as a wheel lays it out. With it, the model needs no pyro-vbc from an index."""
    package = folder / "pyro_vbc"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(__file__).parents[1], package, ignore=ignore)
    shutil.copytree(pyro_vbc.guides.__path__[0], package / "guides", ignore=ignore, dirs_exist_ok=True)
    return package


def _requirements(predictor: Predictor) -> list[str]:
    """The package's dependencies, at the versions that are installed here."""
    required = [line for line in metadata.requires("pyro-vbc") or () if "extra ==" not in line]
    names = {re.split(r"[^\w.-]", line)[0] for line in required}
    # Left alone, MLflow would ask for its full package, which may not fit the versions beside the skinny one.
    names.add("mlflow" if any(metadata.distributions(name="mlflow")) else "mlflow-skinny")
    if "timm:" in predictor.plan.encoder:
        names.add("timm")
    # A local version, as in 2.9.0+cpu, is on no public index.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names)]
