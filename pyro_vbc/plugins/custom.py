"""The user's own guide, prior and encoder: how they enter a config, and how a saved run knows them again."""

from typing import Any

import numpy as np
import pyro
import torch
from torch import nn

from pyro_vbc.errors import InputError
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import checks, registry
from pyro_vbc.settings.config import CUSTOM, LARGEST, Config, checked_config
from pyro_vbc.utils.devices import seeded


def config_from(settings: dict[str, Any]) -> Config:
    """The settings as the user gave them, checked, and with the class in place of a part's file."""
    parts = {kind: registry.loaded(kind, settings[kind]) for kind in ("guide", "prior")}
    for kind, part in (parts | {"encoder": settings["encoder"]}).items():
        if not isinstance(part, str | nn.Module) and (kind == "encoder" or not callable(part)):
            raise InputError(f"{kind} must be a name or a torch module, not {part!r}")
    config = checked_config(settings | parts)
    for name, limit in LARGEST.items():
        if (getattr(config, name) or 0) > limit:
            raise InputError(f"{name} is {getattr(config, name):,}, and the limit is {limit:,}")
    return config


def passed_again(saved: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    """The objects for those parts of a saved config that were the user's own."""
    parts = {}
    for kind in ("guide", "prior", "encoder"):
        own, part = saved[kind].startswith(CUSTOM), passed.get(kind)
        if own and part is None:
            flag = "" if kind == "encoder" else f"pass its file as --{kind} FILE.py, or "
            raise InputError(
                f"the {kind} is your own {saved[kind].removeprefix(CUSTOM)}, and a run holds no code: "
                f"{flag}in Python, pass it as VBClassifier.load(path, {kind}=...)"
            )
        if not own and part is not None:
            raise InputError(f"the run's {kind} is the built-in {saved[kind]!r}: leave yours out")
        if own:
            parts[kind] = part if kind == "encoder" else registry.loaded(kind, part)
    return parts


def build_part(kind: str, part: Any, is_multiclass: bool, *sizes: Any) -> Any:
    """`is_multiclass` is the task's, and `sizes` are the arguments of `Guide` or of `Prior`."""
    if isinstance(part, str):
        return registry.find(kind, part)(*sizes)
    return checks.built(kind, part, is_multiclass, *sizes)


@torch.no_grad()
def fingerprints(config: Config, network: VariationalClassifier, dim: int) -> dict[str, list[float]]:
    """What the user's own guide and prior give for made-up rows, by which a run knows them again."""
    found, z, classes = {}, torch.arange(3.0 * dim).view(3, dim).cos(), torch.tensor([0, 1, 1])

    def outputs(part: nn.Module, rows: torch.Tensor) -> list[float]:
        with seeded(0, z.device), pyro.validation_enabled(False):
            values = checks.signature(checks.copied(part).eval()(rows), z)
        return values.nan_to_num(0.0, 0.0, 0.0).tolist()

    if not isinstance(config.guide, str):
        found["guide"] = outputs((network.member(0) if network.members > 1 else network).q, z.flip(0))
    if not isinstance(config.prior, str):
        try:
            found["prior"] = outputs(network.prior, classes)
        except Exception:  # it takes only label sets
            sets = nn.functional.one_hot(classes, network.likelihood.num_classes)
            found["prior"] = outputs(network.prior, sets[:, None].float())
    return found


def check_same_parts(found: dict[str, list[float]], saved: dict[str, list[float]]) -> None:
    for kind, outputs in found.items():
        if not np.allclose(outputs, saved.get(kind, outputs), rtol=1e-3, atol=1e-3):
            raise InputError(
                f"this {kind} gives different outputs from the one the run was trained with: "
                "pass that one, unedited"
            )
