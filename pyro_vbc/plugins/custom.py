"""The user's own parts and encoder: how they enter a config, and how a run recognises them."""

from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import ELBO
from torch import nn

from pyro_vbc.errors import InputError
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import checks, registry
from pyro_vbc.settings.config import CUSTOM, LARGEST, PARTS, Config, checked_config
from pyro_vbc.utils.devices import seeded


def config_from(settings: dict[str, Any]) -> Config:
    """Checks the user's settings. A part that was given as a file is replaced by its class."""
    parts = {kind: registry.loaded(kind, settings[kind]) for kind in PARTS}
    for kind, part in (parts | {"encoder": settings["encoder"]}).items():
        is_factory = kind != "encoder" and callable(part)
        if not (isinstance(part, str | nn.Module) or is_factory):
            raise InputError(f"{kind} must be a name or a torch module, not {part!r}")
    objective = settings["objective"]
    is_named = isinstance(objective, str) and (objective in ("elbo", "paper") or objective.startswith(CUSTOM))
    if not is_named and not isinstance(objective, ELBO):
        raise InputError(
            f"objective must be one of 'elbo' or 'paper', or a Pyro ELBO instance, not {objective!r}"
        )
    config = checked_config(settings | parts)
    for name, limit in LARGEST.items():
        value = getattr(config, name)
        if value is not None and value > limit:
            raise InputError(f"{name} is {value:,}, and the limit is {limit:,}")
    return config


def passed_again(saved: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    """The custom parts of a saved config, taken from those that the user `passed` when loading the run."""
    parts = {}
    for kind in (*PARTS, "encoder"):
        is_custom = saved[kind].startswith(CUSTOM)
        part = passed.get(kind)
        if is_custom and part is None:
            flag_hint = "" if kind == "encoder" else f"pass its file as --{kind} FILE.py, or "
            raise InputError(
                f"the {kind} is your own {saved[kind].removeprefix(CUSTOM)}, and a run holds no code: "
                f"{flag_hint}in Python, pass it as VBClassifier.load(path, {kind}=...)"
            )
        if not is_custom and part is not None:
            raise InputError(f"the run's {kind} is the built-in {saved[kind]!r}: leave yours out")
        if is_custom:
            parts[kind] = part if kind == "encoder" else registry.loaded(kind, part)
    return parts


def likelihood_class(config: Config) -> type[Likelihood]:
    """The class of the config's likelihood. For a function that builds one, the base class stands in."""
    part = config.likelihood
    if isinstance(part, str):
        return registry.find("likelihood", part)
    part_class = part if isinstance(part, type) else type(part)
    return part_class if issubclass(part_class, Likelihood) else Likelihood


def build_part(kind: str, part: Any, is_multiclass: bool, *sizes: Any) -> Any:
    """Builds a part, and checks it if it is custom. `sizes` are its constructor's arguments."""
    if isinstance(part, str):
        return registry.find(kind, part)(*sizes)
    return checks.build_checked(kind, part, is_multiclass, *sizes)


@torch.no_grad()
def fingerprints(config: Config, network: VariationalClassifier, dim: int) -> dict[str, list[float]]:
    """The outputs of the custom parts for fixed inputs. A saved run recognises the parts by them."""
    z = torch.arange(3.0 * dim).view(3, dim).cos()
    classes = torch.tensor([0, 1, 1])

    def fingerprint(part: nn.Module, inputs: torch.Tensor) -> list[float]:
        with seeded(0, z.device), pyro.validation_enabled(False):
            distribution = checks.cpu_copy(part).eval()(inputs)
            values = checks.signature(distribution, z)
        return values.nan_to_num(0.0, 0.0, 0.0).tolist()

    by_kind = {}
    if not isinstance(config.guide, str):
        by_kind["guide"] = fingerprint(network.member(0).q, z.flip(0))
    if not isinstance(config.prior, str):
        try:
            by_kind["prior"] = fingerprint(network.prior, classes)
        except Exception:  # this prior takes only label sets
            label_sets = nn.functional.one_hot(classes, network.likelihood.num_classes)
            by_kind["prior"] = fingerprint(network.prior, label_sets[:, None].float())
    if not isinstance(config.likelihood, str):
        with pyro.validation_enabled(False):
            logits = checks.cpu_copy(network.likelihood).eval().logits(z)
        by_kind["likelihood"] = logits[:, :10].nan_to_num(0.0, 0.0, 0.0).flatten().tolist()
    return by_kind


def check_same_parts(current: dict[str, list[float]], saved: dict[str, list[float]]) -> None:
    """Refuses a part whose `fingerprints` differ from those that the run saved."""
    for kind, outputs in current.items():
        if not np.allclose(outputs, saved.get(kind, outputs), rtol=1e-3, atol=1e-3):
            raise InputError(
                f"this {kind} gives different outputs from the one the run was trained with: "
                "pass that one, unedited"
            )
