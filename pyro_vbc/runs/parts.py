"""The user's own guide, prior and encoder: how they are named in a config, and how they are built."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from torch import nn

from pyro_vbc import contract, registry
from pyro_vbc.config import CUSTOM, Config, checked_config
from pyro_vbc.errors import InputError
from pyro_vbc.interfaces import Prior
from pyro_vbc.model import PYRO_LOCK, VariationalClassifier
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
    """`sizes` are the arguments of `Guide` or of `Prior`."""
    if not name.startswith(CUSTOM):
        return registry.find(kind, name)(*sizes)
    return contract.built(kind, given(kind, name, parts), *sizes)


@torch.no_grad()
def fingerprints(config: Config, network: VariationalClassifier, dim: int) -> dict[str, list[float]]:
    """What the user's own guide and prior answer to made-up rows, by which a run knows them again."""
    found = {}
    z = torch.arange(3.0 * dim).view(3, dim).cos()
    for kind, part, rows in (
        ("guide", network.q, z.flip(0)),
        ("prior", network.prior, torch.tensor([0, 1, 1])),
    ):
        if getattr(config, kind).startswith(CUSTOM):
            with PYRO_LOCK, pyro.validation_enabled(False), seeded(0, z.device):
                answers = copy.deepcopy(part).cpu().eval()(rows).log_prob(z)
            found[kind] = answers.nan_to_num(0.0, 0.0, 0.0).tolist()
    return found


def check_same_parts(
    config: Config, parts: Parts, found: dict[str, list[float]], saved: dict[str, list[float]]
) -> None:
    for kind in ("guide", "prior", "encoder"):
        if getattr(parts, kind) is not None and not getattr(config, kind).startswith(CUSTOM):
            raise InputError(f"the run's {kind} is the built-in {getattr(config, kind)!r}: leave yours out")
    for kind, answers in found.items():
        if not np.allclose(answers, saved.get(kind, answers), rtol=1e-3, atol=1e-3):
            name = getattr(config, kind).removeprefix(CUSTOM)
            raise InputError(
                f"the {kind} passed in does not answer as the run's {name} did: pass that, unedited"
            )


def has_signed_means(name: str, parts: Parts, num_classes: int, dim: int) -> bool:
    """Whether the prior's means have negative entries, which features out of a ReLU cannot reach."""
    with seeded(0, torch.device("cpu")):
        prior = build_part("prior", name, parts, num_classes, dim, 1.0, False)
        return isinstance(prior, Prior) and bool((prior.directions() < 0).any())
