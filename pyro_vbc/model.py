"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y stands on both sides of p(z|y) p(y|x,z), so the product is a training objective and not a normalised
joint. Prediction is p(y|x) = E_q[p(y|x,z)] and takes no label.
"""

import threading
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.encoders.base import Encoder
from pyro_vbc.interfaces import Guide, Likelihood, Prior

PYRO_LOCK = threading.RLock()
"""Pyro's handler stack is one list for the whole process. Hold this while a handler is active."""


class Encoded(NamedTuple):
    """Features [B, k] that stand in for x, so that the encoder need not run again."""

    features: Tensor


class VariationalClassifier(nn.Module):
    """Plain modules own every parameter. Nothing enters Pyro's global parameter store."""

    def __init__(
        self, encoder: Encoder, q: Guide, prior: Prior, likelihood: Likelihood, kl_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.encoder, self.q, self.prior, self.likelihood = encoder, q, prior, likelihood
        self.kl_weight = kl_weight

    def model(self, x: Tensor | Encoded, y: Tensor | None = None) -> None:
        """p(z|y) p(y|x,z). Without labels, z comes from the marginal p(z)."""
        if y is None:
            p_z = self.prior.marginal(self.likelihood.frequencies)
        else:
            p_z = self.prior(self.likelihood.complete(self._per_row(y), lambda: self.posterior(x).mean))
        with self._rows(x):
            with self._kl_weighted():
                z = pyro.sample("z", p_z)
            self.likelihood(z, None if y is None else self._per_row(y))

    def guide(self, x: Tensor | Encoded, y: Tensor | None = None) -> None:
        """q(z|x). y is taken only because SVI calls model and guide alike."""
        q_z = self.posterior(x)
        with self._rows(x), self._kl_weighted():
            pyro.sample("z", q_z)

    def posterior(self, x: Tensor | Encoded) -> Distribution:
        """q(z|x), with batch shape [B], or [B, 1] where label plates nest inside the data plate."""
        return self.q(self._per_row(x.features if isinstance(x, Encoded) else self.encoder(x)))

    @property
    def max_plate_nesting(self) -> int:
        return 1 + self.likelihood.plate_nesting

    def _rows(self, x: Tensor | Encoded) -> Any:
        rows = x.features if isinstance(x, Encoded) else x
        return pyro.plate("data", len(rows), dim=-self.max_plate_nesting, device=rows.device)

    def _per_row(self, tensor: Tensor) -> Tensor:
        """[B, n] -> [B, 1, n] under nested plates, which puts the rows on the data plate's axis."""
        return tensor.unsqueeze(1) if self.likelihood.plate_nesting else tensor

    def _kl_weighted(self) -> Any:
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)
