"""The paper's fixed class means, to the letter (section 4.3 of "Variational Bayes Classifier")."""

from torch import Tensor

from pyro_vbc.inference.base import Prior
from pyro_vbc.priors._directions import jl_directions, spread_directions


class JohnsonLindenstraussPrior(Prior):
    """Orthonormal directions when k ≥ C, and otherwise a Johnson–Lindenstrauss map of the C unit vectors."""

    units: Tensor

    def __init__(self, num_classes: int, dim: int, scale: float = 6.0, learn_scale: bool = False) -> None:
        super().__init__(num_classes, dim, scale, learn_scale)
        directions = jl_directions if dim < num_classes else spread_directions
        self.register_buffer("units", directions(num_classes, dim))

    def directions(self) -> Tensor:
        return self.units
