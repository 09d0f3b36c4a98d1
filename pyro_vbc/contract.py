"""The one contract that every guide and prior keeps, built in or the user's own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_vbc import registry
from pyro_vbc.devices import in_float32, seeded
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.errors import InputError, listing
from pyro_vbc.interfaces import Guide, Prior
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.objectives import make_elbo

# All different, so that a mixed-up axis shows.
DRAWS, ROWS, DIM, CLASSES = 5, 7, 12, 4


@in_float32()
def check_part(part: Any) -> list[str]:
    """Checks a guide or a prior: a class, an instance, a name, or every one that a .py file defines.

    Returns what was checked. Raises an `InputError` that names the first rule that is broken.
    """
    checked = []
    for one in _candidates(part):
        kind = one if isinstance(one, type) else type(one)
        if not issubclass(kind, Guide | Prior):
            raise InputError(f"{kind.__name__} must be a subclass of pyro_vbc.Guide or pyro_vbc.Prior")
        with seeded(0, torch.device("cpu")), pyro.validation_enabled(True), torch.enable_grad():
            try:
                (_check_guide if issubclass(kind, Guide) else _check_prior)(one)
            except _Broken as error:
                raise InputError(f"{kind.__name__} breaks the contract: {error}") from error.__cause__
        checked.append(kind.__name__)
    return checked


def built(kind: str, part: Any, *sizes: Any) -> Any:
    """A copy of the user's instance, or a new one of their class, after the checks that cost nothing."""
    name = getattr(part, "__name__", type(part).__name__)
    if issubclass(part if isinstance(part, type) else type(part), Prior if kind == "guide" else Guide):
        raise InputError(f"{name} is no {kind}")
    try:
        arguments = "dim" if kind == "guide" else "num_classes, dim, scale, learn_scale"
        with _rule(f"it must be built as {name}({arguments})"):
            new = copy.deepcopy(part).cpu().float() if isinstance(part, nn.Module) else part(*sizes)
        with seeded(0, torch.device("cpu")), torch.no_grad():
            duplicate = copy.deepcopy(new).eval()
            if kind == "guide":
                _check_output(duplicate, torch.randn(ROWS, sizes[0]))
            else:
                _check_shapes("classes [B]", lambda: duplicate(torch.zeros(ROWS).long()), (ROWS,), sizes[1])
    except _Broken as error:
        raise InputError(f"{name} breaks the contract: {error}") from error.__cause__
    return new


def _candidates(part: Any) -> list[Any]:
    if registry.is_file(part):
        if found := registry.defined_in(registry.run_file(Path(part)), (Guide, Prior)):
            return found
        raise InputError(f"{part} defines no subclass of pyro_vbc.Guide or pyro_vbc.Prior")
    if not isinstance(part, str):
        return [part]
    kinds = {name: kind for kind in ("guide", "prior") for name in registry.names(kind)}
    if part not in kinds:
        raise InputError(f"{part!r} is no .py file, and none of {listing(kinds, len(kinds))}")
    return [registry.find(kinds[part], part)]


class _Broken(Exception):
    pass


@contextmanager
def _rule(text: str) -> Iterator[Callable[..., None]]:
    def require(holds: Any, found: object = None) -> None:
        if not holds:
            raise _Broken(text if found is None else f"{text}, and has {found}")

    try:
        yield require
    except (_Broken, InputError):
        raise
    except Exception as error:
        raise _Broken(f"{text} ({type(error).__name__}: {' '.join(str(error).split())[:200]})") from error


def _builder(part: Any, *sizes: Any) -> Callable[[], Any]:
    return lambda: part(*sizes) if isinstance(part, type) else copy.deepcopy(part).cpu().float()


