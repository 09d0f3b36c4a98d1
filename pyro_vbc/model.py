"""The Variational Bayes Classifier as a Pyro model and guide.

    model   z ~ p(z|y)    y ~ p(y|x,z)
    guide   z ~ q(z|x)

y appears in both factors of p(z|y) p(y|x,z), so their product is a training objective and not a normalised
joint distribution. A prediction is p(y|x) = E_q[p(y|x,z)], which needs no label.

Every site and every plate is in this file, apart from any global latents of the prior and the likelihood.

    members                 each member of an ensemble, in training
      data                  each row
        y_latent            its true class, if the row has no label or its labels may be wrong
        z                   its latent vector
        y                   its class; or, for a set of labels, one plate for each layer of the chain:
        labels_0: y_0
        labels_1: y_1

Training runs `model` and `guide`. `Predictive` runs `model` on draws of z, for evaluation and for sampling.
`predict_proba` and `decide` compute the same probabilities without either function.
"""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.targets import UNLABELLED, Targets
from pyro_vbc.inference.base import Likelihood, Prior
from pyro_vbc.inference.distributions import FixedCategorical, stack
from pyro_vbc.inference.encoder import Encoder, Roles
from pyro_vbc.inference.ensemble import is_batchable, member
from pyro_vbc.inference.latents import WithLatents
from pyro_vbc.inference.posterior import AmortizedPosterior
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.settings.plan import Role

Handler = AbstractContextManager[Any]


class Features(NamedTuple):
    """Rows that have been through the encoder: [B, k], or [M, B, k] if each member has a batch of its own.

    Training runs the encoder itself, because it may be compiled or in bfloat16.
    """

    values: Tensor


