"""The base classes of the model's swappable parts: the guide, the prior and the likelihood.

Shapes: S draws, M members, B rows, k latent dimensions, C classes or labels.
"""

import math
from typing import Any, Self

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.data.targets import UNLABELLED, Answers, Targets
from pyro_vbc.inference.distributions import ClassMixture, DiagonalNormal
from pyro_vbc.inference.latents import WithLatents

_SHARPENING = 0.2
"""With noisy labels, p(c|z) gets this much more power in the sum over the true class c.

Wrong labels can be explained by the raters, or by classes that overlap. This favours the raters.
"""


class Guide(nn.Module):
    """Base class of a guide: the variational posterior q(z|x) over the latent vector z.

    A guide turns the encoder's features into a distribution. It never sees the label of a row that it
    predicts. Subclass it, write `forward`, and pass the class as ``VBClassifier(guide=...)``.

    Write the guide for one model, since an ensemble builds one for each member. Keep all its state in
    parameters and buffers, or a saved run loses it. `check_part` tests a subclass.

    Parameters
    ----------
    dim : int
        The number of latent dimensions, k. The features have the same width.

    Attributes
    ----------
    dim : int
        The number of latent dimensions.
    keeps_spread : bool, default=False
        Set it to True on a subclass to stop calibration from rescaling the standard deviation of q.
    distance_aware : bool, default=False
        Whether calibration fits the variance inflation, which widens q far from the training rows.
        A guide that sets it must have a buffer named `power`, the exponent of its own inflation.

    Examples
    --------
    >>> import torch
    >>> import pyro.distributions as dist
    >>> from pyro_vbc import Guide
    >>> class HeavyTailed(Guide):
    ...     def forward(self, features):
    ...         return dist.Laplace(features, 0.5).to_event(1)
    >>> q = HeavyTailed(dim=8)(torch.zeros(5, 8))
    >>> q.batch_shape, q.event_shape
    (torch.Size([5]), torch.Size([8]))
    """

    keeps_spread = False
    distance_aware = False

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, features: Tensor) -> Distribution:
        """Return q(z|x) for a batch of rows. Every subclass must write this method.

        Parameters
        ----------
        features : Tensor of shape (..., dim)
            The encoder's output. Its shape is (n_rows, dim) for one class a row, and can be
            (n_rows, 1, dim) for label sets.

        Returns
        -------
        pyro.distributions.Distribution
            A reparameterised distribution. Its event shape is (dim,), and its batch shape is the leading
            axes of `features`. In eval mode, a row's distribution must not depend on the other rows.
        """
        raise NotImplementedError

    def observe(self, features: Tensor, y: Tensor) -> None:
        """Fit statistics of the training rows. It is called once after training, and is optional.

        Parameters
        ----------
        features : Tensor of shape (n_rows, dim)
            The features of up to 10,000 training rows.
        y : Tensor of shape (n_rows,) or (n_rows, n_labels)
            Their class indices, or their label sets as floats with NaN for an unknown label.
        """


