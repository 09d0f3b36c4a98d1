"""One class a row."""

from contextlib import nullcontext

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_vbc.interfaces import Likelihood

_MAX_TABLE = 1 << 21
"""Entries of the noise-times-weights table beyond which scaling the noise for each row takes less memory."""
_FEW_DRAWS = 32
"""Fewer draws a member than this make too short a last axis to vectorise, so the rows take their place."""


class CategoricalLikelihood(Likelihood):
    """y ~ Categorical(softmax(head(z) / T)). Labels are class indices [B]."""

    plate_nesting = 0

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(num_classes)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, z: Tensor, y: Tensor | None = None) -> None:
        logits = self.logits(z) / self.temperature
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

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        return self.head(z) + self.offset

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        chosen = logits.gather(-1, y.expand(logits.shape[:-1]).unsqueeze(-1)).squeeze(-1)
        return chosen - logits.logsumexp(-1)

    def probs(self, z: Tensor) -> Tensor:
        bias = (self.head.bias + self.offset) / self.temperature
        return nn.functional.linear(z / self.temperature, self.head.weight, bias).softmax(-1).mean(0)

    def has_shortcut(self, noise: Tensor) -> bool:
        """Whether `gaussian_probs` serves for noise [M, S, k]. It needs mirrored pairs and a linear head."""
        return noise.shape[1] % 2 == 0 and type(self.head) is nn.Linear

    def gaussian_probs(self, loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        """`probs` of loc [M, B, k] + scale [M, B, k] · noise [M, S, k], drawn in logit space.

        z is never built, and a draw shares one product with its mirror image.
        """
        has_table = noise.numel() * self.num_classes <= _MAX_TABLE
        if has_table and noise.shape[1] < _FEW_DRAWS:
            return self._with_rows_last(loc.mT, scale.mT, noise).T
        centre, half = self.logits(loc) / self.temperature, noise[:, ::2]
        if has_table:
            table = (self.head.weight / self.temperature).T.unsqueeze(-1) * half.mT.contiguous().unsqueeze(2)
            spread, classes, draws = (scale @ table.flatten(2)).unflatten(2, table.shape[2:]), 2, 3
        else:
            scaled = (scale / self.temperature).unsqueeze(2) * half.unsqueeze(1)
            spread, classes, draws = nn.functional.linear(scaled, self.head.weight), 3, 2
        centre = centre.unsqueeze(draws)
        above, below = ((centre + spread).softmax(classes), (centre - spread).softmax(classes))
        return (above.mean(draws) + below.mean(draws)).mean(0) / 2

    def _with_rows_last(self, loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        """[C, B] from loc and scale [M, k, B]."""
        head, temperature = self.head, self.temperature
        weight, bias = head.weight / temperature, (head.bias + self.offset) / temperature
        centre = torch.baddbmm(bias[:, None], weight.expand(len(noise), -1, -1), loc)
        table = weight.unsqueeze(1) * noise.unsqueeze(1)
        spread = torch.bmm(table.flatten(1, 2), scale).unflatten(1, table.shape[1:3])
        probs = (spread + centre.unsqueeze(2)).softmax(1)
        return probs.sum(0).sum(1) / (len(noise) * noise.shape[1])  # both axes at once take 20 times as long

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        return sites["y"]
