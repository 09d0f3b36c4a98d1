"""Class means at the widest equal angles."""

import torch
from torch import Tensor, nn

from pyro_vbc.errors import InputError
from pyro_vbc.inference.base import Prior
from pyro_vbc.priors._directions import spread_directions


class SimplexPrior(Prior):
    """The corners of a regular simplex: every pair of directions has the cosine -1/(C - 1)."""

    units: Tensor

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        if dim < num_classes - 1:
            raise InputError(
                f"a simplex of {num_classes} classes needs a latent_dim of at least {num_classes - 1}, "
                f"not {dim}"
            )
        corners = spread_directions(num_classes, max(dim, num_classes))
        corners = corners - corners.mean(0)
        if dim < num_classes:  # the centred corners span only C - 1 dimensions
            corners = corners @ torch.linalg.qr(corners.T).Q[:, :dim]
        self.register_buffer("units", nn.functional.normalize(corners, dim=1))

    def directions(self) -> Tensor:
        return self.units