def _check_guide(part: Any) -> None:
    build = _builder(part, DIM)
    with _rule("it must be built as Class(dim), and call super().__init__(dim)"):
        guide = build()
        dim = guide.dim
    features = torch.randn(ROWS, dim, requires_grad=True)
    _check_output(guide, features)
    _check_shapes("the features [B, 1, k] of label sets", lambda: guide(features[:, None]), (ROWS, 1), dim)
    with _rule("rsample must carry a gradient to the features") as require:
        guide(features).rsample((DRAWS,)).square().sum().backward()
        require(features.grad is not None and features.grad.any())
    _check_training(guide, registry.find("prior", "orthogonal")(CLASSES, dim))
    with _rule("observe(features, y) must take classes and label sets"), torch.no_grad():
        for y in (torch.randint(2, (200, CLASSES)).float(), torch.arange(200) % CLASSES):
            guide.eval().observe(torch.randn(200, dim), y)
    z = torch.randn(DRAWS, ROWS, dim)
    with _rule("in eval mode, a row's distribution must depend on that row alone") as require:
        require(_close(guide(features).log_prob(z)[:, :2], guide(features[:2]).log_prob(z[:, :2])))
    _check_saving(guide, build, lambda one: one(features).log_prob(z))


def _check_output(guide: nn.Module, features: Tensor) -> None:
    _check_shapes("features [B, k]", lambda: guide(features), (ROWS,), features.shape[1])
    with _rule("its mean is the embedding, and must be finite") as require, suppress(NotImplementedError):
        require(guide(features).mean.isfinite().all())


def _check_prior(part: Any) -> None:
    build = _builder(part, CLASSES, DIM, 3.0, True)
    with _rule("it must be built as Class(num_classes, dim, scale, learn_scale), and pass those to super()"):
        prior = build()
        classes, dim = prior.num_classes, prior.dim
    with _rule("directions() must have the shape [C, k]") as require:
        require(prior.directions().shape == (classes, dim), list(prior.directions().shape))
    y, sets = torch.arange(ROWS) % classes, torch.randint(2, (ROWS, 1, classes)).float()
    _check_shapes("classes [B]", lambda: prior(y), (ROWS,), dim)
    _check_shapes("label sets [B, 1, C]", lambda: prior(sets), (ROWS, 1), dim)
    _check_training(registry.find("guide", "lvvc")(dim), prior)
    z, shares = torch.randn(ROWS, dim), torch.rand(classes).softmax(0)
    with _rule("marginal(frequencies) must equal Σ_y p(y) p(z|y)") as require:
        each = prior.eval()(torch.arange(classes)).log_prob(z[:, None])
        require(_close(prior.marginal(shares).log_prob(z), (each + shares.log()).logsumexp(1)))
    _check_saving(prior, build, lambda one: one(y).log_prob(z))


def _check_shapes(given: str, make: Callable[[], Any], batch: tuple[int, ...], dim: int) -> None:
    text = f"for {given} it must give a Pyro distribution of the batch {list(batch)} and the event [{dim}]"
    with _rule(text) as require:
        found = make()
        require(isinstance(found, pyro.distributions.Distribution), f"a {type(found).__module__} object")
        shapes = f"{list(found.batch_shape)} and {list(found.event_shape)} (is .to_event(1) missing?)"
        require((found.batch_shape, found.event_shape) == (batch, (dim,)), shapes)


def _check_training(guide: Guide, prior: Prior) -> None:
    classes, dim = prior.num_classes, prior.dim
    chain = LabelChain(dim, [[0], list(range(1, classes))], False, 8)
    for likelihood, y in (
        (CategoricalLikelihood(dim, classes), torch.arange(ROWS) % classes),
        (chain, torch.randint(2, (ROWS, classes)).float()),
    ):
        network = VariationalClassifier(Encoder(nn.Identity(), nn.Linear(3, dim)), guide, prior, likelihood)
        with _rule("the ELBO and its gradients must be finite, and reach every parameter") as require:
            network.train().zero_grad()
            elbo = make_elbo("elbo", DRAWS, network.max_plate_nesting)
            loss = elbo.differentiable_loss(network.model, network.guide, torch.randn(ROWS, 3), y)
            loss.backward()
            require(loss.isfinite())
            for name, parameter in network.named_parameters():
                reached = parameter.grad is not None and parameter.grad.isfinite().all()
                require(reached or not parameter.requires_grad, f"no finite gradient for {name}")


def _check_saving(part: nn.Module, build: Callable[[], nn.Module], output: Callable[[Any], Tensor]) -> None:
    with _rule("all its state must be in parameters and buffers, or a saved run loses it") as require:
        fresh = build().eval()
        fresh.load_state_dict(copy.deepcopy(part).state_dict())
        require(_close(output(part), output(fresh)))


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-4)
