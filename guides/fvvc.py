"""Fixed-variance variational classifier (equations 11 and 12 of "Variational Bayes Classifier")."""

from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.distributions import DiagonalNormal
from pyro_vbc.interfaces import Guide


class FVVC(Guide):
    """q(z|x) = N(h, I): the features h are the mean, the scale is the prior's, and nothing is added."""

    batchable = True

    def forward(self, features: Tensor) -> Distribution:
        return DiagonalNormal(features)