class _Batch(NamedTuple):
    """The arguments of the model and the guide, in one form."""

    x: Tensor | Features
    targets: Targets | None
    members: int
    """The size of the members' plate. It is 1 outside training, where q is the members' mixture."""
    rows: int
    device: torch.device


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

    def model(self, x: Any, y: Tensor | Targets | None = None) -> Tensor | None:
        """Run the Pyro model, p(z|y) p(y|x,z).

        It declares these sites:

        - Any global latents of the prior and the likelihood.
        - "y_latent", the true class. This site exists only for unlabelled rows and for noisy labels.
        - "z", the latent vector.
        - "y", the class. Label sets have "y_0", "y_1" and so on instead, one for each layer of the chain.
        - "logits", the calibrated logits. This site exists only when `y` is None.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...), or rows in any form that `fit` takes
            A tensor holds rows as `as_tensor` encodes them.
        y : Tensor of shape (n_rows,) or (n_rows, n_labels), or Targets, optional
            Positions in `classes_`, or label sets as floats with NaN for an unknown label.
            `Targets` also hold raters' answers, and q(y) for unlabelled rows.
            Without labels, z comes from the marginal prior p(z), and y is drawn.

        Returns
        -------
        Tensor or None
            The calibrated logits, which `Predictive` calls "_RETURN". None if label sets are given.
        """
        batch = self._batch(x, y)
        targets = batch.targets
        with self._once_an_epoch(batch, self.prior), self._kl_weighted():
            prior = self.prior.sampled(self.prior.latents)
        with self._once_an_epoch(batch, self.likelihood):
            likelihood = self.likelihood.sampled(self.likelihood.latents)

        with self._members_plate(batch), self._rows_plate(batch), self._rows_weighted(batch):
            labels = None if targets is None else self.on_data_axis(targets.y)
            if targets is not None and self._has_latent_class(targets):
                labels = self._true_class_site(targets, likelihood.frequencies)

            p_z = self._p_z(prior, labels, batch)
            with self._kl_weighted():
                z = pyro.sample("z", p_z)

            if isinstance(likelihood, LabelChain):
                return _label_sites(likelihood, z, labels)
            return _class_site(likelihood, z, labels, targets)

    def guide(self, x: Any, y: Tensor | Targets | None = None) -> None:
        """Run the Pyro guide, q(z|x).

        It declares any global latents, "y_latent" and "z". For an ensemble, q is the mixture of its members.

        Parameters
        ----------
        x : Tensor of shape (n_rows, ...), or rows in any form that `fit` takes
            A tensor holds rows as `as_tensor` encodes them.
        y : Tensor or Targets, optional
            As in `model`. Only the guide of "y_latent" reads it.
        """
        batch = self._batch(x, y)
        targets = batch.targets
        with self._once_an_epoch(batch, self.prior), self._kl_weighted():
            self.prior.sampled(self.prior.latents_guide)
        with self._once_an_epoch(batch, self.likelihood):
            likelihood = self.likelihood.sampled(self.likelihood.latents_guide)
        q_z = self._q_z(batch)

        with self._members_plate(batch), self._rows_plate(batch), self._rows_weighted(batch):
            if targets is not None and self._has_latent_class(targets):
                self._true_class_site(targets, _q_y(likelihood, q_z, targets))
            with self._kl_weighted():
                pyro.sample("z", q_z)

    # The plates and the true class, which the model and the guide share.

    def _members_plate(self, batch: _Batch) -> Handler:
        if batch.members == 1:
            return nullcontext()
        return pyro.plate("members", batch.members, dim=-self.max_plate_nesting, device=batch.device)

    def _rows_plate(self, batch: _Batch) -> Handler:
        return pyro.plate("data", batch.rows, dim=-1 - self.likelihood.plate_nesting, device=batch.device)

    def _has_latent_class(self, targets: Targets) -> bool:
        return targets.beliefs is not None or self.likelihood.has_label_noise()

    def _true_class_site(self, targets: Targets, probs: Tensor) -> Tensor:
        """Each row's true class: its label if that is certain, and else a draw from these probabilities."""
        is_latent = (targets.y == UNLABELLED) | self.likelihood.has_label_noise()
        with poutine.mask(mask=is_latent):
            drawn = pyro.sample("y_latent", FixedCategorical(probs))
        return drawn.where(is_latent, targets.y)

    # The distributions of z.

    def _p_z(self, prior: Prior, labels: Tensor | None, batch: _Batch) -> Distribution:
        """p(z|y), or p(z) without labels."""
        if labels is None:
            by_draw = [part.marginal(self.likelihood.frequencies) for part in prior.each_draw()]
        else:
            if isinstance(self.likelihood, LabelChain) and labels.isnan().any():
                labels = self.likelihood.completed(labels, _mean(self._q_z(batch)))
            by_draw = [_given_labels(part, labels) for part in prior.each_draw()]
        if len(by_draw) == 1:
            return by_draw[0]
        row_shape = (batch.rows, *[1] * self.likelihood.plate_nesting)
        return stack([p_z if p_z.batch_shape else p_z.expand(row_shape) for p_z in by_draw])

    def _q_z(self, batch: _Batch) -> Distribution:
        if isinstance(batch.x, Features):
            return self.q(self.on_data_axis(batch.x.values))
        return self.posterior(batch.x)

    # The weights of the ELBO's terms.

    def _kl_weighted(self) -> Handler:
        # Pyro refuses a scale of 0.
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)

    def _rows_weighted(self, batch: _Batch) -> Handler:
        if batch.targets is None or batch.targets.weights is None:
            return nullcontext()
        weights = batch.targets.weights
        return poutine.scale(scale=weights[..., None] if self.has_label_plates else weights)

    def _once_an_epoch(self, batch: _Batch, part: WithLatents) -> Handler:
        """Weights a part's global latents by the batch's share of the training rows."""
        if not part.latent_shapes or not self.num_rows:
            return nullcontext()
        if batch.targets is None or batch.targets.weights is None:
            return poutine.scale(scale=batch.members * batch.rows / self.num_rows)
        return poutine.scale(scale=batch.targets.weights.sum() / self.num_rows)

    def _batch(self, x: Any, y: Tensor | Targets | None) -> _Batch:
        targets = Targets(y) if isinstance(y, Tensor) else y
        if isinstance(x, Features):
            return _Batch(x, targets, self.members, x.values.shape[-2], x.values.device)
        rows = self.as_tensor(x)
        return _Batch(rows, targets, 1, len(rows), rows.device)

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

    def with_likelihood(self, likelihood: Likelihood) -> "VariationalClassifier":
        """The same network with another likelihood. It shares all other weights."""
        network = copy.copy(self)
        network._modules = self._modules | {"likelihood": likelihood}
        return network

    def member(self, index: int) -> "VariationalClassifier":
        """One member of an ensemble as a network of its own, which shares the ensemble's weights."""
        return self if self.members == 1 else self._member_on(self.encoder.member(index), index)

    def member_without_encoder(self, index: int) -> "VariationalClassifier":
        """As `member`, for rows that are features already. It is built several times faster."""
        identity = torch.nn.Identity()
        return self if self.members == 1 else self._member_on(Encoder(identity, identity), index)

    def _member_on(self, encoder: Encoder, index: int) -> "VariationalClassifier":
        single = VariationalClassifier(encoder, member(self.q, index), self.prior, self.likelihood)
        single.spread = self.spread
        single.stretch = self.stretch
        return single.eval()


