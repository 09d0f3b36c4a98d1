"""Several modes for each class, which "Variational Bayes Classifier" leaves open."""

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.distributions import ClassMixture
from pyro_vbc.priors._directions import spread_directions
from pyro_vbc.priors.orthogonal import OrthogonalPrior

MODES = 3


class MixturePrior(OrthogonalPrior):
    """p(z|y) = Σ_m N(s·u_ym, I) / MODES. The modes are learnt, and start around the class's direction.

    Their weights stay equal: learnt ones would let a single mode take the class.
    """

    batchable = True

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        offsets = spread_directions(MODES * num_classes, dim).view(MODES, num_classes, dim)
        self.offsets = nn.Parameter(offsets.transpose(0, 1).contiguous() / 2)

    def modes(self) -> Tensor:
        """The mean of each mode, [C, MODES, k]. Each has the length s."""
        return self.log_scale.exp() * nn.functional.normalize(self.units.unsqueeze(1) + self.offsets, dim=2)

    def forward(self, y: Tensor) -> Distribution:
        locs = self.centres(y, self.modes().flatten(1)).unflatten(-1, (MODES, self.dim))
        equal_weights = dist.Categorical(logits=torch.zeros_like(locs[..., 0]))
        return dist.MixtureSameFamily(equal_weights, dist.Normal(locs, 1.0).to_event(1))

    def marginal(self, frequencies: Tensor) -> Distribution:
        return ClassMixture(frequencies.repeat_interleave(MODES), self.modes().flatten(0, 1))
