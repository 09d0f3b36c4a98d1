"""Every method that the comparison knows, and how to fit one."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from baselines import losses, sampling
from baselines.point import PointGuide
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.errors import InputError, listing
from pyro_vbc.fit.fit import Monitor, calibrated, trained
from pyro_vbc.fit.prepare import Prepared, prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.inference.ensemble import stack_members
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import registry
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.utils.devices import derived_seed, pick_device, seeded

Adapt = Callable[[VariationalClassifier, int], None]
_PLAIN = {
    "guide": PointGuide,
    "kl_weight": 0.0,
    "num_particles": 1,
    "objective": "elbo",
    "learn_scale": False,
}


@dataclass(frozen=True)
class Method:
    settings: dict[str, Any] = field(default_factory=lambda: _PLAIN)
    adapt: Adapt | None = None
    sampler: Callable[..., sampling.Sampler] | None = None
    trained_as: str | None = None
    """The method whose trained networks this one reuses."""
    calibrate: bool = True
    reference_rows: int | None = None
    """Caps the training rows behind the OOD distances, where each costs many passes."""
    then_guide: str | None = None
    """A guide that takes over the trained one's weights, and so needs no training of its own."""

    @property
    def is_ensemble(self) -> bool:
        return self.sampler is sampling.ensemble


def _loss(kind: Callable[[int, int], losses.OtherLoss]) -> Method:
    def adapt(network: VariationalClassifier, rows: int) -> None:
        plain, network.likelihood = network.likelihood, kind(network.q.dim, network.likelihood.num_classes)
        if type(network.likelihood.head) is torch.nn.Linear:
            network.likelihood.load_state_dict(plain.state_dict())

    return Method(adapt=adapt)


def _reset_head(network: VariationalClassifier, rows: int) -> None:
    """Undoes the head's start at the prior's directions."""
    torch.nn.init.kaiming_uniform_(network.likelihood.get_parameter("head.weight"), a=5**0.5)


def _add_vbll(network: VariationalClassifier, rows: int) -> None:
    network.likelihood = sampling.VBLL(network.q.dim, network.likelihood.num_classes, rows)


LITERAL: dict[str, Any] = {
    "objective": "paper",
    "kl_weight": 1.0,
    "prior": "jl",
    "learn_scale": True,
    "prior_scale": 1.0,
}
"""The paper's model and objective to the letter."""
_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "-free": {"prior": "free"},
    "-kl0": {"kl_weight": 0.0},
    "-kl1": {"kl_weight": 1.0},
    "-learnt-scale": {"learn_scale": True},
    "-paper-objective": {"objective": "paper"},
    "-literal": LITERAL,
}
METHODS = {
    "ce": Method(),
    "ce-random-head": Method(adapt=_reset_head),
    "label-smoothing": _loss(losses.LabelSmoothing),
    "sphereface": _loss(losses.SphereFace),
    "rbf": _loss(losses.RBFSoftmax),
    "focal": _loss(losses.Focal),
    "anchor": _loss(losses.Anchor),
    "opl": _loss(losses.OrthogonalProjection),
    "ensemble": Method(sampler=sampling.ensemble, trained_as="ce"),
    "mc-dropout": Method(adapt=sampling.add_dropout, sampler=sampling.mc_dropout, reference_rows=2000),
    "ll-dropout": Method(adapt=sampling.add_last_dropout, sampler=sampling.last_layer_dropout),
    "laplace": Method(sampler=sampling.laplace, trained_as="ce"),
    "vbll": Method(adapt=_add_vbll, sampler=sampling.vbll),
    **{
        guide + name: Method({"guide": guide, **own})
        for guide in ("lvvc", "fvvc")
        for name, own in _VARIANTS.items()
    },
    "lvvc-simplex": Method({"guide": "lvvc", "prior": "simplex"}),
    "lvvc-mixture": Method({"guide": "lvvc", "prior": "mixture"}),
    "lowrank": Method({"guide": "lowrank"}),
    "distance": Method({"guide": "lvvc"}, trained_as="lvvc", then_guide="distance"),
    "members": Method({"guide": "lvvc", "members": 5}),
}
METHODS |= {
    f"{name}-raw": replace(METHODS[name], trained_as=METHODS[name].trained_as or name, calibrate=False)
    for name in ("ce", "lvvc", "fvvc", "ll-dropout", "mc-dropout", "ensemble")
}


