"""Distribution helpers that Pyro lacks."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints, kl_divergence, register_kl


def diagonal_gaussian(q: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and the standard deviation of q if it is a plain diagonal Gaussian."""
    if isinstance(q, Independent) and isinstance(q.base_dist, torch.distributions.Normal):
        return q.base_dist.loc, q.base_dist.scale
    return None


def shared_noise(num_draws: int, dim: int, generator: torch.Generator | None = None) -> Tensor:
    """[S, k] standard normal noise for all rows. Each draw has its mirror image, which halves the error."""
    half = torch.randn((num_draws + 1) // 2, dim, generator=generator)
    return torch.stack([half, -half], 1).flatten(0, 1)[:num_draws]


def log_mean(log_values: Tensor) -> Tensor:
    """The log of the mean over the first axis."""
    return log_values.logsumexp(0) - math.log(len(log_values))


def stack(parts: Sequence[Distribution]) -> Distribution:
    """One distribution for each member, of batch shape [...] -> one of batch shape [M, ...]."""
    gaussians = [gaussian for part in parts if (gaussian := diagonal_gaussian(part))]
    if len(gaussians) < len(parts):
        return Stacked(parts)
    loc, scale = (torch.stack(t) if len(t) > 1 else t[0][None] for t in zip(*gaussians, strict=True))
    return DiagonalNormal(loc, scale, checked=True)


def from_noise(q: Distribution, noise: Tensor) -> Tensor | None:
    """Draws [S, B, k] of a Gaussian q, from standard normal noise [S, k] that all rows share. Else None."""
    if gaussian := diagonal_gaussian(q):
        return torch.addcmul(gaussian[0], gaussian[1], noise.unsqueeze(1))
    if not isinstance(q, torch.distributions.LowRankMultivariateNormal):
        return None
    # With L Lᵀ = I + UᵀU, the matrix I + U (I + L)⁻¹ Uᵀ is a square root of I + U Uᵀ.
    scale = q.cov_diag.sqrt()
    u = q.cov_factor / scale.unsqueeze(-1)
    eye = torch.eye(u.shape[-1], device=u.device)
    along = torch.linalg.solve_triangular(
        eye + torch.linalg.cholesky(eye + u.mT @ u), u.mT @ noise.T, upper=False
    )
    return q.loc + scale * (noise.unsqueeze(1) + (u @ along).permute(2, 0, 1))


class DiagonalNormal(dist.Independent):
    """`Normal(loc, scale).to_event(1)` with less arithmetic: the scale is not repeated for every particle.

    A scale of None is 1. `checked` says that the values are valid already, which saves two passes over them.
    """

    def __init__(self, loc: Tensor, scale: Tensor | None = None, *, checked: bool = False) -> None:
        spread = loc.new_ones(()) if scale is None else scale
        super().__init__(dist.Normal(loc, spread, validate_args=False if checked else None), 1)
        self._scale = scale
        self._drawn: tuple[Tensor, Tensor] | None = None

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "DiagonalNormal":
        return DiagonalNormal(self.base_dist.loc.expand(*batch_shape, -1), self._scale)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        loc = self.base_dist.loc
        noise = torch.randn(self._extended_shape(sample_shape), dtype=loc.dtype, device=loc.device)
        z = loc + noise if self._scale is None else torch.addcmul(loc, self._scale, noise)
        self._drawn = z, noise
        return z

    def log_prob(self, z: Tensor) -> Tensor:
        if self._drawn is not None and z is self._drawn[0]:
            # (z - loc) / scale is the noise itself, in its value and in its gradient of zero.
            white = self._drawn[1]
        else:
            white = z - self.base_dist.loc
            white = white if self._scale is None else white / self._scale
        log_prob = -0.5 * ((white * white).sum(-1) + z.shape[-1] * math.log(2 * math.pi))
        return log_prob if self._scale is None else log_prob - self._scale.log().sum(-1)


class _OverVectors(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support, has_rsample = constraints.real_vector, True


class Stacked(_OverVectors):
    """Any distributions of one shape, along a new leading batch axis."""

    def __init__(self, parts: Sequence[Distribution], leading: tuple[int, ...] = ()) -> None:
        """`leading` are the axes that plates have put before the new one."""
        self.parts, self.leading = parts, torch.Size(leading)
        shape = torch.Size([*leading, len(parts), *parts[0].batch_shape])
        super().__init__(shape, parts[0].event_shape, validate_args=False)
        self.axis = -2 - len(parts[0].batch_shape)
        self._drawn: tuple[Tensor | None, Sequence[Tensor]] = None, ()

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "Stacked":
        return Stacked(self.parts, tuple(batch_shape)[: self.axis + 1])

    @property
    def mean(self) -> Tensor:
        return torch.stack([part.mean for part in self.parts]).expand(self.shape())

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.leading
        return self._joined([part.rsample(shape) for part in self.parts])

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.leading
        return self._joined([part.sample(shape) for part in self.parts])

    def _joined(self, draws: list[Tensor]) -> Tensor:
        """It keeps the draws: a flow with no inverse scores only the very tensor that it last gave."""
        self._drawn = (z := torch.stack(draws, self.axis)), draws
        return z

    def log_prob(self, z: Tensor) -> Tensor:
        each = zip(self.parts, self._drawn[1] if z is self._drawn[0] else z.unbind(self.axis), strict=True)
        return torch.stack([part.log_prob(own) for part, own in each], self.axis + 1)


def unstack(q: Distribution, axis: int) -> Sequence[Distribution]:
    """The inverse of `stack`. `axis` is the members' in a draw."""
    if isinstance(q, Stacked):
        return q.parts
    gaussian = diagonal_gaussian(q)
    assert gaussian is not None
    return [DiagonalNormal(*own) for own in zip(*(t.unbind(axis) for t in gaussian), strict=True)]


@register_kl(Stacked, Stacked)
@register_kl(Stacked, Independent)
@register_kl(Independent, Stacked)
def _stacked_kl(q: Distribution, p: Distribution) -> Tensor:
    axis = getattr(q if isinstance(q, Stacked) else p, "axis")  # noqa: B009
    each = [kl_divergence(*pair) for pair in zip(unstack(q, axis), unstack(p, axis), strict=True)]
    return torch.stack(each, axis + 1).expand(q.batch_shape)


class MemberMixture(_OverVectors):
    """(1/M) Σ_m q_m, of members with the batch shape [M, ...].

    The weights are constant, so a draw from a random member is reparameterised as it stands.
    """

    def __init__(self, members: Distribution, leading: tuple[int, ...] = ()) -> None:
        """`leading` are the axes that plates have put before the members' own."""
        self.members, self.leading, self.axis = members, torch.Size(leading), -1 - len(members.batch_shape)
        super().__init__(self.leading + members.batch_shape[1:], members.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "MemberMixture":
        return MemberMixture(self.members, tuple(batch_shape)[: self.axis + 2])

    @property
    def mean(self) -> Tensor:
        return self.members.mean.mean(0).expand(self.shape())

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        leading, shape = torch.Size(sample_shape) + self.leading, self.members.batch_shape
        gaussian = diagonal_gaussian(self.members)
        tensors = gaussian or (self.members.rsample(leading),)
        which = torch.randint(shape[0], (*leading, 1, *shape[1:], 1), device=tensors[0].device)
        chosen = [
            t.expand(*leading, *shape, -1).gather(self.axis, which.expand(*which.shape[:-1], t.shape[-1]))
            for t in tensors
        ]
        return (DiagonalNormal(*chosen).rsample() if gaussian else chosen[0]).squeeze(self.axis)

    def log_prob(self, z: Tensor) -> Tensor:
        count, z = self.members.batch_shape[0], z.unsqueeze(self.axis)
        each = self.members.log_prob(z.expand(*z.shape[: self.axis], count, *z.shape[self.axis + 1 :]))
        return each.logsumexp(self.axis + 1) - math.log(count)


class ClassMixture(_OverVectors):
    """Σ_c w_c N(m_c, I). `MixtureSameFamily` would build a [rows, C, k] tensor for the same answers."""

    has_rsample = False

    def __init__(self, weights: Tensor, means: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.weights, self.means = weights / weights.sum(), means
        super().__init__(torch.Size(batch_shape), means.shape[-1:], validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "ClassMixture":
        return ClassMixture(self.weights, self.means, batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        loc = self.means[torch.multinomial(self.weights, shape.numel(), replacement=True).view(shape)]
        return loc.detach() + torch.randn_like(loc)

    def log_prob(self, z: Tensor) -> Tensor:
        squared = z.square().sum(-1, keepdim=True) - 2 * z @ self.means.T + self.means.square().sum(-1)
        return (self.weights.log() - squared / 2).logsumexp(-1) - z.shape[-1] / 2 * math.log(2 * math.pi)
