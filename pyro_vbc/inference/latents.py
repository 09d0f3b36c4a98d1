"""Global latents: random variables of a prior or a likelihood that all rows share."""

import copy
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Self

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_vbc.errors import InputError
from pyro_vbc.settings.plan import Role
from pyro_vbc.utils.devices import is_exporting, seeded

Latents = dict[str, Tensor]
"""Draws [D, ...] of each global latent, by the name of its site."""

PREDICTION_DRAWS = 32
"""A prediction pairs its draws of z, in turn, with this many fixed draws of the global latents."""
_INITIAL_SCALE = 0.1
_TAKEN_NAMES = ("z", "y", "y_latent", "logits", "probs", "data", "members")


class WithLatents(nn.Module):
    """The base of the parts that may have global latents.

    The part's other methods read each latent as an attribute with the name of its site, and see one draw at a
    time. Outside the model and its predictions, that attribute is the latent's posterior mean.
    """

    def __init__(self) -> None:
        super().__init__()
        self.latent_shapes: dict[str, torch.Size] = {}
        self._given: Latents | None = None
        self._drawn: tuple[list[float], Latents] = ([], {})

    def latents(self) -> None:
        """Declare the global latents with ``pyro.sample``. This method is optional.

        Each latent must be continuous. Each of its axes must belong to a ``pyro.plate``, or to its event.
        A latent that is named "rate" is then ``self.rate`` in the part's other methods.
        """

    def latents_guide(self) -> None:
        """Sample each global latent from its approximate posterior. This method is optional.

        The default is an independent normal for each value, mapped onto the latent's support. A guide of your
        own keeps its parameters in ``torch.nn.Parameter`` attributes.
        """
        for name, site in self.mean_field.items():
            pyro.sample(name, site())

    def find_latents(self) -> Self:
        """Runs `latents` to learn their shapes, and builds the default guide. It must follow `__init__`."""
        if type(self).latents is WithLatents.latents:
            return self
        with seeded(0, torch.device("cpu")):
            sites = _sample_sites(self.latents)
        for name, site in sites.items():
            self._check_site(name, site["fn"])
        if type(self).latents_guide is WithLatents.latents_guide:
            self.mean_field = nn.ModuleDict({name: _Normal(site["fn"]) for name, site in sites.items()})
        self.latent_shapes = {name: site["fn"].event_shape for name, site in sites.items()}
        return self

    def _check_site(self, name: str, prior: dist.Distribution) -> None:
        fault = ""
        if name in _TAKEN_NAMES or "." in name or (name not in self.latent_shapes and hasattr(self, name)):
            fault = "needs another name, since that one is taken or has a dot"
        elif prior.batch_shape:
            fault = f"has the batch shape {list(prior.batch_shape)}: put it in a plate, or use .to_event()"
        elif prior.support.is_discrete:
            fault = "is discrete: sum it out in forward"
        if fault:
            raise InputError(f"the latent {name!r} of {type(self).__name__} {fault}")

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("latent_shapes", ()):
            return self.latent_draws()[name].mean(0)
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_drawn": ([], {})}

    def parameter_roles(self) -> dict[Role, Iterable[Tensor]]:
        return {Role.LATENT: self.mean_field.parameters()} if "mean_field" in self._modules else {}

    def given(self, latents: Latents) -> Self:
        """The same part, with its latents set to these draws. It shares the weights."""
        if not self.latent_shapes:
            return self
        part = copy.copy(self)
        part._given = latents
        return part

    def each_draw(self) -> list[Self]:
        """The part under each of its draws."""
        draws = self.latent_draws()
        count = len(next(iter(draws.values()))) if draws else 1
        return [self.given({name: values[[i]] for name, values in draws.items()}) for i in range(count)]

    def sampled(self, program: Callable[[], None]) -> Self:
        """Runs `latents` or `latents_guide` in a Pyro program, and returns the part under those values."""
        if not self.latent_shapes:
            return self
        nodes = poutine.trace(_PlatesAsEvents()(program)).get_trace().nodes
        self._check_sampled(nodes)
        shapes = self.latent_shapes.items()
        return self.given({name: nodes[name]["value"].reshape(-1, *shape) for name, shape in shapes})

    def latent_draws(self) -> Latents:
        """The given draws, or else repeatable draws from the guide, which follow any further training."""
        if self._given is not None or not self.latent_shapes:
            return self._given or {}
        if is_exporting() and self._drawn[1]:
            return self._drawn[1]
        weights = [float(parameter.detach().sum()) for parameter in self.parameters()]
        device = self._device()
        drawn_for, draws = self._drawn
        if weights != drawn_for or not draws or next(iter(draws.values())).device != device:
            draws = self.draw_latents(PREDICTION_DRAWS, seed=0)
            self._drawn = (weights, draws)
        return draws

    def draw_latents(self, count: int, seed: int, from_prior: bool = False) -> Latents:
        """New draws from the guide, or from the prior. They are the same on every device."""
        if not self.latent_shapes:
            return {}
        device = self._device()
        on_cpu = self if device.type == "cpu" else copy.deepcopy(self).cpu()
        program = on_cpu.latents if from_prior else on_cpu.latents_guide
        with torch.inference_mode(False), torch.no_grad(), seeded(seed, torch.device("cpu")):
            runs = [_sample_sites(program) for _ in range(count)]
            self._check_sampled(runs[0])
            return {
                name: torch.stack([run[name]["value"] for run in runs]).to(device)
                for name in self.latent_shapes
            }

    def _device(self) -> torch.device:
        return next(chain(self.buffers(), self.parameters())).device

    def _check_sampled(self, sites: dict[str, Any]) -> None:
        if not self.latent_shapes.keys() <= sites.keys():
            raise InputError(f"latents_guide of {type(self).__name__} must sample the sites of its latents")


class _PlatesAsEvents(Messenger):
    """Makes each site in the program's own plates one event, with the plates' axes first.

    The density is the same. The model around the program can then keep its axes for the members and the rows.
    """

    def _pyro_sample(self, message: Any) -> None:
        if site_is_subsample(message):
            message["stop"] = True
            return
        plates = [frame for frame in message["cond_indep_stack"] if frame.vectorized]
        if any(frame.full_size not in (None, frame.size) for frame in plates):
            raise InputError(f"the latent {message['name']!r} is in a plate with a subsample: use all of it")
        if plates:
            message["fn"] = message["fn"].to_event(-min(frame.dim for frame in plates))
        message["cond_indep_stack"] = ()


def _sample_sites(program: Callable[[], None]) -> dict[str, Any]:
    """The sample sites of one run of the program, unseen by any Pyro program around it."""
    with poutine.block(hide_types=["sample"]):
        trace = poutine.trace(_PlatesAsEvents()(program)).get_trace()
    return {name: trace.nodes[name] for name in trace.stochastic_nodes}


class _Normal(nn.Module):
    """A normal in unconstrained space, like Pyro's `AutoNormal`. It starts at the prior's median."""

    def __init__(self, prior: dist.Distribution) -> None:
        super().__init__()
        self.support = prior.support
        with seeded(0, torch.device("cpu")):
            start = biject_to(self.support).inv(prior.sample((1001,))).median(0).values
        self.loc = nn.Parameter(start)
        self.log_scale = nn.Parameter(torch.full_like(start, _INITIAL_SCALE).log())

    def forward(self) -> dist.Distribution:
        normal = dist.Normal(self.loc, self.log_scale.exp()).to_event(self.loc.ndim)
        return dist.TransformedDistribution(normal, [biject_to(self.support)])