class Prior(WithLatents):
    """Base class of a prior over the latent vector, given the label: p(z|y) = N(s·u_y, I).

    Class y has the direction u_y, and all classes share the scale s. Subclass it, write `directions`, and
    pass the class as ``VBClassifier(prior=...)``. For another family than N(s·u_y, I), also override
    `forward` and `marginal`. `latents` may declare global latents. `check_part` tests a subclass.

    Parameters
    ----------
    num_classes : int
        The number of classes or labels, C.
    dim : int
        The number of latent dimensions, k.
    scale : float, default=6.0
        The scale s. With unit directions, it is the distance of each class mean from the origin.
    learn_scale : bool, default=False
        Whether training may change the scale.

    Attributes
    ----------
    num_classes : int
        The number of classes or labels.
    dim : int
        The number of latent dimensions.
    log_scale : Tensor of shape ()
        log s. It is a parameter if `learn_scale` is set, and otherwise a buffer.

    Examples
    --------
    >>> import torch
    >>> from pyro_vbc import Prior
    >>> class Axes(Prior):
    ...     def directions(self):
    ...         return torch.eye(self.num_classes, self.dim, device=self.log_scale.device)
    >>> prior = Axes(num_classes=2, dim=3, scale=4.0)
    >>> prior(torch.tensor([1, 0])).mean
    tensor([[0., 4., 0.],
            [4., 0., 0.]])
    """

    log_scale: Tensor
    places_classes = False
    """Whether the directions say how the classes are related. The head then stays on those directions."""

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.dim = dim
        log_scale = torch.tensor(float(scale)).log()
        if learn_scale:
            self.log_scale = nn.Parameter(log_scale)
        else:
            self.register_buffer("log_scale", log_scale)

    def directions(self) -> Tensor:
        """Return the direction u of each class. Every subclass must write this method.

        Returns
        -------
        Tensor of shape (num_classes, dim)
            One vector for each class, usually of length 1, on the device of `log_scale`.
        """
        raise NotImplementedError

    def describe(self, classes: list[Any], vectors: Tensor | None) -> None:
        """Take in what is known of the classes. This method is optional.

        A fit calls it once, before training. Opening a run does not, so keep what you need in buffers or
        parameters that `__init__` has made.

        Parameters
        ----------
        classes : list
            The classes, in the order of `classes_`.
        vectors : Tensor of shape (num_classes, n_attributes), or None
            The attribute vectors of ``classes={class: vector}``. For text and photos, otherwise the
            embeddings of the declared classes' names, with zeros for a name that says nothing.
        """

    def means(self) -> Tensor:
        """Return the mean s·u of each class.

        Returns
        -------
        Tensor of shape (num_classes, dim)
            The directions times the scale.
        """
        return self.log_scale.exp() * self.directions()

    def forward(self, y: Tensor) -> Distribution:
        """Return p(z|y) for a batch of labels.

        Parameters
        ----------
        y : Tensor of shape (n_rows,) or (..., num_classes)
            Class indices as integers, or label sets as floats from 0 to 1. The model passes label sets
            with the shape (n_rows, 1, num_classes).

        Returns
        -------
        pyro.distributions.Distribution
            Its event shape is (dim,). Its batch shape is (n_rows,), or the leading axes of the label sets.
        """
        return DiagonalNormal(self.centres(y, self.means()))

    @staticmethod
    def centres(y: Tensor, means: Tensor) -> Tensor:
        """Return the prior mean of each row, given its class or its label set.

        Parameters
        ----------
        y : Tensor of shape (n_rows,) or (..., num_classes)
            Class indices or label sets, as in `forward`.
        means : Tensor of shape (num_classes, width)
            One mean for each class or label.

        Returns
        -------
        Tensor of shape (n_rows, width) or (..., width)
            The mean of the row's class. For a label set, it is the sum of its labels' means, divided by
            the square root of their number.
        """
        if y.is_floating_point():
            # Dividing by √|y| keeps the mean's length near s however many labels a row has.
            return (y @ means) / y.sum(-1, keepdim=True).clamp(min=1).sqrt()
        return nn.functional.embedding(y, means)

    def marginal(self, frequencies: Tensor) -> Distribution:
        """Return the prior with the class summed out, p(z) = Σ_y p(y) p(z|y).

        Parameters
        ----------
        frequencies : Tensor of shape (num_classes,)
            The weight p(y) of each class. The weights are normalised to sum to 1.

        Returns
        -------
        pyro.distributions.Distribution
            A mixture with an empty batch shape and the event shape (dim,).
        """
        return ClassMixture(frequencies, self.means())


