"""The run folder. Opening one unpickles nothing and runs no code. docs/runs.md describes the format."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pyro_vbc import __version__, encoders
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.splits import Split
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.spec import Backbone
from pyro_vbc.errors import InputError, is_out_of_memory, listing
from pyro_vbc.plugins.custom import check_same_parts, fingerprints, passed_again
from pyro_vbc.predictor.build import build_network
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.predictor import Predictor, TrainingLabels
from pyro_vbc.predictor.record import TrainingRecord
from pyro_vbc.predictor.row_summary import RowSummary
from pyro_vbc.settings.config import CUSTOM, checked_config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.store import format1, migrations, private_paths
from pyro_vbc.tasks import task_from_json
from pyro_vbc.utils.devices import pick_device, seeded
from pyro_vbc.utils.files import locked, to_json, write_whole
from pyro_vbc.utils.tensor_files import copied_state, under, write_tensors

FORMAT_VERSION = 8
CONFIG, SCHEMA, WEIGHTS = "config.json", "schema.json", "weights.safetensors"
METRICS, REPORT, REPORT_DATA = "metrics.json", "report.html", "report.json"
CHECKPOINT = "checkpoint.safetensors"
FILES = (CONFIG, SCHEMA, WEIGHTS, METRICS, REPORT, REPORT_DATA)
_SAVING, _SAVED = ".saving", ".saved"


def is_taken(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*FILES, _SAVED))


def check_replaceable(folder: Path) -> None:
    """Refuses a place for a run where a file of the user's own has the name of one of a run's files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run is a folder: choose another")
    is_run = (folder / _SAVED).exists()
    with suppress(InputError):
        is_run = is_run or "format_version" in read_json(folder, CONFIG)
    # A damaged run still shows itself by its weights and its schema together.
    is_run = is_run or all((folder / name).exists() for name in (WEIGHTS, SCHEMA))
    present = [name for name in FILES if (folder / name).exists()]
    if present and not is_run:
        raise InputError(
            f"{folder} is no run, and a run there would replace {listing(present)}: choose another folder"
        )


def identity(folder: Path) -> dict[str, Any]:
    """What tells the run in this folder from any other that may replace it."""
    saved = _read_config(folder)
    return saved.get("sha256", saved)


def save(predictor: Predictor, folder: Path, overwrite: bool = False) -> None:
    check_replaceable(folder)
    with locked(folder):
        if is_taken(folder) and not overwrite:
            raise InputError(f"{folder} already holds a run: choose another folder, or pass overwrite=True")
        finish_saving(folder)
        shutil.rmtree(folder / _SAVING, ignore_errors=True)
        try:
            (folder / _SAVING).mkdir()
            _write(predictor, folder / _SAVING)
            # This one rename replaces the run: from here on, the files in that folder count.
            (folder / _SAVING).rename(folder / _SAVED)
        finally:
            shutil.rmtree(folder / _SAVING, ignore_errors=True)
        finish_saving(folder)


def finish_saving(folder: Path) -> None:
    """Moves a saved run's files into place, also after a save was killed. The caller holds the lock."""
    saved = folder / _SAVED
    if not saved.is_dir():
        return
    old, new = folder / WEIGHTS, saved / WEIGHTS
    # Metrics and reports describe the old weights, so they stay only if the weights do not change.
    if new.exists() and not (old.is_file() and _file_checksum(old) == _file_checksum(new)):
        for name in (METRICS, REPORT, REPORT_DATA):
            (folder / name).unlink(missing_ok=True)
    for name in (WEIGHTS, SCHEMA, CONFIG):
        if (saved / name).exists():
            (saved / name).replace(folder / name)
    shutil.rmtree(saved)


def _write(predictor: Predictor, folder: Path) -> None:
    split = {
        f"split.{name}": torch.tensor(rows, dtype=torch.int32)
        for name, rows in predictor.split.arrays().items()
    }
    write_tensors(folder / WEIGHTS, copied_state(predictor) | split)
    inputs = {predictor.schema.kind: predictor.schema.to_json()}
    schema = to_json(inputs | {"labels": predictor.task.to_json()}).encode()
    config = {
        "format_version": FORMAT_VERSION,
        "written_by": f"pyro-vbc {__version__}",
        "config": predictor.config.to_json(),
        "plan": asdict(predictor.plan),
        "sha256": {WEIGHTS: _file_checksum(folder / WEIGHTS), SCHEMA: _checksum(schema)},
        "own_parts": fingerprints(predictor.config, predictor.network, predictor.plan.dim),
        "training": predictor.record.to_json(),
    }
    write_whole(folder / SCHEMA, schema)
    write_whole(folder / CONFIG, to_json(private_paths.hidden(config)).encode())


