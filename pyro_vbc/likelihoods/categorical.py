"""One class a row."""

from contextlib import nullcontext

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_vbc.interfaces import Likelihood

_MAX_TABLE = 1 << 21
"""Entries of the noise-times-weights table beyond which drawing z itself takes less memory."""


class CategoricalLikelihood(Likelihood):
    """y ~ Categorical(softmax(head(z) / T)). Labels are class indices [B]."""

    plate_nesting = 0
    class_weight: Tensor | None

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(num_classes)
        self.head = nn.Linear(dim, num_classes)
        self.register_buffer("class_weight", None, persistent=False)

    def forward(self, z: Tensor, y: Tensor | None = None) -> None:
        logits = self.head(z) / self.temperature
        if y is None:
            pyro.deterministic("logits", logits, event_dim=1)
        weights = None if y is None or self.class_weight is None else self.class_weight[y]
        with nullcontext() if weights is None else poutine.scale(scale=weights):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        counts = torch.bincount(y, minlength=self.num_classes) + 1.0
        self.frequencies.copy_(counts / counts.sum())
        self.class_weight = class_weight
        rates = counts if class_weight is None else counts * class_weight
        self.head.bias.data.copy_(rates.log() - rates.log().mean())

    def logits(self, z: Tensor, y: Tensor) -> Tensor:
        return self.head(z)

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        chosen = logits.gather(-1, y.expand(logits.shape[:-1]).unsqueeze(-1)).squeeze(-1)
        return chosen - logits.logsumexp(-1)

    def link(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def mean_probs(self, z: Tensor) -> Tensor:
        weight, bias = self.head.weight / self.temperature, self.head.bias / self.temperature
        return nn.functional.linear(z, weight, bias).softmax(-1).mean(0)

    def gaussian_probs(self, loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        """Draws in logit space, so that z [S, B, k] is never built. A draw and its mirror share a product."""
        if not self.skips_z(noise):
            return super().gaussian_probs(loc, scale, noise)
        weight = self.head.weight / self.temperature
        centre = (self.head(loc) / self.temperature).unsqueeze(-1)
        half = noise[::2].T.contiguous()
        if not torch.compiler.is_compiling() and scale.stride(0) == 0:  # one scale for all rows
            spread = (weight * scale[0]) @ half
        else:
            table = weight.T.unsqueeze(-1) * half.unsqueeze(1)
            spread = (scale @ table.flatten(1)).unflatten(1, table.shape[1:])
        return ((centre + spread).softmax(1).mean(-1) + (centre - spread).softmax(1).mean(-1)) / 2

    def skips_z(self, noise: Tensor) -> bool:
        return len(noise) % 2 == 0 and noise.numel() * self.num_classes <= _MAX_TABLE

    def entropy(self, probs: Tensor) -> Tensor:
        return -(probs * probs.clamp(min=1e-30).log()).sum(-1)

    def energy(self, logits: Tensor) -> Tensor:
        return -logits.logsumexp(-1)

    def decide(self, probs: Tensor, embedding: Tensor) -> Tensor:
        return probs.argmax(-1)

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        return sites["y"]
