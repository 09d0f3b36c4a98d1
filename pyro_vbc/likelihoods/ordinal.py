"""A likelihood for ordered classes, such as grades and ratings."""

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid, pad

from pyro_vbc.inference.base import Likelihood


class OrdinalLikelihood(Likelihood):
    """The cumulative logit model: P(y > c | z) = sigmoid((location(z) - cut_c) · sharpness(z)).

    The cut points rise with c. Its form and its constants were chosen on validation rows.
    """

    ordered = True

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        self.location = nn.Linear(dim, 1, bias=False)
        self.log_sharpness = nn.Linear(dim, 1, bias=False)
        nn.init.zeros_(self.log_sharpness.weight)
        self.cuts = nn.Parameter(torch.zeros(num_classes - 1))
        """The first cut point, and then the log of each gap to the next."""

    def aim(self, directions: Tensor) -> list[Tensor]:
        """The location grows toward the directions of the higher classes."""
        centred_ranks = self.ranks - (self.num_classes - 1) / 2
        self.location.weight.copy_(0.5 * centred_ranks @ directions / centred_ranks.norm())
        return [self.location.weight]

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        """The cut points start near those that give the base rates."""
        super().start_from(y, class_weight)
        rates = self.frequencies.double()[self.ranks.argsort()]
        cuts = 1.5 * rates.cumsum(0)[:-1].logit()
        self.cuts.data.copy_(torch.cat([cuts[:1], cuts.diff().log()]))

    def forward(self, z: Tensor) -> Distribution:
        gaps = self.cuts[1:].exp()
        cuts = torch.cat([self.cuts[:1], gaps]).cumsum(0)
        sharpness = (0.3 * self.log_sharpness(z)).clamp(-3, 3).exp()
        margins = (self.location(z) - cuts) * sharpness
        # sigmoid(a) - sigmoid(b) = sigmoid(a) · sigmoid(-b) · (1 - exp(b - a)) stays exact in the tails.
        above_lower_cut = pad(logsigmoid(margins), (1, 0))
        below_upper_cut = pad(logsigmoid(-margins), (0, 1))
        width = pad((1 - (-gaps * sharpness).exp()).clamp(min=1e-12).log(), (1, 1))
        return dist.Categorical(logits=(above_lower_cut + below_upper_cut + width)[..., self.ranks])
