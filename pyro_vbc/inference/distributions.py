"""Distribution helpers that Pyro lacks."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints, kl_divergence, register_kl

from pyro_vbc.utils.devices import is_exporting


def diagonal_gaussian(q: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and the standard deviation of q, or None if q is not a plain diagonal Gaussian."""
    if isinstance(q, Independent) and isinstance(q.base_dist, torch.distributions.Normal):
        return q.base_dist.loc, q.base_dist.scale
    return None


def shared_noise(num_draws: int, dim: int, generator: torch.Generator | None = None) -> Tensor:
    """Standard normal noise [S, k] that all rows share.

    The draws come in antithetic pairs, ε and -ε, which halves the error.
    """
    half = torch.randn((num_draws + 1) // 2, dim, generator=generator)
    return torch.stack([half, -half], 1).flatten(0, 1)[:num_draws]


def log_mean(log_values: Tensor) -> Tensor:
    """The log of the mean over the first axis."""
    return log_values.logsumexp(0) - math.log(len(log_values))


def softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), to about 1e-7. On a CPU, torch's own takes six times as long, because of its `log1p`."""
    if x.is_cuda or is_exporting():
        return torch.nn.functional.softplus(x)
    capped = torch.nn.functional.hardtanh(x, -math.inf, 20)  # `clamp` has a slower gradient
    return (capped.exp() + 1).log() + (x - capped)


def stack(parts: Sequence[Distribution]) -> Distribution:
    """Joins the distributions of M members, each of batch shape [...], into one of batch shape [M, ...]."""
    moments = [diagonal_gaussian(part) for part in parts]
    gaussians = [pair for pair in moments if pair is not None]
    if len(gaussians) < len(parts):
        return Stacked(parts)
    locs, scales = zip(*gaussians, strict=True)
    if len(parts) == 1:  # a view saves the copy
        return DiagonalNormal(locs[0][None], scales[0][None], checked=True)
    return DiagonalNormal(torch.stack(locs), torch.stack(scales), checked=True)


def from_noise(q: Distribution, noise: Tensor) -> Tensor | None:
    """Draws [S, B, k] of q, from standard normal noise [S, k] that all rows share.

    Returns None unless q is a diagonal or a low-rank Gaussian.
    """
    gaussian = diagonal_gaussian(q)
    if gaussian is not None:
        loc, scale = gaussian
        return torch.addcmul(loc, scale, noise.unsqueeze(1))
    if not isinstance(q, torch.distributions.LowRankMultivariateNormal):
        return None
    # With L Lᵀ = I + UᵀU, the matrix I + U (I + L)⁻¹ Uᵀ is a square root of I + U Uᵀ.
    scale = q.cov_diag.sqrt()
    u = q.cov_factor / scale.unsqueeze(-1)
    identity = torch.eye(u.shape[-1], device=u.device)
    cholesky = torch.linalg.cholesky(identity + u.mT @ u)
    coefficients = torch.linalg.solve_triangular(identity + cholesky, u.mT @ noise.T, upper=False)
    return q.loc + scale * (noise.unsqueeze(1) + (u @ coefficients).permute(2, 0, 1))


class DiagonalNormal(dist.Independent):
    """`Normal(loc, scale).to_event(1)` with less arithmetic: the scale is not repeated for every particle.

    A scale of None means 1. `checked` says that loc and scale are known to be valid, which saves two passes
    over them.
    """

    def __init__(self, loc: Tensor, scale: Tensor | None = None, *, checked: bool = False) -> None:
        base_scale = loc.new_ones(()) if scale is None else scale
        super().__init__(dist.Normal(loc, base_scale, validate_args=False if checked else None), 1)
        self._scale = scale
        self._last_draw: Tensor | None = None
        self._last_noise: Tensor | None = None

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "DiagonalNormal":
        return DiagonalNormal(self.base_dist.loc.expand(*batch_shape, -1), self._scale)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        loc = self.base_dist.loc
        noise = torch.randn(self._extended_shape(sample_shape), dtype=loc.dtype, device=loc.device)
        z = loc + noise if self._scale is None else torch.addcmul(loc, self._scale, noise)
        self._last_draw = z
        self._last_noise = noise
        return z

    def log_prob(self, z: Tensor) -> Tensor:
        if z is self._last_draw and self._last_noise is not None:
            # (z - loc) / scale is the noise itself, in its value and in its gradient of zero.
            whitened = self._last_noise
        else:
            whitened = z - self.base_dist.loc
            if self._scale is not None:
                whitened = whitened / self._scale
        log_prob = -0.5 * ((whitened * whitened).sum(-1) + z.shape[-1] * math.log(2 * math.pi))
        return log_prob if self._scale is None else log_prob - self._scale.log().sum(-1)


