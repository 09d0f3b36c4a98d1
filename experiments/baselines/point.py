"""A plain network without the latent, on the same encoder, loop, calibration and analyses."""

from typing import Any

from pyro import distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyro_vbc.inference.base import Guide


class PointGuide(Guide):
    """z is the features themselves. With a KL weight of 0 the objective is exactly cross-entropy."""

    def forward(self, features: Tensor) -> Distribution:
        return dist.Delta(features, event_dim=1)


def cross_entropy_settings(num_draws: int = 1) -> dict[str, Any]:
    """Arguments for `VBClassifier`. A sampled label chain needs more than one draw even without z."""
    return {"guide": PointGuide, "kl_weight": 0.0, "num_particles": 1, "num_draws": num_draws}
