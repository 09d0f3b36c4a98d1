"""The user's own guide, prior and encoder: how they are named in a config, and how they are built."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pyro_vbc import registry
from pyro_vbc.config import CUSTOM, Config, checked_config
from pyro_vbc.errors import InputError
from pyro_vbc.interfaces import Prior
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.training.devices import seeded


@dataclass(frozen=True)
class Parts:
    """The user's own objects, where a name will not do. They are copied, never changed."""

    guide: Any = None
    prior: Any = None
    encoder: nn.Module | None = None
    partition: list[list[Any]] | None = None
    class_weight: dict[Any, float] | str | None = None
    adapt: Callable[[VariationalClassifier, int], None] | None = None
    """Changes each new network, given its number of training rows. The baselines swap in their losses."""

    @classmethod
    def passed_in(cls, guide: Any, prior: Any, encoder: nn.Module | None = None) -> "Parts":
        """For opening a run. The guide and the prior may be .py files."""
        return cls(registry.loaded("guide", guide), registry.loaded("prior", prior), encoder)


def split_settings(settings: dict[str, Any]) -> tuple[Config, Parts]:
    """Settings as the user gave them -> a config that names every part, and the objects behind the names."""
    own, names = {}, {}
    for name in ("guide", "prior", "encoder", "partition"):
        part = registry.loaded(name, settings[name]) if name in ("guide", "prior") else settings[name]
        if not isinstance(part, str):
            if name != "partition" and not (
                isinstance(part, nn.Module) if name == "encoder" else callable(part)
            ):
                raise InputError(f"{name} must be a name or a torch module, not {part!r}")
            own[name], names[name] = part, CUSTOM + getattr(part, "__name__", type(part).__name__)
    return checked_config(settings | names), Parts(**own, class_weight=settings.get("class_weight"))


def given(kind: str, name: str, parts: Parts) -> Any:
    if (part := getattr(parts, kind)) is None:
        flag = "" if kind == "encoder" else f"pass its file as --{kind} FILE.py, or "
        raise InputError(
            f"the {kind} is your own {name.removeprefix(CUSTOM)}, and a run holds no code: "
            f"{flag}in Python, pass it as VBClassifier.load(path, {kind}=...)"
        )
    return part


def build_part(kind: str, name: str, parts: Parts, *sizes: Any) -> Any:
    part = given(kind, name, parts) if name.startswith(CUSTOM) else registry.find(kind, name)
    return copy.deepcopy(part).cpu() if isinstance(part, nn.Module) else part(*sizes)


def has_signed_means(name: str, parts: Parts, num_classes: int, dim: int) -> bool:
    """Whether the prior's means have negative entries, which features out of a ReLU cannot reach."""
    with seeded(0, torch.device("cpu")):
        prior = build_part("prior", name, parts, num_classes, dim, 1.0, False)
        return isinstance(prior, Prior) and bool((prior.directions() < 0).any())
