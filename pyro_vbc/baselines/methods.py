"""Every method that the comparison knows, and how to fit one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc import registry
from pyro_vbc.baselines import losses, sampling
from pyro_vbc.baselines.point import PointGuide
from pyro_vbc.config import CUSTOM, Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.errors import InputError, listing
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.runs import fitting
from pyro_vbc.runs.calibrating import Trial, spaced
from pyro_vbc.runs.parts import Parts
from pyro_vbc.runs.predictor import Predictor
from pyro_vbc.runs.run import Run
from pyro_vbc.runs.setup import Setup, set_up
from pyro_vbc.training.devices import derived_seed, pick_device, seeded

Adapt = Callable[[VariationalClassifier, int], None]
_PLAIN = {
    "guide": f"{CUSTOM}PointGuide",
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


def _loss(kind: Callable[[int, int], losses.OtherLoss]) -> Method:
    def adapt(network: VariationalClassifier, rows: int) -> None:
        plain, network.likelihood = network.likelihood, kind(network.q.dim, network.likelihood.num_classes)
        if type(network.likelihood.head) is torch.nn.Linear:
            network.likelihood.load_state_dict(plain.state_dict())

    return Method(adapt=adapt)


def _add_vbll(network: VariationalClassifier, rows: int) -> None:
    network.likelihood = sampling.VBLL(network.q.dim, network.likelihood.num_classes, rows)


_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "-free": {"prior": "free"},
    "-kl0": {"kl_weight": 0.0},
    "-kl1": {"kl_weight": 1.0},
    "-learnt-scale": {"learn_scale": True},
    "-paper-objective": {"objective": "paper"},
    "-literal": {"objective": "paper", "kl_weight": 1.0, "learn_scale": True, "prior_scale": 1.0},
}
METHODS = {
    "ce": Method(),
    "ce-raw": Method(trained_as="ce", calibrate=False),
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
    "best": Method({"guide": "lvvc"}, trained_as="lvvc", then_guide="distance"),
}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"there is no method {name!r}: choose from {listing(METHODS, len(METHODS))}")
    return METHODS[name]


def has_latent(name: str) -> bool:
    return METHODS[name].settings is not _PLAIN


def fit_method(name: str, examples: Examples, config: Config, folder: Path, ensemble_size: int = 5) -> Run:
    """Each network's checkpoint stays in `folder`, so a finished one is only read, and never trained again.

    All methods of one seed share the split. An ensemble's first member is that seed's `ce` network.
    """
    method, device = find_method(name), pick_device(config.device)
    config = replace(config, **method.settings)
    parts = Parts(guide=None if has_latent(name) else PointGuide, adapt=method.adapt)
    setups: list[Setup] = []
    histories = []
    if examples.labels is not None and examples.labels.ndim == 2:
        raise InputError(
            "these methods predict one class a row: for label sets use experiments/multilabel.py"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for member in range(ensemble_size if name == "ensemble" else 1):
        seed = derived_seed(config.seed, member) if member else config.seed
        path = folder / f"{method.trained_as or name}-{config.seed}-{member}.safetensors"
        with seeded(seed, device):
            setup = set_up(examples, config, parts, device)
            # The rows are the same for all members, and one copy of them is enough.
            setups.append(replace(setup, rows=setups[0].rows) if setups else setup)
            histories.append(
                fitting.train(replace(setups[-1], config=replace(config, seed=seed)), path, True)
            )
    setup = replace(setups[0], config=replace(config, calibrate=config.calibrate and method.calibrate))
    with seeded(config.seed, device):
        if method.sampler:
            setup = _with_sampler(
                setup, setups, method, len(setups) if name == "ensemble" else config.num_draws
            )
        elif method.then_guide:
            setup = _with_guide(setup, method.then_guide)
        elif not has_latent(name):
            setup = replace(setup, noise=setup.noise[:1])
        return fitting.finish(setup, histories[0])


def _with_guide(setup: Setup, name: str) -> Setup:
    for trial in setup.trials:
        guide = registry.find("guide", name)(setup.blueprint.dim).to(setup.noise.device).eval()
        guide.load_state_dict(trial.network.q.state_dict(), strict=False)
        trial.network.q = guide
    return replace(setup, config=replace(setup.config, guide=name))


def _with_sampler(setup: Setup, members: list[Setup], method: Method, draws: int) -> Setup:
    assert method.sampler is not None
    trials = []
    for same_rows in zip(*(member.trials for member in members), strict=True):
        networks, trial = [one.network for one in same_rows], same_rows[0]
        extra = []
        if method.sampler is sampling.laplace:
            # With cross-validation the model itself has no validation rows to pick the prior on.
            extra = [
                _embedded(setup, trial, rows)
                for rows in (trial.train, trial.val if len(trial.val) else trial.train)
            ]
        network = sampling.dressed(networks, method.sampler(networks, draws, *extra))
        trials.append(
            Trial(network, spaced(trial.train, method.reference_rows or len(trial.train)), trial.val)
        )
    width = trials[0].network.prior.dim
    return replace(
        setup,
        trials=trials,
        noise=setup.noise.new_zeros(draws, width),
        blueprint=replace(setup.blueprint, dim=width),
    )


def _embedded(setup: Setup, trial: Trial, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    features = (
        Predictor(trial.network, setup.noise, setup.prepared).features(setup.rows.subset(rows)).features
    )
    return features, setup.y[rows].to(features.device)
