"""The amortized posterior q(z|x): an encoder, a guide on its features, and their calibration."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.distributions import DiagonalNormal, MemberMixture, diagonal_gaussian, stack
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.inference.stretch import Stretch


class AmortizedPosterior(nn.Module):
    """q(z|x) = (1/M) Σ_m q_m(z|x), where member m has an encoder and a guide of its own.

    Calibration can change the standard deviation of a diagonal Gaussian q in two ways. `spread` is one
    factor for all rows. `stretch` is the variance inflation, a factor that grows for unfamiliar rows.
    """

    spread: Tensor
    """A factor on the standard deviation of a diagonal Gaussian q. It is fitted with the temperature."""

    def __init__(self, encoder: Encoder, q: Any, has_label_plates: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.q = q
        self.members = encoder.members
        self.has_label_plates = has_label_plates
        self.register_buffer("spread", torch.ones(()))
        self.stretch = Stretch()

    def posterior(self, x: Tensor) -> Distribution:
        """q(z|x) of encoded rows, with batch shape [B], or [B, 1] under label plates."""
        inflation: Tensor | float = 1.0
        if self.stretch.is_on and not self.training:
            stem_output = self.encoder.stem(x)
            features, low_level_features = self.encoder.views(stem_output)
            if self.encoder.reads_dates:  # a new date alone should not make a row unfamiliar
                _, low_level_features = self.encoder.views(self.encoder.without_dates(stem_output))
            inflation = self.on_data_axis(self.stretch(low_level_features))
        else:
            features = self.encoder(x)
        q = self._calibrated(self.q(self.on_data_axis(features)), inflation)
        return q if self.members == 1 else MemberMixture(q)

    def member_posteriors(self, features: Tensor, low_level_features: Tensor) -> Distribution:
        """Features [M, B, k] and low-level ones [B, E] -> each member's q(z|x), with batch shape [M, B]."""
        q = self.q(features) if self.members > 1 else stack([self.q(features[0])])
        inflation = self.stretch(low_level_features) if self.stretch.is_on else 1.0
        return self._calibrated(q, inflation)

    @property
    def distance_guides(self) -> list[Any]:
        """The modules within q that set `distance_aware`."""
        return [module for module in self.q.modules() if getattr(module, "distance_aware", False)]

    def on_data_axis(self, tensor: Tensor) -> Tensor:
        """[B, n] -> [B, 1, n] under label plates, which take the last batch axis."""
        return tensor.unsqueeze(-2) if self.has_label_plates else tensor

    def _calibrated(self, q: Distribution, inflation: Tensor | float) -> Distribution:
        """Rescales a diagonal Gaussian in eval mode. Any other q is returned unchanged."""
        gaussian = diagonal_gaussian(q)
        if self.training or gaussian is None:
            return q
        loc, scale = gaussian
        return DiagonalNormal(loc, scale * (self.spread * inflation), checked=True)