class _VectorDistribution(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True


class Stacked(_VectorDistribution):
    """Distributions of any family and of equal shape, along a new leading batch axis.

    `leading` is the shape of the axes that plates have put before the new one.
    """

    def __init__(self, parts: Sequence[Distribution], leading: tuple[int, ...] = ()) -> None:
        self.parts = parts
        self.leading = torch.Size(leading)
        self.has_rsample = all(part.has_rsample for part in parts)
        shape = torch.Size([*leading, len(parts), *parts[0].batch_shape])
        super().__init__(shape, parts[0].event_shape, validate_args=False)
        # The new axis's position in a draw. A log probability has no event axis, so there it is axis + 1.
        self.axis = -2 - len(parts[0].batch_shape)
        self._last_draw: Tensor | None = None
        self._last_part_draws: Sequence[Tensor] = ()

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "Stacked":
        return Stacked(self.parts, tuple(batch_shape)[: self.axis + 1])

    @property
    def mean(self) -> Tensor:
        return torch.stack([part.mean for part in self.parts]).expand(self.shape())

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.leading
        return self._stack_draws([part.rsample(shape) for part in self.parts])

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.leading
        return self._stack_draws([part.sample(shape) for part in self.parts])

    def _stack_draws(self, draws: list[Tensor]) -> Tensor:
        # A flow with no inverse can score only the very tensor that it last drew, so the draws are kept.
        self._last_part_draws = draws
        self._last_draw = torch.stack(draws, self.axis)
        return self._last_draw

    def log_prob(self, z: Tensor) -> Tensor:
        draws = self._last_part_draws if z is self._last_draw else z.unbind(self.axis)
        log_probs = [part.log_prob(draw) for part, draw in zip(self.parts, draws, strict=True)]
        return torch.stack(log_probs, self.axis + 1)


def unstack(q: Distribution, axis: int) -> Sequence[Distribution]:
    """The inverse of `stack`. `axis` is the position of the member axis in a draw."""
    if isinstance(q, Stacked):
        return q.parts
    gaussian = diagonal_gaussian(q)
    assert gaussian is not None
    locs, scales = (moment.unbind(axis) for moment in gaussian)
    return [DiagonalNormal(loc, scale) for loc, scale in zip(locs, scales, strict=True)]


@register_kl(Stacked, Stacked)
@register_kl(Stacked, Independent)
@register_kl(Independent, Stacked)
def _stacked_kl(q: Distribution, p: Distribution) -> Tensor:
    stacked = q if isinstance(q, Stacked) else p
    assert isinstance(stacked, Stacked)
    pairs = zip(unstack(q, stacked.axis), unstack(p, stacked.axis), strict=True)
    divergences = [kl_divergence(q_part, p_part) for q_part, p_part in pairs]
    return torch.stack(divergences, stacked.axis + 1).expand(q.batch_shape)


class MemberMixture(_VectorDistribution):
    """The equal mixture (1/M) Σ_m q_m of an ensemble's posteriors, which have the batch shape [M, ...].

    The mixture weights are constant, so a draw from a randomly chosen member is already reparameterised.
    `leading` is the shape of the axes that plates have put before the member axis.
    """

    def __init__(self, members: Distribution, leading: tuple[int, ...] = ()) -> None:
        self.members = members
        self.leading = torch.Size(leading)
        self.axis = -1 - len(members.batch_shape)  # the position of the member axis in the members' draws
        super().__init__(self.leading + members.batch_shape[1:], members.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "MemberMixture":
        return MemberMixture(self.members, tuple(batch_shape)[: self.axis + 2])

    @property
    def mean(self) -> Tensor:
        return self.members.mean.mean(0).expand(self.shape())

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        leading = torch.Size(sample_shape) + self.leading
        gaussian = diagonal_gaussian(self.members)
        if gaussian is None:
            (z,) = self._from_random_members(leading, self.members.rsample(leading))
        else:
            # Choosing the moments first takes one draw a row, and not one for each member.
            loc, scale = self._from_random_members(leading, *gaussian)
            z = DiagonalNormal(loc, scale).rsample()
        return z.squeeze(self.axis)

    def _from_random_members(self, leading: tuple[int, ...], *tensors: Tensor) -> list[Tensor]:
        """Chooses a member for each draw and row: each tensor [..., M, B, k] -> [*leading, 1, B, k]."""
        num_members, *row_shape = self.members.batch_shape
        chosen = torch.randint(num_members, (*leading, 1, *row_shape, 1), device=tensors[0].device)
        index = chosen.expand(*chosen.shape[:-1], tensors[0].shape[-1])
        expanded = [tensor.expand(*leading, num_members, *row_shape, -1) for tensor in tensors]
        return [tensor.gather(self.axis, index) for tensor in expanded]

    def log_prob(self, z: Tensor) -> Tensor:
        num_members = self.members.batch_shape[0]
        z = z.unsqueeze(self.axis)
        z = z.expand(*z.shape[: self.axis], num_members, *z.shape[self.axis + 1 :])
        return self.members.log_prob(z).logsumexp(self.axis + 1) - math.log(num_members)


class ClassMixture(_VectorDistribution):
    """Σ_c w_c N(m_c, I), for weights [C] and means [C, k].

    `MixtureSameFamily` would build a [rows, C, k] tensor for the same answers.
    """

    has_rsample = False

    def __init__(self, weights: Tensor, means: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.weights = weights / weights.sum()
        self.means = means
        super().__init__(torch.Size(batch_shape), means.shape[-1:], validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "ClassMixture":
        return ClassMixture(self.weights, self.means, batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        classes = torch.multinomial(self.weights, shape.numel(), replacement=True).view(shape)
        loc = self.means[classes]
        return loc.detach() + torch.randn_like(loc)

    def log_prob(self, z: Tensor) -> Tensor:
        squared_distances = (
            z.square().sum(-1, keepdim=True) - 2 * z @ self.means.T + self.means.square().sum(-1)
        )
        log_normaliser = z.shape[-1] / 2 * math.log(2 * math.pi)
        return (self.weights.log() - squared_distances / 2).logsumexp(-1) - log_normaliser


class FixedCategorical(dist.Categorical):
    """A categorical distribution whose probabilities carry no gradient.

    Its draws then need no score-function term, so every ELBO may treat them as reparameterised.
    """

    has_rsample = True

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.sample(sample_shape)
