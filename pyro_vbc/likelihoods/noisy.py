"""A likelihood for labels that may be wrong: the true class is a latent, and raters confuse it."""

from typing import Self

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood
from pyro_vbc.likelihoods.categorical import log_base_rates

_PERFECT_SKILL = 25.0


class NoisyLikelihood(Likelihood):
    """class ~ Categorical(softmax(head(z))), and each answer ~ Categorical(confusion[rater, class]).

    A confusion matrix's logits are shared ones, plus a skill on the diagonal. Each rater deviates from those.
    This is the model of Dawid and Skene, with a classifier for the class and a hierarchy over the raters.
    """

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        self.head = nn.Linear(dim, num_classes)

    def aim(self, directions: Tensor) -> list[Tensor]:
        self.head.weight.copy_(directions)
        return [self.head.weight]

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        super().start_from(y, class_weight)
        self.head.bias.data.copy_(log_base_rates(y, self.num_classes, class_weight))

    def rule_out_noise(self) -> None:
        """Fixes the guide at raters who are always right."""
        self.mean_field.requires_grad_(False)
        self.mean_field["skill"].get_parameter("loc").fill_(_PERFECT_SKILL)

    def forward(self, z: Tensor) -> Distribution:
        return dist.Categorical(logits=self.head(z))

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        """The true class does not depend on the raters, so one pass serves all draws of their latents."""
        return self._log_probs(z) + self.offset

    def plausible(self) -> list[Self]:
        """All draws give the true class the same probabilities."""
        return self.each_draw()[:1]

    def latents(self) -> None:
        matrix = self.offset.new_zeros(self.num_classes, self.num_classes)
        # The prior's median says that four labels in five are right.
        log_odds = (matrix[0, 0] + 4 * (self.num_classes - 1)).log()
        pyro.sample("skill", dist.Normal(log_odds, 2.0))
        pyro.sample("mix_ups", dist.Normal(matrix, 1.0).to_event(2))
        if self.num_raters > 1:
            # One skill for each rater would rule out a rater who is good, but always mistakes one class.
            deviations = dist.Normal(matrix.expand(self.num_raters, -1, -1), 1.5)
            pyro.sample("rater_mix_ups", deviations.to_event(3))

    def log_confusion(self) -> Tensor:
        diagonal = torch.eye(self.num_classes, device=self.offset.device)
        logits = (self.skill * diagonal + self.mix_ups)[None]
        if self.num_raters > 1:
            logits = logits + self.rater_mix_ups
        return logits.log_softmax(-1)
