"""The one contract that every guide and prior keeps, built in or the user's own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Guide, Prior
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import registry
from pyro_vbc.utils.devices import in_float32, seeded

# All different, so that a mixed-up axis shows.
DRAWS, ROWS, DIM, CLASSES = 5, 7, 12, 4
_TASKS = {True: "one class a row", False: "label sets"}
_OTHER_CLASSES = (*range(2, 201), 1000)


@in_float32()
def check_part(part: Any) -> list[str]:
    """Checks a guide or a prior: a class, an instance, a name, or every one that a .py file defines.

    Returns what was checked, with the task or the number of classes of a part that serves only one.
    Raises an `InputError` that names the first rule that is broken.
    """
    checked = []
    for one in _candidates(part):
        kind = one if isinstance(one, type) else type(one)
        if not issubclass(kind, Guide | Prior):
            raise InputError(f"{kind.__name__} must be a subclass of pyro_vbc.Guide or pyro_vbc.Prior")
        with _blamed(kind.__name__), pyro.validation_enabled(True), torch.enable_grad():
            if issubclass(kind, Guide):
                limits = _check_tasks(partial(_check_guide, _builder(one, DIM)))
            else:
                build, limits = _prior_builder(one)
                limits += _check_tasks(partial(_check_prior, build))
        checked.append(kind.__name__ + f" (only for {' and '.join(limits)})" * bool(limits))
    return checked


def built(kind: str, part: Any, is_multiclass: bool, *sizes: Any) -> Any:
    """A copy of the user's instance, or a new one of their class, after the checks that cost nothing.

    `is_multiclass` says that the data has one class a row, and not label sets.
    """
    name = getattr(part, "__name__", type(part).__name__)
    if issubclass(part if isinstance(part, type) else type(part), Prior if kind == "guide" else Guide):
        raise InputError(f"{name} is no {kind}")
    arguments = "dim" if kind == "guide" else "num_classes, dim, scale, learn_scale"
    with _blamed(name, seed=False), _rule(f"it must be built as {name}({arguments})"):
        new = _builder(part, *sizes)()
    with _blamed(name), torch.no_grad():
        duplicate = copied(new).eval()
        if kind == "guide":
            _check_output(duplicate, _features(sizes[0], is_multiclass))
        else:
            _check_given_labels(duplicate, getattr(new, "num_classes", sizes[0]), sizes[1], is_multiclass)
    return new


def copied(part: nn.Module) -> Any:
    """A copy on the CPU. A flow keeps its last results, which cannot be copied with their gradients."""
    kept = tree_leaves([list(vars(module).values()) for module in part.modules()])
    detached = {id(t): t.detach() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(part, detached).cpu().float()


def signature(given: Distribution, z: Tensor) -> Tensor:
    """What tells one distribution from another: its density at z, or a seeded draw if a flow has none."""
    try:
        return given.log_prob(z)
    except (KeyError, NotImplementedError):
        with seeded(0, z.device):
            return (given.sample() * z).sum(-1)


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


@contextmanager
def _blamed(name: str, seed: bool = True) -> Iterator[None]:
    try:
        with seeded(0, torch.device("cpu")) if seed else nullcontext():
            yield
    except _Broken as error:
        raise InputError(f"{name} breaks the contract: {error}") from error.__cause__


def _builder(part: Any, *sizes: Any) -> Callable[[], Any]:
    return lambda: copied(part) if isinstance(part, nn.Module) else part(*sizes)


def _check_tasks(check: Callable[[bool], None]) -> list[str]:
    """The task that a part is limited to, if any. It must serve at least one."""
    faults = {}
    for is_multiclass in _TASKS:
        try:
            check(is_multiclass)
        except _Broken as error:
            faults[is_multiclass] = error
    if len(faults) == len(_TASKS):
        raise faults[True]
    return [_TASKS[not is_multiclass] for is_multiclass in faults]


def _features(dim: int, is_multiclass: bool) -> Tensor:
    return torch.randn((ROWS, dim) if is_multiclass else (ROWS, 1, dim))


def _labels(classes: int, is_multiclass: bool, rows: int = ROWS) -> Tensor:
    return (-1 - torch.arange(rows)) % classes if is_multiclass else torch.randint(2, (rows, classes)).float()


def _check_guide(build: Callable[[], Any], is_multiclass: bool) -> None:
    with _rule("it must be built as Class(dim), and call super().__init__(dim)"):
        guide = build()
        dim = guide.dim
    features = _features(dim, is_multiclass).requires_grad_()
    _check_output(guide, features)
    with _rule("rsample must carry a gradient to the features") as require:
        guide(features).rsample((DRAWS,)).square().sum().backward()
        require(features.grad is not None and features.grad.any())
    _check_training(guide, registry.find("prior", "orthogonal")(CLASSES, dim), is_multiclass)
    with _rule("observe(features, y) must take training rows and their labels"), torch.no_grad():
        guide.eval().observe(torch.randn(200, dim), _labels(CLASSES, is_multiclass, 200))
    rows, others, z = torch.randn(3, ROWS, dim)
    with _rule("in eval mode, a row's distribution must depend on that row alone") as require:
        batches = rows, torch.cat([rows[:2], others[2:]])
        require(_close(*(signature(guide(batch), z)[:2] for batch in batches)))
    _check_saving(guide, build, lambda one: signature(one(rows), z))


def _check_output(guide: nn.Module, features: Tensor) -> None:
    given = "features [B, k]" if features.ndim == 2 else "the features [B, 1, k] of label sets"
    _check_shapes(given, lambda: guide(features), features.shape[:-1], features.shape[-1])
    with _rule("its mean is the embedding, and must be finite") as require, suppress(NotImplementedError):
        require(guide(features).mean.isfinite().all())


def _prior_builder(part: Any) -> tuple[Callable[[], Any], list[str]]:
    """With it comes the number of classes that the prior is limited to, if it refuses the usual one."""

    def builder(classes: int) -> Callable[[], Any]:
        build = _builder(part, classes, max(DIM, classes + 1), 3.0, True)
        with _rule("it must be built as Class(num_classes, dim, scale, learn_scale), and pass those on"):
            prior = build()
            shape = prior.num_classes, prior.dim
        with _rule("directions() must have the shape [C, k]") as require:
            require(prior.directions().shape == shape, list(prior.directions().shape))
        return build

    try:
        return builder(CLASSES), []
    except (_Broken, InputError):
        for classes in _OTHER_CLASSES if isinstance(part, type) else ():
            with suppress(_Broken, InputError):
                return builder(classes), [f"{classes} classes"]
        raise


def _check_prior(build: Callable[[], Any], is_multiclass: bool) -> None:
    prior = build()
    classes, dim = prior.num_classes, prior.dim
    y = _check_given_labels(prior, classes, dim, is_multiclass)
    _check_training(registry.find("guide", "lvvc")(dim), prior, is_multiclass)
    z, shares = torch.randn(ROWS, dim), torch.rand(classes).softmax(0)
    with _rule("marginal(frequencies) must equal Σ_y p(y) p(z|y)") as require:
        alone = torch.arange(classes) if is_multiclass else torch.eye(classes)
        each = prior.eval()(alone).log_prob(z[:, None])
        require(_close(prior.marginal(shares).log_prob(z), (each + shares.log()).logsumexp(1)))
    _check_saving(prior, build, lambda one: one(y).log_prob(z))


def _check_given_labels(prior: nn.Module, classes: int, dim: int, is_multiclass: bool) -> Tensor:
    """Returns the labels that it tried."""
    y = _labels(classes, is_multiclass) if is_multiclass else _labels(classes, is_multiclass)[:, None]
    given, batch = ("classes [B]", (ROWS,)) if is_multiclass else ("label sets [B, 1, C]", (ROWS, 1))
    _check_shapes(given, lambda: prior(y), batch, dim)
    return y


def _check_shapes(given: str, make: Callable[[], Any], batch: tuple[int, ...], dim: int) -> None:
    text = f"for {given} it must give a Pyro distribution of the batch {list(batch)} and the event [{dim}]"
    with _rule(text) as require:
        found = make()
        require(isinstance(found, pyro.distributions.Distribution), f"a {type(found).__module__} object")
        shapes = f"{list(found.batch_shape)} and {list(found.event_shape)} (is .to_event(1) missing?)"
        require((found.batch_shape, found.event_shape) == (batch, (dim,)), shapes)


def _check_training(guide: Guide, prior: Prior, is_multiclass: bool) -> None:
    classes, dim = prior.num_classes, prior.dim
    layers = [[0], list(range(1, classes))]
    likelihood = CategoricalLikelihood(dim, classes) if is_multiclass else LabelChain(dim, layers, False, 8)
    network = VariationalClassifier(Encoder(nn.Identity(), nn.Linear(3, dim)), guide, prior, likelihood)
    with _rule("the ELBO and its gradients must be finite, and reach every parameter") as require:
        network.train().zero_grad()
        elbo, y = make_elbo("elbo", DRAWS, network.max_plate_nesting), _labels(classes, is_multiclass)
        loss = elbo.differentiable_loss(network.model, network.guide, torch.randn(ROWS, 3), y)
        loss.backward()
        require(loss.isfinite())
        for name, parameter in network.named_parameters():
            reached = parameter.grad is not None and parameter.grad.isfinite().all()
            require(reached or not parameter.requires_grad, f"no finite gradient for {name}")


def _check_saving(part: nn.Module, build: Callable[[], nn.Module], output: Callable[[Any], Tensor]) -> None:
    with _rule("all its state must be in parameters and buffers, or a saved run loses it") as require:
        fresh = build().eval()
        fresh.load_state_dict(copied(part).state_dict())
        require(_close(output(part), output(fresh)))


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-4)
