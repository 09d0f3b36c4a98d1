"""Opens runs of format 1.

They saved no row numbers, so the rules that drew their rows are kept here. These rules must never change.
"""

import hashlib
import math
import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.splits import Split, hold_out
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store.format7 import starting_tensors

Json = dict[str, Any]

_COLUMN_FIELDS = {"number": ("has_gaps",), "category": ("levels",), "ignored": ()}
_ADDED_LATER = re.compile(
    r"profile\.|sample_weight|label_quality|network\.(likelihood\.offset|stretch\.|q\.power)"
)
"""The tensors that format 1 lacks. They keep their starting values."""
_OLD_NAMES = {
    r"steps\.sets\.conformity": "conformity",
    r"steps\.ood\.familiar_scores": "familiar_scores",
    r"steps\.ood\.": "detector.",
    r"steps\.thresholds\.": "network.likelihood.thresholds.",
}


def migrate_json(saved: Json, schema: Json) -> tuple[Json, Json]:
    """The contents of config.json and schema.json as format 6 has them. Only the weights have a checksum."""
    training = dict(saved["training"])
    plan = dict(saved["blueprint"])
    architecture = {name: plan.pop(name) for name in ("hidden", "dropout", "input_dropout")}
    plan |= training.pop("recipe") | {"architecture": architecture, "preprocessing": saved["preprocessing"]}
    plan["head"] = re.sub(r"^1\b", "module", plan.get("head", ""))
    plan["adapted"] = plan["dim"] if plan.get("adapted") else 0
    labels = dict(schema["labels"])
    schema = schema | {"labels": labels | {"task": "multilabel" if labels["multilabel"] else "multiclass"}}
    if "table" in schema:
        columns = [
            {name: column[name] for name in ("kind", "name", "note", *_COLUMN_FIELDS[column["kind"]])}
            for column in schema["table"]["columns"]
        ]
        schema["table"] = schema["table"] | {"columns": columns}
    checksums = {"weights.safetensors": saved["weights_sha256"]}
    return {"own_parts": {}} | saved | {"plan": plan, "training": training, "sha256": checksums}, schema


def migrate_weights(old: dict[str, Tensor], predictor: Predictor) -> dict[str, Tensor]:
    """The tensors under the names that the classifier uses."""
    level = _alarm_level(old["familiar_scores"].numpy(), predictor.config.false_alarm_rate)
    old = _joined_chain(old, predictor.plan.layers) | {"network.spread": torch.ones(())}
    initial = starting_tensors(predictor)
    new_names = {
        _old_name(predictor, name): name for name in initial if name.startswith(("network.", "steps."))
    }
    tensors = {name: tensor for name, tensor in initial.items() if _ADDED_LATER.match(name)}
    tensors |= {new_names.get(name, name): tensor for name, tensor in old.items()}
    return tensors | {"steps.ood.threshold": torch.tensor(level)}


def _alarm_level(scores: np.ndarray, rate: float) -> float:
    """Format 1 took the flag's threshold from the conformal rows' scores by this rule, at each load."""
    above = min(max(math.floor((len(scores) + 1) * rate + 1e-9), 1), len(scores))
    return float(np.sort(scores)[-above]) if len(scores) else math.inf


def _joined_chain(old: dict[str, Tensor], layers: list[list[int]]) -> dict[str, Tensor]:
    """Format 1 had a head and a matrix of links for each layer of the chain."""
    if not layers:
        return old
    old = dict(old)
    chain = "network.likelihood"
    width = sum(map(len, layers[:-1]))
    for name in ("weight", "bias"):
        old[f"{chain}.head.{name}"] = torch.cat(
            [old.pop(f"{chain}.heads.{i}.{name}") for i in range(len(layers))]
        )
    links = [old.pop(f"{chain}.links.{i}.weight") for i in range(len(layers) - 1)]
    padded = [torch.nn.functional.pad(matrix, (0, width - matrix.shape[1])) for matrix in links]
    return old | {f"{chain}.links": torch.cat([torch.zeros(0, width), *padded])}


def _old_name(predictor: Predictor, name: str) -> str:
    """Format 1 numbered the layers that now have names."""
    parts = []
    module = predictor
    *path, last = name.split(".")
    for child in path:
        parts.append(str(list(module._modules).index(child)) if isinstance(module, Layers) else child)
        module = module._modules[child]  # type: ignore[assignment]
    name = ".".join([*parts, last])
    for pattern, old in _OLD_NAMES.items():
        name = re.sub(f"^{pattern}", old, name)
    return name


def split_of(predictor: Predictor, y: Tensor) -> Split:
    """The split of the rows on which the predictor was fitted, with validation rows for a swap."""
    config = predictor.config
    cheap = config.freeze or predictor.schema.kind == "table"
    split = Split(**split_rows(y.numpy(), config.val_size, config.conformal_size, cheap, config.seed))
    if len(split.validation) or config.val_size is not None:
        return split
    # Format 1 cross-validated with encoders that are gone, and the kept one saw all but the conformal rows.
    strata = predictor.task.strata(y).numpy()
    rng = np.random.default_rng(config.seed)
    conformal, validation = hold_out(split.conformal, strata, len(split.conformal) // 2, rng)
    return Split(split.train, validation, conformal)


def split_rows(
    y: np.ndarray, val_size: float | None, conformal_size: float | None, cheap: bool, seed: int
) -> dict[str, np.ndarray]:
    """Format 1's split. A model that was `cheap` to train was cross-validated if it had few rows."""
    rng = np.random.default_rng(seed)
    total = len(y)
    usual = min(total // 10, max(500, total // 20), 3000)
    validation = _row_count(val_size, total, default=usual)
    conformal = _row_count(conformal_size, total, default=max(usual, 9) if total >= 45 else usual)
    train, conformal_rows = _hold_out(np.arange(total), y, conformal, rng)
    cross_validated = cheap and val_size is None and 12 <= len(train) <= 3000
    train, validation_rows = _hold_out(train, y, 0 if cross_validated else validation, rng)
    return {"train": train, "validation": validation_rows, "conformal": conformal_rows}


def _row_count(size: float | None, total: int, default: int) -> int:
    """A size below 1 is a share of the rows."""
    if size is None:
        return default
    return int(size) if size >= 1 else round(size * total)


def test_rows(examples: Examples, y: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, str]:
    """The positions of the rows that the command line held out of the labelled examples, and their digest."""
    _, test = _hold_out(np.arange(len(y)), y, round(share * len(y)), np.random.default_rng([seed, 1]))
    inputs = examples.inputs[test]
    if isinstance(inputs, Table):
        content = pd.util.hash_pandas_object(inputs.frame.iloc[:, :100].astype(str), index=False).to_numpy()
    elif isinstance(inputs, np.ndarray):
        content = inputs
    else:
        content = examples.ids[test].astype(str)
    return test, hashlib.sha256(content.tobytes() + y[test].tobytes()).hexdigest()


def _hold_out(
    rows: np.ndarray, y: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The remaining rows, and `size` held-out rows that are spread evenly over the classes."""
    order = rng.permutation(rows)
    if y.ndim == 1:
        order = order[y[order].argsort(kind="stable")]
        # The first row of each class is never held out.
        spare = order[1:][y[order[1:]] == y[order[:-1]]]
    else:
        spare = order[2:]
    size = min(size, len(spare))
    held = spare[((np.arange(size) + rng.random()) * len(spare) / max(size, 1)).astype(int)]
    return np.setdiff1d(rows, held), np.sort(held)
