"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y stands on both sides of p(z|y) p(y|x,z), so the product is a training objective and not a normalised
joint. Prediction is p(y|x) = E_q[p(y|x,z)] and takes no label.
"""

import threading
from typing import Any

import pyro
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.distributions import stack
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.interfaces import Guide, Likelihood, Prior

PYRO_LOCK = threading.RLock()
"""Pyro's handler stack is one list for the whole process. Hold this while a handler is active."""


class VariationalClassifier(nn.Module):
    """Plain modules own every parameter. Nothing enters Pyro's global parameter store.

    With `encoded`, x is the encoder's output, so that the encoder need not run again.
    """

    members = 1

    def __init__(
        self, encoder: Encoder, q: Guide, prior: Prior, likelihood: Likelihood, kl_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.encoder, self.q, self.prior, self.likelihood = encoder, q, prior, likelihood
        self.kl_weight = kl_weight

    def model(self, x: Tensor, y: Tensor | None = None, encoded: bool = False) -> None:
        """p(z|y) p(y|x,z). Without labels, z comes from the marginal p(z)."""
        if y is None:
            p_z = self.prior.marginal(self.likelihood.frequencies)
        else:
            p_z = self.prior(
                self.likelihood.complete(self._per_row(y), lambda: self.posterior(x, encoded).mean)
            )
        with self._rows(x):
            with self._kl_weighted():
                z = pyro.sample("z", p_z)
            self.likelihood(z, None if y is None else self._per_row(y))

    def guide(self, x: Tensor, y: Tensor | None = None, encoded: bool = False) -> None:
        """q(z|x). y is taken only because SVI calls model and guide alike."""
        q_z = self.posterior(x, encoded)
        with self._rows(x), self._kl_weighted():
            pyro.sample("z", q_z)

    def posterior(self, x: Tensor, encoded: bool = False) -> Distribution:
        """q(z|x), with batch shape [B], or [B, 1] where label plates nest inside the data plate."""
        return self.q(self._per_row(x if encoded else self.encoder(x)))

    def member_posteriors(self, features: Tensor) -> Distribution:
        """Features [M, B, k] -> each member's q(z|x), with batch shape [M, B]."""
        return stack([self.q(features[0])])

    @property
    def max_plate_nesting(self) -> int:
        return 1 + self.likelihood.plate_nesting

    def _rows(self, x: Tensor) -> Any:
        return pyro.plate("data", len(x), dim=-self.max_plate_nesting, device=x.device)

    def _per_row(self, tensor: Tensor) -> Tensor:
        """[B, n] -> [B, 1, n] under nested plates, which puts the rows on the data plate's axis."""
        return tensor.unsqueeze(1) if self.likelihood.plate_nesting else tensor

    def _kl_weighted(self) -> Any:
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)
