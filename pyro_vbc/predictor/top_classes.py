"""Each row's few likeliest classes. A run keeps no more than this of a conformal row's probabilities."""

from typing import NamedTuple, Self

import numpy as np
import scipy
import torch

RIVALS = 8
"""A conformal row keeps the probabilities of this many classes that were not chosen for it."""


class TopClasses(NamedTuple):
    classes: np.ndarray
    probs: np.ndarray
    """[N, up to RIVALS + 1] each. The first column is the likeliest class."""
    num_classes: int

    @classmethod
    def of(cls, probs: np.ndarray) -> Self:
        """From all probabilities [N, C]."""
        top = torch.from_numpy(probs).topk(min(RIVALS + 1, probs.shape[1]))
        return cls(top.indices.numpy(), top.values.double().numpy(), probs.shape[1])

    def subset(self, is_kept: np.ndarray) -> Self:
        return self._replace(classes=self.classes.compress(is_kept, 0), probs=self.probs.compress(is_kept, 0))

    @property
    def rest(self) -> np.ndarray:
        """[N], the probability of all the classes that are not listed."""
        return (1 - self.probs.sum(1)).clip(0)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """[C] each: the mean of each class's probability, and the mean of its square."""
        first, second = (
            np.bincount(self.classes.ravel(), values.ravel(), self.num_classes) / len(values)
            for values in (self.probs, self.probs**2)
        )
        return first, second

    def confusion(self, labels: np.ndarray) -> "scipy.sparse.csr_array":
        """[true class, C], the sum of the probabilities of each true class's rows."""
        places = (labels.repeat(self.classes.shape[1]), self.classes.ravel())
        return scipy.sparse.csr_array((self.probs.ravel(), places), (self.num_classes,) * 2)

    def probability_of(self, labels: np.ndarray) -> np.ndarray:
        """[N]. A label that is not listed gets 0."""
        return (self.probs * (self.classes == labels[:, None])).sum(1)

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """[N], the expectation of the classes' `values` [C]. A class that is not listed has the value 1."""
        return (self.probs * values[self.classes]).sum(1) + self.rest

    def expected_error(self, growth: np.ndarray) -> np.ndarray:
        """[N], the chance that the likeliest class is wrong, once each class has grown by its factor [C]."""
        return 1 - self.probs[:, 0] * growth[self.classes[:, 0]] / self.mean_of(growth)

    def savings(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] each: the least and the most that the likeliest class may save over the best other answer."""
        expected_costs = np.zeros((len(self.probs), self.num_classes))
        for classes, probs in zip(self.classes.T, self.probs.T, strict=True):
            expected_costs += probs[:, None] * costs[classes]
        likeliest = (np.arange(len(self.probs)), self.classes[:, 0])
        own_costs = expected_costs[likeliest]
        expected_costs[likeliest] = np.inf
        savings = expected_costs.min(1) - own_costs
        doubt = self.rest * np.ptp(costs)
        return savings - doubt, savings + doubt