def _class_site(likelihood: Likelihood, z: Tensor, y: Tensor | None, targets: Targets | None) -> Tensor:
    """y ~ p(y|x,z), for one class a row. Returns the calibrated logits."""
    logits = likelihood.logits(z) / likelihood.temperature
    if y is None or targets is None:
        pyro.deterministic("logits", logits, event_dim=1)
        pyro.sample("y", dist.Categorical(logits=logits))
        return logits
    given = y.where(targets.y == UNLABELLED, targets.y)
    with _scaled(None if likelihood.class_weight is None else likelihood.class_weight[given]):
        if likelihood.has_label_noise():
            # Summing the true class out of this term gives less noisy gradients than its draw would.
            pyro.factor("y", likelihood.log_prob_of_answers(logits, y, targets))
        else:
            pyro.sample("y", likelihood.to_observe(z, logits), obs=y)
    return logits


def _label_sites(chain: LabelChain, z: Tensor, y: Tensor | None) -> Tensor | None:
    """y ~ p(y|x,z) for a set of labels, layer by layer. z is [..., B, 1, k], and y is [..., B, 1, C].

    The axis of size 1 belongs to the labels' plates, which lie inside the rows' plate.
    """

    def layer_site(number: int, logits: Tensor, labels: Tensor | None = None) -> Tensor:
        with pyro.plate(f"labels_{number}", logits.shape[-1], dim=-1, device=logits.device):
            return pyro.sample(f"y_{number}", dist.Bernoulli(logits=logits), obs=labels)

    if y is None:
        logits = chain.logits_while_drawing(z.squeeze(-2), layer_site)
        return pyro.deterministic("logits", logits.unsqueeze(-2), event_dim=1)
    for number, layer in enumerate(chain.observed_layers(z.squeeze(-2), y.squeeze(-2))):
        with _scaled(layer.weights), poutine.mask(mask=layer.is_known):
            layer_site(number, layer.logits, layer.labels)
    return None


@torch.no_grad()
def _q_y(likelihood: Likelihood, q_z: Distribution, targets: Targets) -> Tensor:
    """q(y) [..., C]: the beliefs about an unlabelled row, or the posterior given a row's noisy answers."""
    beliefs = None if targets.beliefs is None else targets.beliefs.dense(likelihood.num_classes)
    if not likelihood.has_label_noise():
        assert beliefs is not None
        return beliefs
    posterior = likelihood.posterior_given_answers(_mean(q_z), targets)
    return posterior if beliefs is None else beliefs.where((targets.y == UNLABELLED)[..., None], posterior)


def _given_labels(prior: Prior, y: Tensor) -> Distribution:
    """p(z|y). A prior with a `forward` of the user's own sees the rows of one member at a time."""
    takes_any_axes = type(prior).forward is Prior.forward or is_batchable(prior)
    axes_of_rows = 3 if y.is_floating_point() else 1
    if takes_any_axes or y.ndim == axes_of_rows:
        return prior(y)
    return stack([_given_labels(prior, part) for part in y])


def _mean(q_z: Distribution) -> Tensor:
    """For a guide that has no mean in closed form, a draw stands in."""
    try:
        return q_z.mean
    except NotImplementedError:
        return q_z.sample()


def _scaled(weights: Tensor | None) -> Handler:
    return nullcontext() if weights is None else poutine.scale(scale=weights)
