"""The result of a forward pass. Each output is computed when it is first read, and then kept.

The fast path uses no Pyro handler and changes no shared state, so threads can share a classifier.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import pyro
import torch
from pyro.infer import Predictive
from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.inference.distributions import Stacked, diagonal_gaussian, from_noise, log_mean, shared_noise
from pyro_vbc.inference.supports import onto, support_of
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import chunk_values, concat_chunks, is_exporting, seeded

CONDITIONING_DRAWS = 1024
"""Known labels give most draws a small weight, so conditioning on them takes more draws."""

T = TypeVar("T")


class _lazy(Generic[T]):
    """`cached_property` without gradients, and without Python 3.11's one lock for all instances."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        with torch.no_grad():
            return vars(instance).setdefault(self.compute.__name__, self.compute(instance))


@dataclass(eq=False, repr=False)
class Prediction:
    """The outputs for B rows. Its fields are what they are computed from."""

    network: VariationalClassifier
    task: Task
    steps: Any
    """The post-hoc steps, by name."""
    noise: Tensor
    """[S, k], standard normal draws that all rows share. Each member takes an equal part of them."""
    seed: int
    features: Tensor
    """[M, B, k], the output of each member's encoder."""
    low_level_features: Tensor
    """[B, E], from the encoder's first layers."""
    undated_features: Tensor | None = None
    """[M, B, k], for a table with dates: the features when all rows are given the same date.

    `low_level_features` then comes from those undated rows too.
    """
    y: Tensor | None = None
    """Labels to score. They never affect a probability."""
    known: Tensor | None = None
    """Labels [B, C] to condition on, with NaN where a label is unknown."""
    predictive: bool = False
    """Whether probabilities and likelihoods come from `Predictive`'s draws, in place of the fast path."""

    per_row: ClassVar[tuple[str, ...]] = ("low_level_features", "y", "known")
    """The fields whose first axis is the rows."""

    def __len__(self) -> int:
        return self.features.shape[1]

    def __getitem__(self, rows: Any) -> Self:
        """Some of the rows, with nothing computed yet."""
        per_row = {name: getattr(self, name) for name in self.per_row}
        selected = {name: values[rows] for name, values in per_row.items() if values is not None}
        if self.undated_features is not None:
            selected["undated_features"] = self.undated_features[:, rows]
        return replace(self, features=self.features[:, rows], **selected)

    @property
    def undated(self) -> Self:
        """The prediction without dates, which the OOD score reads. A new date makes no row unfamiliar."""
        if self.undated_features is None:
            return self
        return replace(self, features=self.undated_features, undated_features=None)

    def chunks(self, num_draws: int | None = None) -> Iterator[Self]:
        """Consecutive parts, each small enough to hold all its draws."""
        width = max(len(self.task.classes), self.noise.shape[1])
        size = max(1, self._chunk_values // ((num_draws or len(self.noise)) * width))
        if is_exporting() or len(self) <= size:
            return iter([self])
        return (self[start : start + size] for start in range(0, len(self), size))

    def _concat_chunks(self, parts: Iterator[Tensor]) -> Tensor:
        """Joins the chunks' outputs into one tensor for all rows."""
        if is_exporting():
            return next(parts)
        return concat_chunks(([part] for part in parts), len(self), device=None)[0]

    @property
    def _chunk_values(self) -> int:
        """How many values a chunk may hold.

        Each chunk reads the whole head, so chunks are larger when the head does not fit the CPU's cache.
        """
        return max(chunk_values(self.noise.device), self.noise.shape[1] * len(self.task.classes) // 2)

    @property
    def labels(self) -> Tensor:
        assert self.y is not None, "this output needs labels"
        return self.y

    @_lazy
    def q(self) -> Distribution:
        """Each member's q(z|x), with batch shape [M, B]."""
        return self.network.member_posteriors(self.features, self.low_level_features)

    def draws(self, noise: Tensor | None = None) -> Tensor:
        """z [S, B, k] from the mixture, one member after the other."""
        noise_per_member = self._per_member(self.noise if noise is None else noise)
        gaussian = diagonal_gaussian(self.q)
        if gaussian:
            loc, scale = gaussian
            return torch.addcmul(loc[:, None], scale[:, None], noise_per_member[:, :, None]).flatten(0, 1)
        assert isinstance(self.q, Stacked)
        members = zip(self.q.parts, noise_per_member, strict=True)
        return torch.cat([_draws(q, member_noise) for q, member_noise in members])

    def _per_member(self, draws: Tensor) -> Tensor:
        """[S, ...] -> [M, S / M, ...]."""
        return draws.unflatten(0, (len(self.features), -1))

    @_lazy
    def member_embeddings(self) -> Tensor:
        """[M, B, k], each member's mean of z."""
        try:
            return self.q.mean
        except NotImplementedError:
            by_member = (self._per_member(chunk.draws()) for chunk in self.chunks())
            return torch.cat([draws.mean(1) for draws in by_member], 1)

    @_lazy
    def embedding(self) -> Tensor:
        """[B, k], the mean of z."""
        return self.member_embeddings.mean(0)

    @_lazy
    def probs(self) -> Tensor:
        """[B, C], p(y|x) = E_q[p(y|z)]."""
        if self.known is not None:
            return self._conditioned()
        if self.predictive:
            return self._from_predictive["probs"]
        likelihood = self.network.likelihood
        noise = self._per_member(self.noise)
        gaussian = diagonal_gaussian(self.q)
        if gaussian and isinstance(likelihood, CategoricalLikelihood) and likelihood.has_shortcut(noise):
            return self._gaussian_probs(likelihood, *gaussian, noise)
        return self._concat_chunks(likelihood.probs(chunk.draws()) for chunk in self.chunks())

    @_lazy
    def probs_at_means(self) -> Tensor:
        """[B, C] for one class a row, at each member's mean of z. This takes a single draw's time."""
        likelihood = self.network.likelihood
        return (likelihood.logits(self.member_embeddings) / likelihood.temperature).softmax(-1).mean(0)

    def _gaussian_probs(
        self, likelihood: CategoricalLikelihood, loc: Tensor, scale: Tensor, noise: Tensor
    ) -> Tensor:
        """[B, C] by the likelihood's shortcut, from `loc` and `scale` [M, B, k] and `noise` [M, S / M, k]."""
        size = max(1, self._chunk_values // (len(self.noise) * likelihood.num_classes))
        if is_exporting() or len(self) <= size:
            return likelihood.gaussian_probs(loc, scale, noise)
        chunks = zip(loc.split(size, 1), scale.split(size, 1), strict=True)
        return self._concat_chunks(likelihood.gaussian_probs(*chunk, noise) for chunk in chunks)

    @_lazy
    def decisions(self) -> Tensor:
        """The likeliest class [B], or booleans [B, C] for the chosen labels."""
        return self.probs.argmax(-1) if self.task.is_multiclass else self.steps.thresholds(self)

    @_lazy
    def _detection(self) -> tuple[Tensor, Tensor]:
        return self.steps.ood(self)

    @property
    def ood_parts(self) -> Tensor:
        """[B, 5], the parts of the OOD score."""
        return self._detection[0]

    @property
    def ood_score(self) -> Tensor:
        """[B]. Higher is less familiar."""
        return self._detection[1]

    @property
    def ood(self) -> Tensor:
        """[B] booleans that flag the unfamiliar rows."""
        return self.ood_score > self.steps.ood.threshold

    @_lazy
    def log_likelihood(self) -> Tensor:
        """[B], log p(y|x). It comes from logits, so it stays finite where a probability rounds to 0."""
        if self.predictive:
            return self._from_predictive["log_likelihood"]
        log_prob = self.network.likelihood.marginal_log_prob
        return self._concat_chunks(log_mean(log_prob(chunk.draws(), chunk.labels)) for chunk in self.chunks())

    @_lazy
    def entropy(self) -> Tensor:
        return self.task.entropy(self.probs)

    @_lazy
    def expected_error(self) -> Tensor:
        """[B], the share of a row's labels that the decisions are expected to have wrong."""
        return self.task.expected_error(self.probs, self.decisions).mean(1)

    @_lazy
    def expected_entropy(self) -> Tensor:
        """[B], the mean over the draws of each draw's entropy."""
        return self._from_predictive["expected_entropy"]

    @_lazy
    def mutual_information(self) -> Tensor:
        """[B], the entropy that the draws of z add, within the members and between them."""
        return (self.entropy - self.expected_entropy).clamp(min=0)

    @_lazy
    def epistemic(self) -> Tensor:
        """[B], the mutual information between the label and the member, together with any global latents.

        Each of them takes all the draws of z here, so that sampling noise is not mistaken for disagreement.
        """
        likelihoods = self.network.likelihood.plausible()
        count = len(self.features) * len(likelihoods)
        if count == 1:
            return torch.zeros_like(self.entropy)
        mean_probs, mean_entropy = torch.zeros_like(self.probs), torch.zeros_like(self.entropy)
        for index, features in enumerate(self.features):
            network = self.network.member_without_encoder(index)
            for likelihood in likelihoods:
                single = network.with_likelihood(likelihood)
                probs = replace(self, network=single, features=features[None], y=None, predictive=False).probs
                mean_probs = mean_probs + probs / count
                mean_entropy = mean_entropy + self.task.entropy(probs) / count
        return (self.task.entropy(mean_probs) - mean_entropy).clamp(min=0).minimum(self.entropy)

    @_lazy
    def energy(self) -> Tensor:
        return self._from_predictive["energy"]

    @_lazy
    def prior_density(self) -> Tensor:
        """[B], -log p(z) of the embedding. A mean of points on a sphere is first moved onto it."""
        marginal = self.network.prior.marginal(self.network.likelihood.frequencies)
        z, support = self.embedding, support_of(self.network.prior, self.task.is_multiclass)
        return -marginal.log_prob(z.where(support.check(z)[:, None], onto(support)(z)))

    @_lazy
    def raw(self) -> Self:
        """The same rows before calibration."""
        network = self.network
        likelihood = copy.deepcopy(network.likelihood)
        likelihood.temperature.fill_(1.0)
        likelihood.offset.zero_()
        network = VariationalClassifier(network.encoder, network.q, network.prior, likelihood)
        return replace(self, network=network.eval())

    @_lazy
    def _from_predictive(self) -> dict[str, Tensor]:
        """The outputs that come from `Predictive`'s draws. Without labels there is no log-likelihood."""
        outputs = concat_chunks(
            (chunk._means_over_draws() for chunk in self.chunks()), len(self), device=None
        )
        return dict(zip(("probs", "expected_entropy", "energy", "log_likelihood"), outputs, strict=False))

    def _means_over_draws(self) -> list[Tensor]:
        """The values of `_from_predictive`, for one chunk."""
        z = self.draws()
        likelihood = self.network.likelihood
        drawn_labels = likelihood.earlier_labels(z, None)
        # The logits do not depend on the class, and drawing one would take longer than all the rest.
        any_class = {"y": z.new_zeros(z.shape[:2], dtype=torch.long)} if self.task.is_multiclass else {}
        logits, _ = through_predictive(self.network, z, self.seed, drawn_labels | any_class)
        probs = self.task.link(logits)
        means = [probs.mean(0), self.task.entropy(probs).mean(0), self.task.energy(logits).mean(0)]
        if self.y is not None:
            if drawn_labels:  # A chain scores each layer given the true labels of the layers before it.
                true_labels = likelihood.earlier_labels(z, self.y)
                logits, _ = through_predictive(self.network, z, self.seed, true_labels)
            means.append(log_mean(likelihood.log_prob(logits, self.y)))
        return means

    def _conditioned(self) -> Tensor:
        """[B, C], the probabilities given the `known` labels."""
        chain = self.network.likelihood
        assert isinstance(chain, LabelChain)
        members = len(self.features)
        num_draws = math.ceil(CONDITIONING_DRAWS / members) * members
        generator = torch.Generator().manual_seed(self.seed)
        noise = shared_noise(num_draws, self.noise.shape[1], generator).to(self.noise)
        uniform = torch.rand(num_draws, 1, chain.spans[-1].start, generator=generator).to(self.noise)
        return self._concat_chunks(
            chain.condition(chunk.draws(noise), chunk.known, uniform)  # type: ignore[arg-type]
            for chunk in self.chunks(num_draws)
        )


def _draws(q: Distribution, noise: Tensor) -> Tensor:
    z = from_noise(q, noise)
    if z is not None:
        return z
    # This guide cannot use the shared noise. Its own draws are repeatable, but depend on the row's batch.
    with seeded(0, noise.device):
        return q.sample(noise.shape[:1])


def through_predictive(
    network: VariationalClassifier, z: Tensor, seed: int, earlier: dict[str, Tensor] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits [S, B, C] and the label sites that `Predictive` gives for draws z [S, B, k].

    `Predictive` is given z and not the guide, because it would run the guide three times.
    `earlier` fixes label sites, such as a chain's first layers, or the global latents.
    """
    given = {"z": z.unsqueeze(2) if network.likelihood.plate_nesting else z, **(earlier or {})}
    latents = network.prior.latent_draws() | network.likelihood.latent_draws()
    in_turn = {name: draws[torch.arange(len(z)) % len(draws)] for name, draws in latents.items()}
    with seeded(seed, z.device), pyro.validation_enabled(False):
        # A part's `latents` need not broadcast over the draws, so those then run one after the other.
        sites = Predictive(network.model, in_turn | given, parallel=not latents)(z[0])
    return sites.pop("logits").reshape(*z.shape[:2], -1), sites
