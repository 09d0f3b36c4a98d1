"""Checks the contract that every guide, prior and likelihood must keep, whether it is built in or custom."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils._pytree import tree_leaves

from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Guide, Likelihood, Prior
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.inference.latents import WithLatents
from pyro_vbc.inference.supports import onto, support_of
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import registry
from pyro_vbc.utils.devices import PYRO_LOCK, in_float32, seeded

# The sizes all differ, so that a mixed-up axis shows.
DRAWS, ROWS, DIM, CLASSES = 5, 7, 12, 4
_TASK_NAMES = {True: "one class a row", False: "label sets"}
"""By `is_multiclass`."""
_ARGUMENTS = {
    "guide": "dim",
    "prior": "num_classes, dim, scale, learn_scale",
    "likelihood": "dim, num_classes",
}
_BASES = (Guide, Prior, Likelihood)
_BASE_NAMES = "pyro_vbc.Guide, pyro_vbc.Prior or pyro_vbc.Likelihood"
Part = TypeVar("Part", bound=nn.Module)
_OTHER_CLASS_COUNTS = (*range(2, 201), 1000)
"""The numbers of classes to try on a prior that refuses CLASSES."""


@in_float32()
def check_part(part: type | nn.Module | str | os.PathLike[str]) -> list[str]:
    """Check that a part keeps the contract of `Guide`, `Prior` or `Likelihood`.

    It runs the part on small made-up batches on the CPU, for one class a row and for label sets. It checks
    the shapes, the gradients, and that saving loses no state. For a guide, a row's distribution must not
    depend on its batch. For a prior, the marginal must be the mixture of the classes.

    Parameters
    ----------
    part : class, instance, str or path
        A subclass of one of those, an instance of one, the name of a built-in part, or a .py file.
        A file is run, and every part that it defines is checked. An instance is not changed.

    Returns
    -------
    list of str
        The class name of each part that was checked. A part may serve only one of the two tasks, and a prior
        only one number of classes. Its entry then says so, as in "Grades (only for 5 classes)".

    Raises
    ------
    InputError
        If a part breaks the contract, or if `part` is no part. The message names the first rule
        that is broken.

    Examples
    --------
    >>> import pyro.distributions as dist
    >>> from pyro_vbc import Guide, check_part
    >>> class HeavyTailed(Guide):
    ...     def forward(self, features):
    ...         return dist.Laplace(features, 0.5).to_event(1)
    >>> check_part(HeavyTailed)
    ['HeavyTailed']
    >>> check_part("simplex")
    ['SimplexPrior']
    """
    return [_check_candidate(candidate) for candidate in _candidates(part)]


def build_checked(kind: str, part: Any, is_multiclass: bool, *sizes: Any) -> Any:
    """A copy of the user's instance, or a new instance of their class, after the quick checks.

    `kind` is "guide", "prior" or "likelihood", and `sizes` are the constructor's arguments.
    `is_multiclass` says that the data has one class a row, and not label sets.
    """
    name = getattr(part, "__name__", type(part).__name__)
    other_bases = tuple(base for other, base in registry.BASE_CLASSES.items() if other != kind)
    if issubclass(_class_of(part), other_bases):
        raise InputError(f"{name} is no {kind}")
    with _checking(name, seed=False), _rule(f"it must be built as {name}({_ARGUMENTS[kind]})"):
        instance = _builder(part, *sizes)()
    if kind != "guide" and not isinstance(instance, registry.BASE_CLASSES[kind]):
        raise InputError(f"{name} must be a subclass of pyro_vbc.{kind.capitalize()}")
    with _checking(name), torch.no_grad():
        duplicate = cpu_copy(instance).eval()
        if kind == "guide":
            _check_guide_output(duplicate, _features(sizes[0], is_multiclass))
        elif kind == "prior":
            _check_prior_output(duplicate, duplicate.num_classes, sizes[1], is_multiclass)
        else:
            _check_likelihood_output(duplicate)
    return instance


@torch.no_grad()
def check_guide_suits_prior(guide: nn.Module, prior: Prior, is_multiclass: bool) -> None:
    """Refuses a guide that draws z where the prior has no density. `guide` is that of one member."""
    with _checking(type(guide).__name__):
        support = support_of(prior, is_multiclass)
        z = cpu_copy(guide).eval()(_features(prior.dim, is_multiclass)).sample((DRAWS,))
    if not support.check(z).all():
        raise InputError(
            f"{type(prior).__name__} allows z only on {support}, and {type(guide).__name__} draws it "
            "elsewhere: pass a guide with that support"
        )


def cpu_copy(part: Part) -> Part:
    """A deep copy on the CPU, in float32."""
    # A flow caches its last results, and `deepcopy` refuses tensors that are part of a gradient graph.
    attributes = tree_leaves([list(vars(module).values()) for module in part.modules()])
    cached = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    memo = {id(tensor): tensor.detach() for tensor in cached}
    return copy.deepcopy(part, memo).cpu().float()


def signature(distribution: Distribution, z: Tensor) -> Tensor:
    """Numbers that tell one distribution from another: its log density at z.

    A flow with no inverse cannot score z, so a seeded draw stands in for the density.
    """
    try:
        return distribution.log_prob(z)
    except (KeyError, NotImplementedError):
        with seeded(0, z.device):
            return (distribution.sample() * z).sum(-1)


def _class_of(part: object) -> type:
    return part if isinstance(part, type) else type(part)


def _candidates(part: Any) -> list[Any]:
    """The classes or instances that the argument of `check_part` stands for."""
    if registry.is_file(part):
        classes = registry.defined_in(registry.run_file(Path(part)), _BASES)
        if not classes:
            raise InputError(f"{part} defines no subclass of {_BASE_NAMES}")
        return classes
    if not isinstance(part, str):
        return [part]
    kind_by_name = {name: kind for kind in registry.BASE_CLASSES for name in registry.names(kind)}
    if part not in kind_by_name:
        raise InputError(f"{part!r} is no .py file, and none of {listing(kind_by_name, len(kind_by_name))}")
    return [registry.find(kind_by_name[part], part)]


def _check_candidate(part: Any) -> str:
    """Checks one class or instance, and returns its entry in the result of `check_part`."""
    part_class = _class_of(part)
    name = part_class.__name__
    if not issubclass(part_class, _BASES):
        raise InputError(f"{name} must be a subclass of {_BASE_NAMES}")
    with _checking(name), pyro.validation_enabled(True), torch.enable_grad():
        if issubclass(part_class, Guide):
            limits = _check_both_tasks(partial(_check_guide, _builder(part, DIM)))
        elif issubclass(part_class, Likelihood):
            _check_likelihood(_builder(part, DIM, CLASSES))
            limits = []
        else:
            build, limits = _prior_builder(part)
            limits += _check_both_tasks(partial(_check_prior, build))
    return f"{name} (only for {' and '.join(limits)})" if limits else name


class _BrokenRule(Exception):
    pass


@contextmanager
def _rule(text: str) -> Iterator[Callable[..., None]]:
    """A block that tests the rule `text`. It yields `require`, which raises unless its condition holds.

    An exception from the part's own code also counts as breaking the rule.
    """

    def require(holds: Any, actual: object = None) -> None:
        if not holds:
            raise _BrokenRule(text if actual is None else f"{text}, and has {actual}")

    try:
        yield require
    except (_BrokenRule, InputError):
        raise
    except Exception as error:
        one_line = " ".join(str(error).split())
        raise _BrokenRule(f"{text} ({type(error).__name__}: {one_line[:200]})") from error


@contextmanager
def _checking(name: str, seed: bool = True) -> Iterator[None]:
    """Turns a broken rule into an `InputError` that names the part. `seed` fixes the random draws."""
    try:
        # A `PyroModule` writes to Pyro's global store before it can be refused.
        with (
            PYRO_LOCK,
            pyro.get_param_store().scope(),
            seeded(0, torch.device("cpu")) if seed else nullcontext(),
        ):
            yield
    except _BrokenRule as error:
        raise InputError(f"{name} breaks the contract: {error}") from error.__cause__


def _builder(part: Any, *sizes: Any) -> Callable[[], Any]:
    """A function that gives a fresh part: a copy of an instance, or a new instance of a class."""

    def build() -> Any:
        with _OnlyPlainTorch():
            instance = cpu_copy(part) if isinstance(part, nn.Module) else part(*sizes)
        if isinstance(instance, nn.Module):
            _check_tensors_are_registered(instance)
        if isinstance(instance, WithLatents):
            with _OnlyPlainTorch(may_sample=True):
                instance.find_latents().latent_draws()
        return instance

    return build


class _OnlyPlainTorch(Messenger):
    """Refuses the Pyro statements that would silently do nothing in a part."""

    def __init__(self, may_sample: bool = False) -> None:
        self.may_sample = may_sample

    def _pyro_param(self, message: dict[str, Any]) -> None:
        raise _BrokenRule(
            f"the pyro.param {message['name']!r} would never be trained or saved, since Pyro's global store "
            "is not used: make it a torch.nn.Parameter in __init__"
        )

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if not self.may_sample:
            raise _BrokenRule(
                f"the site {message['name']!r} would have no guide: sample a global latent in the method "
                "`latents` of a prior or a likelihood"
            )


def _check_tensors_are_registered(part: nn.Module) -> None:
    for module in part.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
                raise _BrokenRule(
                    f"self.{name} would never be trained or saved: make it a torch.nn.Parameter"
                )


def _check_both_tasks(check: Callable[[bool], None]) -> list[str]:
    """Runs `check(is_multiclass)` for both tasks. The part must pass for at least one.

    Returns the name of the task that the part is limited to, or an empty list if it serves both.
    """
    failures = {}
    for is_multiclass in _TASK_NAMES:
        try:
            check(is_multiclass)
        except _BrokenRule as error:
            failures[is_multiclass] = error
    if len(failures) == len(_TASK_NAMES):
        raise failures[True]
    return [_TASK_NAMES[not is_multiclass] for is_multiclass in failures]


def _features(dim: int, is_multiclass: bool) -> Tensor:
    return torch.randn((ROWS, dim) if is_multiclass else (ROWS, 1, dim))


def _labels(num_classes: int, is_multiclass: bool, rows: int = ROWS) -> Tensor:
    """Class indices [rows], counting down from the last class, or random label sets [rows, C]."""
    if is_multiclass:
        return (-1 - torch.arange(rows)) % num_classes
    return torch.randint(2, (rows, num_classes)).float()


def _check_guide(build: Callable[[], Guide], is_multiclass: bool) -> None:
    with _rule("it must be built as Class(dim), and call super().__init__(dim)"):
        guide = build()
        dim = guide.dim
    features = _features(dim, is_multiclass).requires_grad_()
    _check_guide_output(guide, features)
    with _rule("rsample must carry a gradient to the features") as require:
        guide(features).rsample((DRAWS,)).square().sum().backward()
        require(features.grad is not None and features.grad.any())
    _check_training(guide, registry.find("prior", "orthogonal")(CLASSES, dim), is_multiclass)
    with _rule("observe(features, y) must take training rows and their labels"), torch.no_grad():
        guide.eval().observe(torch.randn(200, dim), _labels(CLASSES, is_multiclass, 200))
    rows, other_rows, z = torch.randn(3, ROWS, dim)
    with _rule("in eval mode, a row's distribution must depend on that row alone") as require:
        same_first_two = torch.cat([rows[:2], other_rows[2:]])
        require(_close(signature(guide(rows), z)[:2], signature(guide(same_first_two), z)[:2]))
    _check_saving(guide, build, lambda instance: signature(instance(rows), z))


def _check_guide_output(guide: nn.Module, features: Tensor) -> None:
    inputs = "features [B, k]" if features.ndim == 2 else "the features [B, 1, k] of label sets"
    _check_shapes(inputs, lambda: guide(features), features.shape[:-1], features.shape[-1])
    with _rule("its mean is the embedding, and must be finite") as require, suppress(NotImplementedError):
        require(guide(features).mean.isfinite().all())


def _prior_builder(part: Any) -> tuple[Callable[[], Prior], list[str]]:
    """A function that builds the prior, and a list of its limits.

    The list is empty unless the prior refuses CLASSES classes. Then it names the first number that works.
    """

    def checked_builder(num_classes: int) -> Callable[[], Prior]:
        build = _builder(part, num_classes, max(DIM, num_classes + 1), 3.0, True)
        with _rule("it must be built as Class(num_classes, dim, scale, learn_scale), and pass those on"):
            prior = build()
            shape = prior.num_classes, prior.dim
        with _rule("directions() must have the shape [C, k]") as require, _OnlyPlainTorch():
            require(prior.directions().shape == shape, list(prior.directions().shape))
        return build

    try:
        return checked_builder(CLASSES), []
    except (_BrokenRule, InputError):
        if isinstance(part, type):  # an instance has its number of classes already
            for num_classes in _OTHER_CLASS_COUNTS:
                with suppress(_BrokenRule, InputError):
                    return checked_builder(num_classes), [f"{num_classes} classes"]
        raise


class _OnSupport(Guide):
    """A guide for any prior, whose z is the features, mapped to where the prior allows it."""

    def __init__(self, dim: int, onto_support: Transform) -> None:
        super().__init__(dim)
        self.onto_support = onto_support

    def forward(self, features: Tensor) -> Distribution:
        return pyro.distributions.Delta(self.onto_support(features), event_dim=1)


def _check_prior(build: Callable[[], Prior], is_multiclass: bool) -> None:
    prior = build()
    num_classes, dim = prior.num_classes, prior.dim
    y = _check_prior_output(prior, num_classes, dim, is_multiclass)
    onto_support = onto(support_of(prior, is_multiclass))
    _check_training(_OnSupport(dim, onto_support), prior, is_multiclass)
    z = onto_support(torch.randn(ROWS, dim))
    frequencies = torch.rand(num_classes).softmax(0)
    with _rule("marginal(frequencies) must equal Σ_y p(y) p(z|y)") as require:
        every_class = torch.arange(num_classes) if is_multiclass else torch.eye(num_classes)
        class_log_probs = prior.eval()(every_class).log_prob(z[:, None])
        expected = (class_log_probs + frequencies.log()).logsumexp(1)
        require(_close(prior.marginal(frequencies).log_prob(z), expected))
    _check_saving(prior, build, lambda instance: instance(y).log_prob(z))


def _check_prior_output(prior: nn.Module, num_classes: int, dim: int, is_multiclass: bool) -> Tensor:
    """Checks the shapes of p(z|y), and returns the labels y that it tried."""
    y = _labels(num_classes, is_multiclass)
    if is_multiclass:
        _check_shapes("classes [B]", lambda: prior(y), (ROWS,), dim)
    else:
        y = y[:, None]
        _check_shapes("label sets [B, 1, C]", lambda: prior(y), (ROWS, 1), dim)
    return y


def _check_likelihood(build: Callable[[], Likelihood]) -> None:
    with _rule("it must be built as Class(dim, num_classes), and pass those on"):
        likelihood = build()
        dim, num_classes = likelihood.dim, likelihood.num_classes
    _check_likelihood_output(likelihood)
    prior = registry.find("prior", "orthogonal")(num_classes, dim)
    _check_training(registry.find("guide", "lvvc")(dim), prior, True, likelihood)
    z = torch.randn(ROWS, dim)
    _check_saving(likelihood.eval(), build, lambda instance: instance.logits(z))


def _check_likelihood_output(likelihood: Likelihood) -> None:
    z = torch.randn(DRAWS, 2, ROWS, likelihood.dim)
    with _rule("for z [..., k] it must give a Pyro distribution of the batch [...] and no event") as require:
        with _OnlyPlainTorch():
            output = likelihood(z)
        require(isinstance(output, pyro.distributions.Distribution), f"a {type(output).__module__} object")
        shapes = f"{list(output.batch_shape)} and {list(output.event_shape)} for z {list(z.shape)}"
        require((output.batch_shape, output.event_shape) == (z.shape[:-1], ()), shapes)
    with _rule("the probabilities of the classes 0 to num_classes - 1 must sum to 1") as require:
        log_probs = likelihood.logits(z)
        require(log_probs.shape[-1] == likelihood.num_classes, f"{log_probs.shape[-1]} classes")
        require(_close(log_probs.logsumexp(-1), torch.zeros(())))


def _check_shapes(inputs: str, call_part: Callable[[], Any], batch: tuple[int, ...], dim: int) -> None:
    """Checks the distribution from `call_part`. `inputs` says, for the message, what the part was given."""
    text = f"for {inputs} it must give a Pyro distribution of the batch {list(batch)} and the event [{dim}]"
    with _rule(text) as require:
        with _OnlyPlainTorch():
            output = call_part()
        require(isinstance(output, pyro.distributions.Distribution), f"a {type(output).__module__} object")
        shapes = f"{list(output.batch_shape)} and {list(output.event_shape)} (is .to_event(1) missing?)"
        require((output.batch_shape, output.event_shape) == (batch, (dim,)), shapes)


def _check_training(
    guide: Guide, prior: Prior, is_multiclass: bool, likelihood: Likelihood | None = None
) -> None:
    num_classes, dim = prior.num_classes, prior.dim
    if is_multiclass:
        likelihood = likelihood or CategoricalLikelihood(dim, num_classes)
    else:
        likelihood = LabelChain(dim, layers=[[0], list(range(1, num_classes))], soft=False, num_draws=8)
    network = VariationalClassifier(Encoder(nn.Identity(), nn.Linear(3, dim)), guide, prior, likelihood)
    with _rule("the ELBO and its gradients must be finite, and reach every parameter") as require:
        network.train().zero_grad()
        has_latents = bool(prior.latent_shapes or likelihood.latent_shapes)
        elbo = make_elbo("elbo", DRAWS, network.max_plate_nesting, vectorize=not has_latents)
        y = _labels(num_classes, is_multiclass)
        loss = elbo.differentiable_loss(network.model, network.guide, torch.randn(ROWS, 3), y)
        loss.backward()
        require(loss.isfinite())
        for name, parameter in network.named_parameters():
            has_gradient = parameter.grad is not None and parameter.grad.isfinite().all()
            require(has_gradient or not parameter.requires_grad, f"no finite gradient for {name}")


def _check_saving(part: nn.Module, build: Callable[[], nn.Module], output: Callable[[Any], Tensor]) -> None:
    """A fresh part that loads this part's state dict must give the same `output`."""
    with _rule("all its state must be in parameters and buffers, or a saved run loses it") as require:
        fresh = build().eval()
        fresh.load_state_dict(cpu_copy(part).state_dict())
        require(_close(output(part), output(fresh)))


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-4)
