"""Fixed-variance variational classifier (equations 11 and 12 of "Variational Bayes Classifier")."""

from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.distributions import DiagonalNormal


class FVVC(Guide):
    """q(z|x) = N(h, I): the mean is the features h, and the variance is the prior's. It has no parameters."""

    batchable = True

    def forward(self, features: Tensor) -> Distribution:
        return DiagonalNormal(features)