def find_method(name: str) -> Method:
    """A built-in method, or the default model with the guide, prior or likelihood that a .py file defines."""
    if registry.is_file(name):
        module = registry.run_file(Path(name))
        kinds = [kind for kind, base in registry.BASE_CLASSES.items() if registry.defined_in(module, base)]
        if not kinds:
            raise InputError(f"{name} defines no guide, prior or likelihood")
        return Method({kind: registry.loaded(kind, name) for kind in kinds})
    if name not in METHODS:
        choices = listing(METHODS, len(METHODS))
        raise InputError(f"there is no method {name!r}: choose from {choices}, or pass a .py file")
    return METHODS[name]


def stored_name(name: str) -> str:
    """What a method's checkpoints and results are called. A file that was edited gets another name."""
    if not registry.is_file(name):
        return name
    path = Path(name).expanduser()
    return f"{path.stem}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"


def has_latent(name: str) -> bool:
    return find_method(name).settings is not _PLAIN


def fit_method(
    name: str, examples: Examples, config: Config, folder: Path, ensemble_size: int = 5
) -> Predictor:
    """Each network's checkpoint stays in `folder`, so a finished one is only read, and never trained again.

    All methods of one seed share the split. An ensemble's first member is that seed's `ce` network.
    """
    method, device = find_method(name), pick_device(config.device)
    config = replace(config, **method.settings)
    if method.adapt or method.sampler:  # these change or wrap one plain network
        config = replace(config, members=1)
    fitted: list[Prepared] = []
    if examples.labels is not None and examples.labels.ndim == 2:
        raise InputError(
            "these methods predict one class a row: for label sets use experiments/multilabel.py"
        )
    folder.mkdir(parents=True, exist_ok=True)
    screened = screen(examples, config)
    for member in range(ensemble_size if method.is_ensemble else 1):
        seed = derived_seed(config.seed, member) if member else config.seed
        path = folder / f"{method.trained_as or stored_name(name)}-{config.seed}-{member}.safetensors"
        with seeded(seed, device):
            prepared = prepare(screened, config)
            prepared.engine.config = replace(config, seed=seed)
            if method.adapt:
                method.adapt(prepared.engine.network, len(prepared.data.split.train))
                prepared.engine.to(device)
            fitted.append(trained(prepared, Monitor(partial(print, file=sys.stderr), checkpoint=path)))
    with seeded(config.seed, device):
        first = fitted[0]
        engine = first.engine
        engine.config = replace(config, calibrate=config.calibrate and method.calibrate)
        if method.sampler:
            first = _with_sampler(fitted, method, len(fitted) if method.is_ensemble else config.num_draws)
        elif method.then_guide:
            _change_guide(engine, method.then_guide)
        elif not has_latent(name):
            engine.noise = engine.noise[: engine.plan.members]
        return calibrated(first)


def _change_guide(engine: Engine, name: str) -> None:
    guide = stack_members(partial(registry.find("guide", name), engine.plan.dim), engine.plan.members)
    guide.load_state_dict(engine.network.q.state_dict(), strict=False)
    engine.network.q = guide.to(engine.device).eval()
    engine.config = replace(engine.config, guide=name)


def _with_sampler(fitted: list[Prepared], method: Method, draws: int) -> Prepared:
    """The first fit, with a network that draws its logits by the method's sampler."""
    assert method.sampler is not None
    engine, data = fitted[0].engine, fitted[0].data
    split = data.split
    networks = [one.engine.network for one in fitted]
    embedded = []
    if method.sampler is sampling.laplace:
        # Without validation rows, the prior is picked on the training rows.
        for part in (split.train, split.validation if len(split.validation) else split.train):
            embedded.append(
                (engine.encoded(data.rows.subset(part)).features[0], data.y[part].to(engine.device))
            )
    engine.network = sampling.dressed(networks, method.sampler(networks, draws, *embedded))
    engine.plan = replace(engine.plan, dim=engine.network.prior.dim)
    engine.noise = engine.noise.new_zeros(draws, engine.plan.dim)
    split = replace(split, train=subsample_evenly(split.train, method.reference_rows or len(data)))
    return replace(fitted[0], data=replace(data, split=split))
