"""The softmax likelihood, for one class a row."""

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood

_MAX_TABLE = 1 << 21
"""The largest table of noise × weights, in entries. Above it, scaling each row's noise takes less memory."""
_FEW_DRAWS = 32
"""With fewer draws a member, the draws are too short a last axis to vectorise, so the rows go last."""


def log_base_rates(y: Tensor, num_classes: int, class_weight: Tensor | None) -> Tensor:
    """[C] logits with a mean of 0, from the weighted counts of the labels y."""
    counts = torch.bincount(y, minlength=num_classes) + 1.0
    log_rates = (counts if class_weight is None else counts * class_weight).log()
    return log_rates - log_rates.mean()


class CategoricalLikelihood(Likelihood):
    """y ~ Categorical(softmax(head(z) / T)). Labels are class indices [B]."""

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, z: Tensor) -> Distribution:
        return dist.Categorical(logits=self.head(z))

    def aim(self, directions: Tensor) -> list[Tensor]:
        self.head.weight.copy_(directions)
        return [self.head.weight]

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        """The head's bias starts at the log of the base rates."""
        super().start_from(y, class_weight)
        self.head.bias.data.copy_(log_base_rates(y, self.num_classes, class_weight))

    # The methods below compute what the base class does, only faster.

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        return self.head(z) + self.offset

    def probs(self, z: Tensor) -> Tensor:
        bias = (self.head.bias + self.offset) / self.temperature
        return nn.functional.linear(z / self.temperature, self.head.weight, bias).softmax(-1).mean(0)

    def has_shortcut(self, noise: Tensor) -> bool:
        """Whether `gaussian_probs` can take noise [M, S, k]. It needs antithetic pairs and a linear head."""
        return noise.shape[1] % 2 == 0 and type(self.head) is nn.Linear

    def gaussian_probs(self, loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        """`probs` [B, C] for the draws z = loc [M, B, k] + scale [M, B, k] · noise [M, S, k].

        The draws are made in logit space, so z is never built. An antithetic pair shares one product.
        """
        table_fits = noise.numel() * self.num_classes <= _MAX_TABLE
        if table_fits and noise.shape[1] < _FEW_DRAWS:
            return self._gaussian_probs_rows_last(loc.mT, scale.mT, noise).T
        mean_logits = self.logits(loc) / self.temperature
        half_noise = noise[:, ::2]  # one draw of each pair
        if table_fits:
            weight = self.head.weight / self.temperature
            table = weight.T.unsqueeze(-1) * half_noise.mT.contiguous().unsqueeze(2)  # [M, k, C, S/2]
            deviations = (scale @ table.flatten(2)).unflatten(2, table.shape[2:])  # [M, B, C, S/2]
            class_axis, draw_axis = 2, 3
        else:
            scaled_noise = (scale / self.temperature).unsqueeze(2) * half_noise.unsqueeze(1)
            deviations = nn.functional.linear(scaled_noise, self.head.weight)  # [M, B, S/2, C]
            class_axis, draw_axis = 3, 2
        mean_logits = mean_logits.unsqueeze(draw_axis)
        probs = (mean_logits + deviations).softmax(class_axis)
        mirrored_probs = (mean_logits - deviations).softmax(class_axis)
        return (probs.mean(draw_axis) + mirrored_probs.mean(draw_axis)).mean(0) / 2

    def _gaussian_probs_rows_last(self, loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        """Probabilities [C, B], from loc and scale [M, k, B] and noise [M, S, k]."""
        members, draws = noise.shape[:2]
        weight = self.head.weight / self.temperature
        bias = (self.head.bias + self.offset) / self.temperature
        mean_logits = torch.baddbmm(bias[:, None], weight.expand(members, -1, -1), loc)  # [M, C, B]
        table = weight.unsqueeze(1) * noise.unsqueeze(1)  # [M, C, S, k]
        deviations = torch.bmm(table.flatten(1, 2), scale).unflatten(1, table.shape[1:3])  # [M, C, S, B]
        probs = (deviations + mean_logits.unsqueeze(2)).softmax(1)
        return probs.sum(0).sum(1) / (members * draws)  # one sum over both axes takes 20 times as long