def load(folder: Path, device: str = "auto", **own_parts: Any) -> Predictor:
    """`own_parts` are the user's own parts and encoder, which the run cannot rebuild by itself."""
    saved = _read_config(folder)
    target_device = pick_device(device)
    version = saved["format_version"]
    files = {name: _read(folder, name) for name in (WEIGHTS, SCHEMA)}
    try:
        saved, schema = migrations.upgrade_json(version, saved, read_json(folder, SCHEMA))
        for name, checksum in saved["sha256"].items():
            if _checksum(files[name]) != checksum:
                raise InputError(f"{folder / name} is cut short, damaged or edited: copy the run again")
        # Building draws initial weights, which must not move the user's random state.
        with seeded(0, torch.device("cpu")):
            predictor = _build_predictor(private_paths.restored(saved), schema, device, own_parts)
        tensors = migrations.upgrade_tensors(version, safetensors.torch.load(files[WEIGHTS]), predictor)
        _load_tensors(predictor, tensors)
        check_same_parts(
            fingerprints(predictor.config, predictor.network, predictor.plan.dim), saved["own_parts"]
        )
    except (KeyError, AttributeError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"the files in {folder} do not fit each other, or the parts passed in ({cause})"
        ) from error
    return predictor.to(target_device).eval()


def _load_tensors(predictor: Predictor, tensors: dict[str, torch.Tensor]) -> None:
    predictor.split = Split(**{name: rows.long().numpy() for name, rows in under("split.", tensors).items()})
    # A post-hoc step that the run was saved without keeps its starting values.
    state = predictor.steps.state_dict(prefix="steps.") | tensors
    predictor.load_state_dict({name: value for name, value in state.items() if not name.startswith("split.")})


def split_of(predictor: Predictor, y: torch.Tensor) -> Split:
    """The split of the rows that the predictor was fitted on, whose labels are y."""
    return predictor.split if predictor.split.is_known else format1.split_of(predictor, y)


def _build_predictor(
    saved: dict[str, Any], saved_schema: dict[str, Any], device: str, own_parts: dict[str, Any]
) -> Predictor:
    """The predictor that config.json and schema.json describe, before its weights are loaded."""
    plan = Plan(**saved["plan"])
    task = task_from_json(saved_schema["labels"])
    schema_type: type[Schema] = ImageSchema if "images" in saved_schema else TableSchema
    schema = schema_type.from_json(saved_schema[schema_type.kind])
    parts = passed_again(saved["config"], own_parts)
    record = TrainingRecord.from_json(saved["training"])
    if saved["config"]["partition"].startswith(CUSTOM):
        parts["partition"] = [[task.classes[i] for i in layer] for layer in plan.layers]
    weights: Any = record.class_weight
    if isinstance(weights, list):
        weights = dict(zip(task.classes, weights, strict=True))
    config = checked_config(saved["config"] | parts | {"device": device, "class_weight": weights})
    spec = encoders.find(parts.get("encoder", plan.encoder), plan.frozen)
    backbone = spec.backbone_for_loading(plan)
    preprocessing = spec.preprocessing(schema, plan.preprocessing, config.standardize)
    as_saved = Backbone(backbone, plan.preprocessing, plan.head, plan.width, plan.frozen_in_bfloat16)
    stem = spec.stem(preprocessing, as_saved)
    network = build_network(config, plan, task, spec, stem, backbone)
    network.num_rows = record.rows.train
    engine = Engine.untrained(config, plan, task, network)
    return Predictor(engine, RowSummary(schema), TrainingLabels(), Split(), record)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run folder")
    if not is_taken(folder) and (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} has not finished training: repeat the train command with --resume")
    saved = read_json(folder, CONFIG)
    version = saved.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{folder} is not a pyro-vbc run: its {CONFIG} has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has the newer format {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade pyro-vbc"
        )
    if version not in (*migrations.RELEASED_FORMATS, FORMAT_VERSION):
        raise InputError(f"{folder} has format {version}, which no release wrote: train it again")
    return saved


def _read(folder: Path, name: str) -> bytes:
    """After an interrupted save, the newest version of the file may still lie in .saved/."""
    for path in (folder / _SAVED / name, folder / name):
        with suppress(FileNotFoundError, IsADirectoryError):
            return path.read_bytes()
    raise InputError(f"{folder} is cut short, or is not a run: {name} is missing")


def read_json(folder: Path, name: str) -> dict[str, Any]:
    data = _read(folder, name)
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder / name} is cut short or damaged ({error})") from error
