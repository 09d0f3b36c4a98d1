"""The other losses of the paper's Table 1. Each takes the likelihood's place, on a network without z."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import cross_entropy, logsigmoid, normalize, one_hot

from pyro_vbc.likelihoods.categorical import CategoricalLikelihood


class _ScoredBy(dist.TorchDistribution):
    """Gives each row's class the log probability that is the negative of its loss."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, loss: Callable[[Tensor], Tensor], rows: torch.Size) -> None:
        super().__init__(rows, validate_args=False)
        self.loss = loss

    def log_prob(self, y: Tensor) -> Tensor:
        return -self.loss(y)


class OtherLoss(CategoricalLikelihood):
    """Trains by `loss`, and predicts by the softmax of its head, which need not be linear."""

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        """Features [B, k] and classes [B] -> each row's loss [B]."""
        return cross_entropy(self.head(z), y, reduction="none")

    def to_observe(self, z: Tensor, logits: Tensor) -> Distribution:
        return _ScoredBy(partial(self.loss, z), logits.shape[:-1])

    def probs(self, z: Tensor) -> Tensor:
        return (self.head(z) / self.temperature).softmax(-1).mean(0)


class LabelSmoothing(OtherLoss):
    """From "Rethinking the Inception Architecture for Computer Vision", with ε = 0.1."""

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.head(z), y, reduction="none", label_smoothing=0.1)


class Focal(OtherLoss):
    """From "Focal Loss for Dense Object Detection", with γ = 2."""

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        nll = super().loss(z, y)
        return (1 - (-nll).exp()).square() * nll


class Anchor(OtherLoss):
    """From "Anchor Loss: Modulating Loss Scale Based on Prediction Difficulty", with γ = 0.5."""

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        logits, true = self.head(z), one_hot(y, self.num_classes).bool()
        anchor = (logits[true].sigmoid().detach() - 0.05).clamp(min=0).unsqueeze(1)
        others = (1 + logits.sigmoid() - anchor).sqrt() * logsigmoid(-logits)
        return -torch.where(true, logsigmoid(logits), others).sum(1)


class OrthogonalProjection(OtherLoss):
    """From "Orthogonal Projection Loss": pulls a batch's classes together and at right angles."""

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        cosines, same = normalize(z) @ normalize(z).T, y[:, None] == y
        pairs = same & ~torch.eye(len(y), dtype=torch.bool, device=y.device)
        together = (cosines * pairs).sum() / pairs.sum().clamp(min=1)
        apart = (cosines.abs() * ~same).sum() / (~same).sum().clamp(min=1)
        return super().loss(z, y) + (1 - together) + 0.5 * apart


class _UnitWeights(nn.Linear):
    def forward(self, z: Tensor) -> Tensor:
        return z @ normalize(self.weight).T


class SphereFace(OtherLoss):
    """From "SphereFace: Deep Hypersphere Embedding for Face Recognition", with m = 4."""

    step: Tensor

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        self.head = _UnitWeights(dim, num_classes, bias=False)
        self.register_buffer("step", torch.zeros(()))

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        logits, length = self.head(z), z.norm(dim=1, keepdim=True).clamp(min=1e-8)
        cosine = (logits.gather(1, y[:, None]) / length).clamp(-1, 1)
        turns = (4 * cosine.detach().acos() / math.pi).floor()
        # cos 4θ as a polynomial, since acos has no finite gradient at ±1.
        psi = (1 - 2 * (turns % 2)) * (8 * cosine**4 - 8 * cosine**2 + 1) - 2 * turns
        blend = (1000 / (1 + 0.12 * self.step)).clamp(min=5)
        self.step += 1
        target = length * (blend * cosine + psi) / (1 + blend)
        return cross_entropy(logits.scatter(1, y[:, None], target), y, reduction="none")


class _Kernels(nn.Linear):
    def forward(self, z: Tensor) -> Tensor:
        height, width = (4, 1.8) if self.out_features <= 10 else (14, 2.2)
        squared = z.square().sum(-1, keepdim=True) - 2 * z @ self.weight.T + self.weight.square().sum(1)
        return height * (-squared.clamp(min=0) / width).exp()


class RBFSoftmax(OtherLoss):
    """From "RBF-Softmax: Learning Deep Representative Prototypes with Radial Basis Function Softmax"."""

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        # Features of unit spread lie so far from every prototype that the kernels have no gradient.
        # A linear layer that starts small brings them within reach.
        self.head = nn.Sequential(nn.Linear(dim, dim), _Kernels(dim, num_classes, bias=False))  # type: ignore[assignment]
        self.head.get_parameter("0.weight").data *= 0.1
        self.head.get_parameter("0.bias").data.zero_()