class Likelihood(WithLatents):
    """Base class of a likelihood: p(y|x,z), the distribution of the class given the latent vector.

    Subclass it, write `forward`, and pass the class as ``VBClassifier(likelihood=...)``. All other methods
    follow from that one. `latents` may declare global latents. `check_part` tests a subclass.

    Parameters
    ----------
    dim : int
        The number of latent dimensions, k.
    num_classes : int
        The number of classes, C.

    Attributes
    ----------
    dim, num_classes : int
        As given.
    ranks : Tensor of shape (num_classes,)
        Each class's place in the order of the classes, from 0. It is set after `__init__`.
    num_raters : int
        The number of raters behind the training labels, or 1. It is set after `__init__`.
    ordered : bool, default=False
        Set it to True on a subclass that needs the classes to have an order.

    Examples
    --------
    >>> import torch
    >>> import pyro.distributions as dist
    >>> from pyro_vbc import Likelihood
    >>> class Prototypes(Likelihood):
    ...     def __init__(self, dim, num_classes):
    ...         super().__init__(dim, num_classes)
    ...         self.centres = torch.nn.Parameter(torch.eye(num_classes, dim))
    ...     def forward(self, z):
    ...         return dist.Categorical(logits=-(z[..., None, :] - self.centres).norm(dim=-1))
    >>> Prototypes(dim=8, num_classes=3)(torch.zeros(5, 8)).probs.shape
    torch.Size([5, 3])
    """

    ordered = False
    num_raters = 1
    plate_nesting = 0
    """How many plates lie inside the data plate."""

    temperature: Tensor
    offset: Tensor
    """[C], added to the logits before the temperature. It holds new base rates, such as a recalibration's."""
    frequencies: Tensor
    """[C], the frequency of each class among the training rows, with any unlabelled rows as inferred."""
    class_weight: Tensor | None
    ranks: Tensor

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__()
        self.dim = dim
        self.num_classes = num_classes
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("offset", torch.zeros(num_classes))
        self.register_buffer("frequencies", torch.full((num_classes,), 1 / num_classes))
        self.register_buffer("class_weight", None, persistent=False)
        self.register_buffer("ranks", torch.arange(num_classes), persistent=False)

    def forward(self, z: Tensor) -> Distribution:
        """Return p(y|x,z). Every subclass must write this method.

        Parameters
        ----------
        z : Tensor of shape (..., dim)
            Latent vectors, with any leading axes.

        Returns
        -------
        pyro.distributions.Distribution
            A distribution over the positions in `classes_`, from 0 to ``num_classes - 1``. Its batch shape
            is the leading axes of `z`.
        """
        raise NotImplementedError

    def aim(self, directions: Tensor) -> list[Tensor]:
        """Set the starting weights from the prior's class directions. This method is optional.

        Parameters
        ----------
        directions : Tensor of shape (num_classes, dim)
            The unit vector along which the prior puts each class.

        Returns
        -------
        list of Tensor
            The parameters that were set. They stay fixed in an ensemble whose members validate each other.
        """
        return []

    def log_confusion(self) -> Tensor | None:
        """Return how the given labels arise from the true class. This method is optional.

        Returns
        -------
        Tensor of shape (num_raters, num_classes, num_classes), or None
            log p(answer | true class) for each rater. The true class is then a latent, which is summed out
            in training, and `forward` is its distribution. The default, None, takes each label as true.
        """
        return None

    def plausible(self) -> list[Self]:
        """The likelihood under each draw of its global latents. Their disagreement is epistemic."""
        return self.each_draw()

    @classmethod
    def has_label_noise(cls) -> bool:
        return cls.log_confusion is not Likelihood.log_confusion

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        """z [..., k] -> the logits [..., C] that score the labels y, before the temperature.

        Along the first of three or more axes, z meets the draws of any global latents in turn.
        """
        parts = self.each_draw() if z.ndim > 2 else [self]
        if len(parts) == 1:
            return parts[0]._log_probs(z) + self.offset
        positions = [
            torch.arange(i, len(z), len(parts), device=z.device) for i in range(min(len(parts), len(z)))
        ]
        log_probs = torch.cat([part._log_probs(z[at]) for part, at in zip(parts, positions, strict=False)])
        return log_probs[torch.cat(positions).argsort()] + self.offset

    def _log_probs(self, z: Tensor) -> Tensor:
        distribution = self(z)
        if isinstance(distribution, torch.distributions.Categorical):
            return distribution.logits
        classes = torch.arange(self.num_classes, device=z.device, dtype=z.dtype)
        return distribution.log_prob(classes.view(-1, *[1] * (z.ndim - 1))).movedim(0, -1)

    def to_observe(self, z: Tensor, logits: Tensor) -> Distribution:
        """The distribution under which training observes a row's class, given z and its calibrated logits."""
        return dist.Categorical(logits=logits)

    def evidence(self, y: Tensor, answers: Answers | None = None) -> Tensor:
        """What `log_prob` scores: the labels or, under label noise, log p(answers | class) [..., C].

        Without `answers`, each label in y is the one answer for its row.
        """
        log_confusion = self.log_confusion()
        if log_confusion is None:
            return y
        if answers is None:
            return (log_confusion.logsumexp(0) - math.log(len(log_confusion))).T[y]
        return answers.sum_by_row(log_confusion[answers.raters, :, answers.classes]).view(*y.shape, -1)

    def _evidence_by_draw(self, targets: Targets) -> Tensor:
        """`evidence`, with a leading axis if the global latents have several draws."""
        evidence = torch.stack([part.evidence(targets.y, targets.answers) for part in self.each_draw()])
        return evidence[0] if len(evidence) == 1 else evidence

    def log_prob_of_answers(self, logits: Tensor, true_class: Tensor, targets: Targets) -> Tensor:
        """log p(answers | z) under label noise. For an unlabelled row, its drawn `true_class` is scored."""
        evidence = self._evidence_by_draw(targets)
        if targets.beliefs is not None:
            certain = nn.functional.one_hot(true_class, self.num_classes).log()
            evidence = certain.where((targets.y == UNLABELLED)[..., None], evidence)
        log_probs = logits.log_softmax(-1)
        return self.log_prob(logits, evidence + _SHARPENING * log_probs + self._balance(log_probs, targets))

    def posterior_given_answers(self, z: Tensor, targets: Targets) -> Tensor:
        """p(true class | z, answers) [..., C], under label noise."""
        log_probs = self._log_probs(z)
        return (log_probs + self._balance(log_probs, targets) + self._evidence_by_draw(targets)).softmax(-1)

    def _balance(self, log_probs: Tensor, targets: Targets) -> Tensor | float:
        """[..., 1, C], log factors that bring a batch's predictions [..., B, C] to the labels' class shares.

        Sharpening favours whichever class is ahead. Before the network can tell the classes apart, that
        would wipe a class out, and the confusion matrices would then explain its labels as noise.
        """
        if not targets.keeps_shares:
            return 0.0
        shares = log_probs.detach().exp().mean(-2, keepdim=True)
        return (self.frequencies / shares.clamp(min=1e-6)).log()

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        """log p(y|z), [S, B], from logits [S, B, C]. y is the labels, or their `evidence`."""
        if y.is_floating_point():
            return (logits.log_softmax(-1) + y).logsumexp(-1)
        true_logits = logits.gather(-1, y.expand(logits.shape[:-1]).unsqueeze(-1)).squeeze(-1)
        return true_logits - logits.logsumexp(-1)

    def marginal_log_prob(self, z: Tensor, y: Tensor) -> Tensor:
        """log p(y|z), [S, B], after the temperature.

        Averaging these probabilities over the draws marginalises any unknown labels.
        """
        return self.log_prob(self.logits(z, y) / self.temperature, y)

    def probs(self, z: Tensor) -> Tensor:
        """p(y|x), [B, C], as the mean over draws z [S, B, k]. It uses no Pyro handler."""
        return (self.logits(z) / self.temperature).softmax(-1).mean(0)

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        """Sets the base rates from the training labels, and keeps any class weights [C]."""
        counts = torch.bincount(y, minlength=self.num_classes) + 1.0
        self.frequencies.copy_(counts / counts.sum())
        self.class_weight = class_weight

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        """The labels [S, B] or [S, B, C] among the sites that `Predictive` returns."""
        return sites["y"]

    def earlier_labels(self, z: Tensor, y: Tensor | None) -> dict[str, Tensor]:
        """Values for the label sites that later sites depend on.

        A known label takes its value from y. The others are repeatable draws.
        """
        return {}
