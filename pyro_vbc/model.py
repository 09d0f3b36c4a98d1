"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y appears in both factors of p(z|y) p(y|x,z), so their product is a training objective and not a normalised
joint distribution. A prediction is p(y|x) = E_q[p(y|x,z)], which needs no label.

Training and prediction run the same two functions. The members of an ensemble share the prior and the
likelihood, and therefore one latent space. Training puts the members in a plate around the model.
"""

from contextlib import AbstractContextManager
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
    """The classifier's network: a torch module with a Pyro `model` and `guide`.

    A fitted `VBClassifier` holds one as ``clf.module_``. Pass its `model` and `guide` to Pyro's `SVI`,
    `Predictive` or `poutine`. Training it further does not renew the classifier's calibration.

    Plain torch modules own every parameter, and none enters Pyro's global parameter store. To train with
    `pyro.optim`, register the network yourself with `pyro.module`.

    Parameters
    ----------
    encoder : Encoder
        Maps encoded rows to features.
    q : Guide or torch.nn.Module
        Maps features to q(z|x). For an ensemble, it is the members' guides joined into one module.
    prior : Prior
        p(z|y).
    likelihood : Likelihood
        p(y|x,z).
    kl_weight : float, default=1.0
        The weight of the KL term in the ELBO. With 0, that term is left out.

    Attributes
    ----------
    encoder, q, prior, likelihood, kl_weight
        As given.
    members : int
        The size of the ensemble, or 1 for a single model.
    spread : Tensor of shape ()
        A calibrated factor on the standard deviation of a diagonal Gaussian q. It applies in eval mode.
    stretch : torch.nn.Module
        The variance inflation, which widens q for rows that lie far from the training rows. It is fitted
        only for a distance-aware guide, and applies in eval mode.

    Examples
    --------
    An untrained network for 5 inputs, 4 latent dimensions and 3 classes stands in for ``clf.module_`` here.

    >>> import torch
    >>> from pyro.infer import Predictive
    >>> from pyro_vbc.guides.lvvc import LVVC
    >>> from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
    >>> from pyro_vbc.inference.encoder import Encoder
    >>> from pyro_vbc.model import VariationalClassifier
    >>> from pyro_vbc.priors.orthogonal import OrthogonalPrior
    >>> encoder = Encoder(torch.nn.Identity(), torch.nn.Linear(5, 4))
    >>> net = VariationalClassifier(encoder, LVVC(4), OrthogonalPrior(3, 4), CategoricalLikelihood(4, 3))
    >>> predictive = Predictive(net.model, guide=net.guide, num_samples=100, parallel=True)
    >>> draws = predictive(torch.randn(8, 5))
    >>> draws["y"].shape
    torch.Size([100, 8])
    """

    def __init__(
        self, encoder: Encoder, q: Any, prior: Prior, likelihood: Likelihood, kl_weight: float = 1.0
    ) -> None:
        super().__init__(encoder, q, has_label_plates=likelihood.plate_nesting > 0)
        self.prior = prior
        self.likelihood = likelihood
        self.kl_weight = kl_weight

    def model(self, x: Tensor, y: Tensor | None = None) -> None:
        """Run the Pyro model, p(z|y) p(y|x,z).

        It declares these sites, and returns nothing:

        - "z", the latent vector.
        - "y", the class. Label sets have "y_0", "y_1" and so on instead, one for each layer of the chain.
        - "logits", the calibrated logits. This site exists only when `y` is None.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...)
            Rows as the classifier's schema encodes them, on the network's device.
        y : Tensor of shape (n_rows,) or (n_rows, n_labels), optional
            Positions in `classes_`, or label sets as floats with NaN for an unknown label.
            Without labels, z comes from the marginal prior p(z), and y is drawn.
        """
        if y is not None:
            y = self.on_data_axis(y)
        p_z = self.prior_given(x, y)
        with self.data_plate(x):
            with self.kl_weighted():
                z = pyro.sample("z", p_z)
            self.likelihood.sample(z, y)

    def guide(self, x: Tensor, y: Tensor | None = None) -> None:
        """Run the Pyro guide, q(z|x).

        It declares the site "z", and returns nothing. For an ensemble, q is the mixture of its members.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...)
            Rows as the classifier's schema encodes them, on the network's device.
        y : Tensor, optional
            Ignored. It is there because `SVI` gives the model and the guide the same arguments.
        """
        q_z = self.posterior(x)
        with self.data_plate(x), self.kl_weighted():
            pyro.sample("z", q_z)

    def prior_given(self, x: Tensor, y: Tensor | None) -> Distribution:
        """p(z|y), or p(z) without labels. In a label set, an unknown label counts as its probability."""
        if y is None:
            return self.prior.marginal(self.likelihood.frequencies)
        completed = self.likelihood.complete(y, lambda: self.posterior(x).mean)
        return self.class_prior(completed)

    def class_prior(self, y: Tensor) -> Distribution:
        """p(z|y), for labels of which none is unknown."""
        return self.prior(y)

    def count_rows(self, x: Tensor) -> int:
        return x.shape[0]

    def data_plate(self, x: Tensor) -> pyro.plate:
        return pyro.plate("data", self.count_rows(x), dim=-1 - self.likelihood.plate_nesting, device=x.device)

    def kl_weighted(self) -> AbstractContextManager[Any]:
        """A Pyro handler that multiplies the log probability of z by `kl_weight`."""
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)

    @property
    def max_plate_nesting(self) -> int:
        """The depth of the plates in training, which are over the members, the rows and the labels."""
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
