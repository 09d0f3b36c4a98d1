"""Learnt class means (the rows marked "uncond." in "Variational Bayes Classifier")."""

import torch
from torch import Tensor, nn

from pyro_vbc.inference.base import Prior


class FreePrior(Prior):
    """Learnt directions, from a random start.

    Their length is the prior's scale, so the means cannot collapse unless the scale is learnt too.
    """

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        start = torch.randn(num_classes, dim)
        if dim >= num_classes:
            # With k ≥ C the encoder may end in a ReLU, so the means start with no negative coordinate.
            start = start.abs() ** 3
        self.vectors = nn.Parameter(nn.functional.normalize(start, dim=1))

    def directions(self) -> Tensor:
        return nn.functional.normalize(self.vectors, dim=1)
