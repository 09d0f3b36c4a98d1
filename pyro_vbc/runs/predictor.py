"""The fast prediction path. It uses no Pyro handler and changes no state, so threads can share it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.data.rows import Rows
from pyro_vbc.distributions import diagonal_gaussian, from_noise
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.encoders.folding import folded
from pyro_vbc.encoders.stems import ImageStem
from pyro_vbc.errors import InputError
from pyro_vbc.interfaces import Likelihood
from pyro_vbc.model import PYRO_LOCK, VariationalClassifier
from pyro_vbc.training.devices import seeded, to_device

BLOCK_ROWS = 2048
_CHUNK_PIXELS = 32 * 32 * 32
"""On a CPU, this many pixels keep a convolution's activations in the cache."""
_CHUNK_VALUES = 1 << 20
_GPU_FACTOR = 16


class NotFinite(InputError):
    """The encoder overflowed. In training that is the weights' fault, and afterwards the row's."""


class Block(NamedTuple):
    """The encoder's output for some consecutive rows."""

    rows: slice
    features: Tensor
    early: Tensor


def shared_noise(num_draws: int, dim: int) -> Tensor:
    """[S, k] standard normal noise for all rows. Each draw has its mirror image, which halves the error."""
    half = torch.randn((num_draws + 1) // 2, dim)
    return torch.stack([half, -half], 1).flatten(0, 1)[:num_draws]


class Predictor:
    def __init__(self, network: VariationalClassifier, noise: Tensor, prepared: bool = False) -> None:
        """With `prepared`, rows have been through the stem already."""
        self.network, self.noise = network, noise
        self.encoder = folded(Encoder(nn.Identity(), network.encoder.body) if prepared else network.encoder)
        self.sources = list(network.encoder.body.state_dict().values())
        self.device = noise.device
        self._factor = _GPU_FACTOR if self.device.type == "cuda" else 1

    def blocks(self, rows: Rows, early: bool = True) -> Iterator[Block]:
        """One pass of the encoder over the rows."""
        step = chunk_rows(rows, self.encoder.stem, self.device)
        size = step * max(1, BLOCK_ROWS // step)
        for start in range(0, len(rows), size):
            stop = min(start + size, len(rows))
            # Files are decoded in larger lots than the encoder takes, so that all cores can help.
            lot = step * max(1, 64 // step)
            lots = (rows.take(slice(at, min(at + lot, stop))) for at in range(start, stop, lot))
            views = [self._views(chunk, early) for batch in lots for chunk in batch.split(step)]
            features, low = (
                torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*views, strict=True)
            )
            if not features.sum().isfinite():
                row = start + int(features.abs().sum(1).nan_to_num(torch.inf).argmax())
                raise NotFinite(f"the encoder's output for row {row} is not finite: check that row's values")
            yield Block(slice(start, stop), features, low)

    @torch.no_grad()
    def _views(self, chunk: Tensor, early: bool) -> tuple[Tensor, Tensor]:
        prepared = self.encoder.stem(to_device(chunk, self.device))
        if early:
            return self.encoder.views(prepared)
        features = self.encoder.body(prepared)
        return features, features[:, :0]

    def features(self, rows: Rows) -> Block:
        """All rows as one block."""
        _, features, early = zip(*self.blocks(rows), strict=True)
        return Block(slice(0, len(rows)), torch.cat(features), torch.cat(early))

    def chunks(self, count: int, num_draws: int | None = None, z_too: bool = True) -> Iterator[slice]:
        """Slices of rows, each small enough to hold all its draws."""
        width = self.network.likelihood.num_classes
        width = max(width, self.noise.shape[1]) if z_too else width
        size = max(1, _CHUNK_VALUES * self._factor // ((num_draws or len(self.noise)) * width))
        return (slice(start, start + size) for start in range(0, count, size))

    @torch.no_grad()
    def draws(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """z [S, B, k] from noise [S, k] that all rows share."""
        return _draws(self.network.q(features), self.noise if noise is None else noise)

    @torch.no_grad()
    def probs(self, features: Tensor, likelihood: Likelihood | None = None) -> Tensor:
        likelihood = likelihood or self.network.likelihood
        short_way = (
            likelihood.skips_z(self.noise) and diagonal_gaussian(self.network.q(features[:1])) is not None
        )
        chunks = self.chunks(len(features), z_too=not short_way)
        return torch.cat(
            [mean_probs(self.network.q(features[rows]), likelihood, self.noise) for rows in chunks]
        )

    @torch.no_grad()
    def embedding(self, features: Tensor) -> Tensor:
        try:
            return self.network.q(features).mean
        except NotImplementedError:
            return torch.cat([self.draws(features[rows]).mean(0) for rows in self.chunks(len(features))])

    @torch.no_grad()
    def log_likelihood(self, features: Tensor, y: Tensor, likelihood: Likelihood | None = None) -> Tensor:
        """log p(y|x), [B]. It comes from logits, so it stays finite where a probability rounds to 0."""
        likelihood, y = likelihood or self.network.likelihood, y.to(self.device)
        parts = []
        for rows in self.chunks(len(features)):
            logits = likelihood.marginal_logits(self.draws(features[rows]), y[rows])
            parts.append(log_mean(likelihood.log_prob(logits, y[rows])))
        return torch.cat(parts)


def log_mean(log_values: Tensor) -> Tensor:
    """log of the mean over the first axis."""
    return log_values.logsumexp(0) - torch.tensor(float(len(log_values))).log()


def mean_probs(q: Distribution, likelihood: Likelihood, noise: Tensor) -> Tensor:
    """p(y|x) = E_q[p(y|z)], [B, C]."""
    if gaussian := diagonal_gaussian(q):
        return likelihood.gaussian_probs(*gaussian, noise)
    return likelihood.mean_probs(_draws(q, noise))


def _draws(q: Distribution, noise: Tensor) -> Tensor:
    if (z := from_noise(q, noise)) is not None:
        return z
    # Any other guide draws for itself: repeatably, though a row's draws then depend on its batch.
    with PYRO_LOCK, seeded(0, noise.device):
        return q.sample(noise.shape[:1])


def chunk_rows(rows: Rows, stem: nn.Module, device: torch.device) -> int:
    """How many rows go through an encoder at once."""
    factor, shape = _GPU_FACTOR if device.type == "cuda" else 1, rows.take(slice(0, 1)).shape
    if len(shape) == 2:
        return max(16, min(BLOCK_ROWS, _CHUNK_VALUES * factor // max(shape[1], getattr(stem, "width", 0))))
    crops = [module.crop**2 for module in stem.modules() if isinstance(module, ImageStem) and module.crop]
    return max(4, _CHUNK_PIXELS // (crops[0] if crops else shape[2] * shape[3])) * factor
