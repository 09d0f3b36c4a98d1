"""The contracts of the model's swappable parts.

Shapes: S draws, M members, B rows, k latent dimensions, C classes or labels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.distributions import ClassMixture, DiagonalNormal


class Guide(nn.Module):
    """q(z|x). It sees the encoder's features and never the label of a row that it predicts."""

    keeps_spread = False
    """Whether calibration must leave its standard deviation as it is."""
    distance_aware = False
    """Whether calibration fits how its spread grows with distance. It then has a buffer `power`."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, features: Tensor) -> Distribution:
        """[B, k] -> a reparameterised Pyro distribution with batch shape [B] and event shape [k]."""
        raise NotImplementedError

    def observe(self, features: Tensor, y: Tensor) -> None:
        """Called once after training, with the features [N, k] and the labels of some training rows."""


class Prior(nn.Module):
    """p(z|y) = N(s·u_y, I). A subclass supplies the directions u."""

    log_scale: Tensor

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__()
        self.num_classes, self.dim = num_classes, dim
        log_scale = torch.tensor(float(scale)).log()
        if learn_scale:
            self.log_scale = nn.Parameter(log_scale)
        else:
            self.register_buffer("log_scale", log_scale)

    def directions(self) -> Tensor:
        """u, [C, k]."""
        raise NotImplementedError

    def means(self) -> Tensor:
        """s·u, [C, k]."""
        return self.log_scale.exp() * self.directions()

    def forward(self, y: Tensor) -> Distribution:
        """Class indices [B], or label sets [B, C] of floats in [0, 1] -> batch [B], event [k]."""
        return DiagonalNormal(self.centres(y, self.means()))

    @staticmethod
    def centres(y: Tensor, means: Tensor) -> Tensor:
        """Each row's mean [B, n], from one mean [C, n] a class or label."""
        if y.is_floating_point():
            # Dividing by √|y| keeps the mean's length near s however many labels a row has.
            return (y @ means) / y.sum(-1, keepdim=True).clamp(min=1).sqrt()
        return nn.functional.embedding(y, means)

    def marginal(self, frequencies: Tensor) -> Distribution:
        """p(z) = Σ_y p(y) p(z|y), for class frequencies [C]."""
        return ClassMixture(frequencies, self.means())


class Likelihood(nn.Module):
    """p(y|x,z). A subclass writes `forward`, and every other method follows from that one.

    The defaults are for one class a row. A subclass may override them for speed, or for other labels.
    """

    plate_nesting = 0
    """How many plates lie inside the data plate."""

    temperature: Tensor
    offset: Tensor
    """[C], added to the logits before the temperature. Only a recalibration to new base rates sets it."""
    frequencies: Tensor
    """[C], the classes' shares among the training rows."""
    class_weight: Tensor | None

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__()
        self.dim = dim
        self.num_classes = num_classes
        self.has_unknowns: bool | None = None
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("offset", torch.zeros(num_classes))
        self.register_buffer("frequencies", torch.full((num_classes,), 1 / num_classes))
        self.register_buffer("class_weight", None, persistent=False)

    def forward(self, z: Tensor) -> Distribution:
        """z [..., k] -> a distribution over the class, with the batch shape [...]."""
        raise NotImplementedError

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        """z [..., k] -> the logits [..., C] that score the labels y, before the temperature."""
        classes = torch.arange(self.num_classes, device=z.device).view(-1, *[1] * (z.ndim - 1))
        return self(z).log_prob(classes).movedim(0, -1) + self.offset

    def sample(self, z: Tensor, y: Tensor | None = None) -> None:
        """Declares the label's site. Without y, it also records the calibrated logits, as the site "logits"."""
        logits = self.logits(z) / self.temperature
        if y is None:
            pyro.deterministic("logits", logits, event_dim=1)
        weights = None if y is None or self.class_weight is None else self.class_weight[y]
        with nullcontext() if weights is None else poutine.scale(scale=weights):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        """log p(y|z), [S, B], from logits [S, B, C]."""
        chosen = logits.gather(-1, y.expand(logits.shape[:-1]).unsqueeze(-1)).squeeze(-1)
        return chosen - logits.logsumexp(-1)

    def marginal_log_prob(self, z: Tensor, y: Tensor) -> Tensor:
        """log p(y|z), [S, B], after the temperature. Its mean over the draws sums unknown labels out."""
        return self.log_prob(self.logits(z, y) / self.temperature, y)

    def probs(self, z: Tensor) -> Tensor:
        """p(y|x), [B, C], as the mean over draws z [S, B, k]. It uses no Pyro handler."""
        return (self.logits(z) / self.temperature).softmax(-1).mean(0)

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        """Takes the base rates, and any class weights [C], from the training labels."""
        counts = torch.bincount(y, minlength=self.num_classes) + 1.0
        self.frequencies.copy_(counts / counts.sum())
        self.class_weight = class_weight

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        """The labels in what `Predictive` returns, [S, B] or [S, B, C]."""
        return sites["y"]

    def complete(self, y: Tensor, embedding: Callable[[], Tensor]) -> Tensor:
        """The labels as the prior reads them. `embedding` is called only if some are unknown."""
        return y

    def earlier_labels(self, z: Tensor, y: Tensor | None) -> dict[str, Tensor]:
        """Values for the label sites that later ones read: y where it is known, and else repeatable draws."""
        return {}

    @contextmanager
    def told_of_unknowns(self, has_unknowns: bool | None) -> Iterator[None]:
        """Says whether any label is NaN. Looking would make the host wait for a GPU at every step."""
        self.has_unknowns = has_unknowns
        try:
            yield
        finally:
            self.has_unknowns = None
