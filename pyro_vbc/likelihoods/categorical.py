"""One class a row."""

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood

_MAX_TABLE = 1 << 21
"""Entries of the noise-times-weights table beyond which scaling the noise for each row takes less memory."""
_FEW_DRAWS = 32
"""Fewer draws a member than this make too short a last axis to vectorise, so the rows take their place."""


class CategoricalLikelihood(Likelihood):
    """y ~ Categorical(softmax(head(z) / T)). Labels are class indices [B]."""

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, z: Tensor) -> Distribution:
        return dist.Categorical(logits=self.head(z))

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        """The head's bias starts at the log of the base rates."""
        super().start_from(y, class_weight)
        counts = torch.bincount(y, minlength=self.num_classes) + 1.0
        rates = counts if class_weight is None else counts * class_weight
        self.head.bias.data.copy_(rates.log() - rates.log().mean())

    # The rest are faster ways to what the base class computes.

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        return self.head(z) + self.offset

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
