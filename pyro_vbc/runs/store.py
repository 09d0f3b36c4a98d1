"""The run folder. Opening one unpickles nothing and runs no code. docs/runs.md describes the format."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pyro_vbc import __version__
from pyro_vbc.analysis.detector import Detector
from pyro_vbc.config import checked_config
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.headless import Headless
from pyro_vbc.errors import InputError
from pyro_vbc.files import replacing, to_json
from pyro_vbc.runs.blueprint import (
    Blueprint,
    build_network,
    build_preprocessing,
    build_stem,
    outside_module,
)
from pyro_vbc.runs.parts import Parts, check_same_parts, fingerprints
from pyro_vbc.runs.run import Run, State
from pyro_vbc.training.checkpoint import copied_state
from pyro_vbc.training.devices import pick_device, seeded

FORMAT_VERSION = 1
CONFIG, SCHEMA, WEIGHTS = "config.json", "schema.json", "weights.safetensors"
METRICS, REPORT, REPORT_DATA = "metrics.json", "report.html", "report.json"
CHECKPOINT = "checkpoint.safetensors"


def is_taken(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, SCHEMA, WEIGHTS, METRICS, REPORT, REPORT_DATA))


def save(run: Run, folder: Path, overwrite: bool = False) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run is a folder")
    if is_taken(folder) and not overwrite:
        raise InputError(f"{folder} already holds a run: choose another folder, or pass overwrite=True")
    weights = safetensors.torch.save(copied_state(run.state))
    digest = hashlib.sha256(weights).hexdigest()
    config = {
        "format_version": FORMAT_VERSION,
        "written_by": f"pyro-vbc {__version__}",
        "config": asdict(run.config),
        "blueprint": asdict(run.blueprint),
        "preprocessing": run.preprocessing,
        "weights_sha256": digest,
        "own_parts": fingerprints(run.config, run.network, run.blueprint.dim),
        "training": run.training,
    }
    same_model = (folder / WEIGHTS).is_file() and (folder / WEIGHTS).read_bytes() == weights
    folder.mkdir(parents=True, exist_ok=True)
    # All three are written before any is renamed, so a full disk leaves an older run whole.
    # The config is renamed last: it marks the run as finished.
    with ExitStack() as stack:
        for name, data in (
            (CONFIG, to_json(config).encode()),
            (SCHEMA, to_json(run.schema.to_json()).encode()),
            (WEIGHTS, weights),
        ):
            stack.enter_context(replacing(folder / name)).write_bytes(data)
    for name in () if same_model else (METRICS, REPORT, REPORT_DATA):
        (folder / name).unlink(missing_ok=True)


def load(folder: Path, device: str = "auto", parts: Parts | None = None) -> Run:
    saved = _read_config(folder)
    target, parts = pick_device(device), parts or Parts()
    weights = _read(folder, WEIGHTS)
    if hashlib.sha256(weights).hexdigest() != saved.get("weights_sha256"):
        raise InputError(f"{folder / WEIGHTS} is cut short or damaged: copy the run again")
    tensors, schema_json = safetensors.torch.load(weights), read_json(folder, SCHEMA)
    try:
        config = replace(checked_config(saved["config"]), device=device)
        blueprint, schema = Blueprint(**saved["blueprint"]), Schema.from_json(schema_json)
        # Building draws initial weights, which must not move the user's random state.
        with seeded(0, torch.device("cpu")):
            outside = outside_module(blueprint.encoder, parts, pretrained=False)
            if blueprint.head and outside is not None:
                outside = Headless(outside, blueprint.head)
            stem = build_stem(blueprint, build_preprocessing(schema, config, saved["preprocessing"]), outside)
            network = build_network(blueprint, config, schema, parts, stem, outside)
        means, early = tensors["detector.input_distance.means"].shape
        detector = Detector(blueprint.dim, early, means)
        state = State(
            network, torch.empty(config.num_draws, blueprint.dim), detector, len(tensors["conformity"])
        )
        state.load_state_dict(tensors)
        check_same_parts(
            config, parts, fingerprints(config, network, blueprint.dim), saved.get("own_parts", {})
        )
        return Run(
            config, blueprint, schema, state.to(target).eval(), saved["preprocessing"], saved["training"]
        )
    except (KeyError, AttributeError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"the files in {folder} do not fit each other, or the parts passed in ({cause})"
        ) from error


def _read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run folder")
    if not (folder / CONFIG).exists() and (folder / CHECKPOINT).exists():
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
    return saved


def _read(folder: Path, name: str) -> bytes:
    if not (folder / name).is_file():
        raise InputError(f"{folder} is cut short, or is not a run: {name} is missing")
    return (folder / name).read_bytes()


def read_json(folder: Path, name: str) -> dict[str, Any]:
    data = _read(folder, name)
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder / name} is cut short or damaged ({error})") from error
