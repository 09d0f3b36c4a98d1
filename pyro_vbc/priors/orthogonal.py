"""Fixed, orthogonal class means (section 4.3 of "Variational Bayes Classifier")."""

from torch import Tensor

from pyro_vbc.inference.base import Prior
from pyro_vbc.priors._directions import spread_directions


class OrthogonalPrior(Prior):
    """Orthonormal directions when k ≥ C, and otherwise directions that are pushed apart."""

    units: Tensor

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        self.register_buffer("units", spread_directions(num_classes, dim))

    def directions(self) -> Tensor:
        return self.units
