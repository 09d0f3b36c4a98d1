"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y stands on both sides of p(z|y) p(y|x,z), so the product is a training objective and not a normalised
joint. Prediction is p(y|x) = E_q[p(y|x,z)] and takes no label.

Training and prediction run these same two functions. An ensemble's members share the prior and the
likelihood, and so one latent space. Training puts them in a plate around the model.
"""

from typing import Any

import pyro
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood, Prior
from pyro_vbc.inference.encoder import Encoder, Roles
from pyro_vbc.inference.ensemble import member
from pyro_vbc.inference.posterior import AmortizedPosterior
from pyro_vbc.settings.plan import Role


class VariationalClassifier(AmortizedPosterior):
    """The model and its guide. Plain modules own every parameter, and none enters Pyro's global store."""

    def __init__(
        self, encoder: Encoder, q: Any, prior: Prior, likelihood: Likelihood, kl_weight: float = 1.0
    ) -> None:
        super().__init__(encoder, q, has_label_plates=likelihood.plate_nesting > 0)
        self.prior = prior
        self.likelihood = likelihood
        self.kl_weight = kl_weight

    def model(self, x: Tensor, y: Tensor | None = None) -> None:
        """p(z|y) p(y|x,z), for encoded rows x [B, ...] and their labels y.

        Without labels, z comes from the marginal p(z), and y is drawn.
        """
        y = None if y is None else self.on_data_axis(y)
        p_z = self.prior_given(x, y)
        with self.data_plate(x):
            with self.kl_weighted():
                z = pyro.sample("z", p_z)
            self.likelihood.sample(z, y)

    def guide(self, x: Tensor, y: Tensor | None = None) -> None:
        """q(z|x). It takes y only because SVI calls the model and the guide alike."""
        q_z = self.posterior(x)
        with self.data_plate(x), self.kl_weighted():
            pyro.sample("z", q_z)

    def prior_given(self, x: Tensor, y: Tensor | None) -> Distribution:
        """p(z|y), or p(z) without labels. In a label set, an unknown label counts as its probability."""
        if y is None:
            return self.prior.marginal(self.likelihood.frequencies)
        return self.class_prior(self.likelihood.complete(y, lambda: self.posterior(x).mean))

    def class_prior(self, y: Tensor) -> Distribution:
        return self.prior(y)

    def count_rows(self, x: Tensor) -> int:
        return x.shape[0]

    def data_plate(self, x: Tensor) -> pyro.plate:
        return pyro.plate("data", self.count_rows(x), dim=-1 - self.likelihood.plate_nesting, device=x.device)

    def kl_weighted(self) -> Any:
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)

    @property
    def max_plate_nesting(self) -> int:
        """In training: the members, the rows and the labels."""
        member_plates = 1 if self.members > 1 else 0
        return member_plates + 1 + self.likelihood.plate_nesting

    def parameter_roles(self) -> Roles:
        return {
            Role.GUIDE: self.q.parameters(),
            Role.PRIOR: self.prior.parameters(),
            Role.HEAD: self.likelihood.parameters(),
        }

    def member(self, index: int) -> "VariationalClassifier":
        """One member of an ensemble as a network of its own, which shares the ensemble's weights."""
        single = VariationalClassifier(
            self.encoder.member(index), member(self.q, index), self.prior, self.likelihood
        )
        single.spread = self.spread
        single.stretch = self.stretch
        return single.eval()
