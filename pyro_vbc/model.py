"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x) = (1/M) Σ_m q_m(z|x)

y stands on both sides of p(z|y) p(y|x,z), so the product is a training objective and not a normalised
joint. Prediction is p(y|x) = E_q[p(y|x,z)] and takes no label.

The paper has one member, M = 1. Several members share the prior and the likelihood, and so one latent space.
Each trains on its own rows, in a plate outside the data plate.
"""

from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.distributions import DiagonalNormal, MemberMixture, diagonal_gaussian, stack
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.interfaces import Likelihood, Prior
from pyro_vbc.members import is_batchable, member
from pyro_vbc.stretch import Stretch


class VariationalClassifier(nn.Module):
    """Plain modules own every parameter. Nothing enters Pyro's global parameter store.

    With `encoded`, x is the encoder's output: [B, k], or [M, B, k] with labels [M, B] for several members.
    """

    spread: Tensor
    """A factor on the standard deviation of a diagonal Gaussian q. It is fitted with the temperature."""

    def __init__(
        self, encoder: Encoder, q: Any, prior: Prior, likelihood: Likelihood, kl_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.encoder, self.q, self.prior, self.likelihood = encoder, q, prior, likelihood
        self.kl_weight, self.members = kl_weight, encoder.members
        self.register_buffer("spread", torch.ones(()))
        self.stretch = Stretch()

    def model(self, x: Tensor, y: Tensor | None = None, encoded: bool = False) -> None:
        """p(z|y) p(y|x,z). Without labels, z comes from the marginal p(z)."""
        if y is None:
            p_z = self.prior.marginal(self.likelihood.frequencies)
        else:
            y = self._per_row(y)
            p_z = self._prior(self.likelihood.complete(y, lambda: self.posterior(x, encoded).mean), encoded)
        with self._member_plate(x, encoded), self._data_plate(x, encoded):
            with self._kl_weighted():
                z = pyro.sample("z", p_z)
            if encoded and y is not None:
                self.likelihood.observe(z, y)
            else:
                self.likelihood(z, y)

    def guide(self, x: Tensor, y: Tensor | None = None, encoded: bool = False) -> None:
        """q(z|x). y is taken only because SVI calls model and guide alike."""
        q_z = self.posterior(x, encoded)
        with self._member_plate(x, encoded), self._data_plate(x, encoded), self._kl_weighted():
            pyro.sample("z", q_z)

    def posterior(self, x: Tensor, encoded: bool = False) -> Distribution:
        """q(z|x), with batch shape [B], or [B, 1] where label plates nest inside the data plate.

        For encoded x of several members, it is each member's q_m(z|x) along a first axis.
        """
        if encoded or self.training or not self.stretch.is_on:
            q = self._calibrated(self.q(self._per_row(x if encoded else self.encoder(x))))
        else:
            prepared = self.encoder.stem(x)
            features, early = self.encoder.views(prepared)
            if self.encoder.reads_dates:
                _, early = self.encoder.views(self.encoder.without_dates(prepared))
            q = self._calibrated(self.q(self._per_row(features)), self._per_row(self.stretch(early)))
        return q if encoded or self.members == 1 else MemberMixture(q)

    def member_posteriors(self, features: Tensor, early: Tensor) -> Distribution:
        """Features [M, B, k] and low-level ones [B, E] -> each member's q(z|x), with batch shape [M, B]."""
        q = self.q(features) if self.members > 1 else stack([self.q(features[0])])
        return self._calibrated(q, self.stretch(early) if self.stretch.is_on else 1.0)

    def member(self, index: int) -> "VariationalClassifier":
        """One of several members as a network of its own, which shares their weights."""
        own = VariationalClassifier(
            self.encoder.member(index), member(self.q, index), self.prior, self.likelihood
        )
        own.spread, own.stretch = self.spread, self.stretch
        return own.eval()

    @property
    def distance_guides(self) -> list[Any]:
        return [module for module in self.q.modules() if getattr(module, "distance_aware", False)]

    @property
    def max_plate_nesting(self) -> int:
        return (self.members > 1) + 1 + self.likelihood.plate_nesting

    def _member_plate(self, x: Tensor, encoded: bool) -> Any:
        if not encoded or self.members == 1:
            return nullcontext()
        return pyro.plate("members", self.members, dim=-self.max_plate_nesting, device=x.device)

    def _data_plate(self, x: Tensor, encoded: bool) -> Any:
        return pyro.plate(
            "data", x.shape[-2 if encoded else 0], dim=-1 - self.likelihood.plate_nesting, device=x.device
        )

    def _prior(self, y: Tensor, encoded: bool) -> Distribution:
        """A prior with a `forward` of the user's own never sees the member axis."""
        plain = type(self.prior).forward is Prior.forward or is_batchable(self.prior)
        at_once = plain or not encoded or self.members == 1
        return self.prior(y) if at_once else stack([self.prior(own) for own in y])

    def _calibrated(self, q: Distribution, stretch: Tensor | float = 1.0) -> Distribution:
        if self.training or (gaussian := diagonal_gaussian(q)) is None:
            return q
        return DiagonalNormal(gaussian[0], gaussian[1] * (self.spread * stretch), checked=True)

    def _per_row(self, tensor: Tensor) -> Tensor:
        """[B, n] -> [B, 1, n] under nested plates, which puts the rows on the data plate's axis."""
        return tensor.unsqueeze(-2) if self.likelihood.plate_nesting else tensor

    def _kl_weighted(self) -> Any:
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)
