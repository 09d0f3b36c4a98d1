"""Class means from what is known of the classes, so that a class with no rows can be predicted."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.errors import InputError
from pyro_vbc.inference.base import Prior


class DescribedPrior(Prior):
    """Each class's direction is its attribute vector, or its name's embedding, less the mean of all.

    The encoder learns to put a row where its class's vector is. A row of a class that it never saw then
    lands near that class's vector, as far as the attributes carry over from the other classes.
    """

    places_classes = True
    units: Tensor

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        self.register_buffer("units", nn.functional.normalize(torch.randn(num_classes, dim), dim=1))

    def describe(self, classes: list[Any], vectors: Tensor | None) -> None:
        if vectors is None:
            raise InputError(
                "the prior 'described' needs a vector for each class in classes=, or names of text or photos"
            )
        centred = vectors - vectors.mean(0)
        # The principal components keep the angles between the classes, as far as k dimensions can.
        left, lengths, _ = torch.linalg.svd(centred, full_matrices=False)
        components = (left * lengths)[:, : self.dim]
        self.units.zero_()[:, : components.shape[1]] = nn.functional.normalize(components, dim=1)

    def directions(self) -> Tensor:
        return self.units
