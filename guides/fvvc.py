"""Fixed-variance variational classifier (equations 11 and 12 of "Variational Bayes Classifier")."""

from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.distributions import DiagonalNormal


class FVVC(Guide):
    """q(z|x) = N(h, I): the features h are the mean, the scale is the prior's, and nothing is added."""

    batchable = True

    def forward(self, features: Tensor) -> Distribution:
        return DiagonalNormal(features)
