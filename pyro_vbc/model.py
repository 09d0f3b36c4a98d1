"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y appears in both factors of p(z|y) p(y|x,z), so their product is a training objective and not a normalised
joint distribution. A prediction is p(y|x) = E_q[p(y|x,z)], which needs no label.

Training and prediction run the same two functions. The members of an ensemble share the prior and the
likelihood, and therefore one latent space. Training puts the members in a plate around the rows.

The prior and the likelihood may have global latents, which all rows share. Their sites come first.
A row's class is observed or, if the row has no label, latent.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.schema import Schema
from pyro_vbc.inference.base import Likelihood, Prior
from pyro_vbc.inference.distributions import stack
from pyro_vbc.inference.encoder import Encoder, Roles
from pyro_vbc.inference.ensemble import member
from pyro_vbc.inference.latents import WithLatents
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
    num_rows : int
        The number of training rows. Global latents are weighted by a batch's share of them.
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
        self.num_rows = 0
        self.schema: Schema | None = None

    def model(
        self, x: Any, y: Tensor | None = None, answers: Tensor | None = None, beliefs: Tensor | None = None
    ) -> Tensor | None:
        """Run the Pyro model, p(z|y) p(y|x,z).

        It declares these sites:

        - Any global latents of the prior and the likelihood.
        - "y_latent", the class of each unlabelled row. This site exists only with `beliefs`.
        - "z", the latent vector.
        - "y", the class. Label sets have "y_0", "y_1" and so on instead, one for each layer of the chain.
        - "logits", the calibrated logits. This site exists only when `y` is None.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...), or rows in any form that `fit` takes
            A tensor holds rows as `as_tensor` encodes them.
        y : Tensor of shape (n_rows,) or (n_rows, n_labels), optional
            Positions in `classes_`, or label sets as floats with NaN for an unknown label.
            Without labels, z comes from the marginal prior p(z), and y is drawn.
        answers : Tensor of shape (n_rows, n_answers, 2), optional
            For a likelihood with label noise: the rater and the class of each answer, padded with -1.
        beliefs : Tensor of shape (n_rows, n_classes), optional
            With these, a row whose y is -1 is unlabelled, and its class is a latent.

        Returns
        -------
        Tensor or None
            The calibrated logits, which `Predictive` calls "_RETURN". None if label sets are given.
        """
        x = self.as_tensor(x)
        if y is not None:
            y = self.on_data_axis(y)
        with self.batch_weighted(x, self.prior), self.kl_weighted():
            prior = self.prior.sampled()
        with self.batch_weighted(x, self.likelihood):
            likelihood = self.likelihood.sampled()

        with self.data_plate(x):
            if y is not None and beliefs is not None:
                y = _observed_or_latent(y, likelihood.frequencies)
            p_z = self.prior_given(prior, likelihood, x, y, answers)
            with self.kl_weighted():
                z = pyro.sample("z", p_z)
            return likelihood.sample(z, y, answers)

    def guide(
        self, x: Any, y: Tensor | None = None, answers: Tensor | None = None, beliefs: Tensor | None = None
    ) -> None:
        """Run the Pyro guide, q(z|x).

        It declares any global latents, "y_latent" and "z". For an ensemble, q is the mixture of its members.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...), or rows in any form that `fit` takes
            A tensor holds rows as `as_tensor` encodes them.
        y, answers : Tensor, optional
            As in `model`. The guide reads only which rows are unlabelled.
        beliefs : Tensor of shape (n_rows, n_classes), optional
            q(y), the probabilities of each unlabelled row's class.
        """
        x = self.as_tensor(x)
        if self.prior.latent_shapes:
            with self.batch_weighted(x, self.prior), self.kl_weighted():
                self.prior.latents_guide()
        if self.likelihood.latent_shapes:
            with self.batch_weighted(x, self.likelihood):
                self.likelihood.latents_guide()
        q_z = self.posterior(x)

        with self.data_plate(x):
            if y is not None and beliefs is not None:
                _observed_or_latent(y, beliefs)
            with self.kl_weighted():
                pyro.sample("z", q_z)

    def as_tensor(self, X: Any) -> Tensor:
        """Encode rows as the network reads them.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes. A tensor is taken to be encoded already.

        Returns
        -------
        Tensor of shape (n_rows, ...)
            The rows, on the network's device.
        """
        if isinstance(X, Tensor):
            return X.float() if X.dtype == torch.float64 else X
        assert self.schema is not None, "only a fitted classifier's network can encode rows"
        rows = self.schema.encode(as_inputs(X, self.schema.only_text))
        return rows.take(slice(None)).to(self.spread.device)

    def prior_given(
        self, prior: Prior, likelihood: Likelihood, x: Tensor, y: Tensor | None, answers: Tensor | None
    ) -> Distribution:
        """p(z|y), or p(z) without labels. The likelihood fills in the labels that are unknown or noisy."""
        if y is None:
            by_draw = [part.marginal(likelihood.frequencies) for part in prior.each_draw()]
        else:
            completed = likelihood.complete(y, lambda: self.mean_of_z(x), answers)
            by_draw = [self.class_prior(part, completed) for part in prior.each_draw()]
        if len(by_draw) == 1:
            return by_draw[0]
        row_shape = self.on_data_axis(x.new_empty(self.count_rows(x), 0)).shape[:-1]
        return stack([p_z if p_z.batch_shape else p_z.expand(row_shape) for p_z in by_draw])

    def class_prior(self, prior: Prior, y: Tensor) -> Distribution:
        """p(z|y), for labels of which none is unknown."""
        return prior(y)

    def mean_of_z(self, x: Tensor) -> Tensor:
        """The mean of q(z|x). For a guide that has none in closed form, a draw stands in."""
        q_z = self.posterior(x)
        try:
            return q_z.mean
        except NotImplementedError:
            return q_z.sample()

    def count_rows(self, x: Tensor) -> int:
        return x.shape[0]

    def data_plate(self, x: Tensor) -> AbstractContextManager[Any]:
        return pyro.plate("data", self.count_rows(x), dim=-1 - self.likelihood.plate_nesting, device=x.device)

    def batch_share(self, x: Tensor) -> float:
        """The rows of this batch, as a share of the training rows."""
        return self.count_rows(x) / self.num_rows if self.num_rows else 1.0

    def batch_weighted(self, x: Tensor, part: WithLatents) -> AbstractContextManager[Any]:
        """A Pyro handler under which the part's global latents count once an epoch."""
        return poutine.scale(scale=self.batch_share(x)) if part.latent_shapes else nullcontext()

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


def _observed_or_latent(y: Tensor, probs: Tensor) -> Tensor:
    """Each row's class: its label, or for a row whose y is -1, a draw from these probabilities."""
    with poutine.mask(mask=y < 0):
        drawn = pyro.sample("y_latent", dist.Categorical(probs))
    return y.where(y >= 0, drawn)
