"""The encoder: a fixed stem and a trainable body."""

from typing import Self

import torch
from torch import Tensor, nn

MAX_EARLY_FEATURES = 1024
"""The OOD score reads at most this many low-level features. Of a wider table it reads the hidden layer."""


class Staged(nn.Sequential):
    """A built-in body. Its first `early_stages` children give the low-level features of the OOD score."""

    early_stages: int = 0


class Encoder(nn.Module):
    """x -> features [B, k].

    The stem is preprocessing and any frozen backbone. It never trains, so its output can be kept.
    """

    def __init__(self, stem: nn.Module, body: nn.Module) -> None:
        super().__init__()
        self.stem, self.body = stem.requires_grad_(False).eval(), body

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stem.eval()  # a frozen backbone keeps its BatchNorm statistics
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.stem(x))

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        """The stem's output -> features [B, k] and low-level features [B, E], from one pass."""
        if not isinstance(self.body, Staged):
            return self.body(prepared), _pooled(prepared)
        hidden, early = prepared, prepared
        for number, stage in enumerate(self.body, 1):
            hidden = stage(hidden)
            if number == self.body.early_stages:
                early = hidden
        return hidden, _pooled(early)


def _pooled(x: Tensor) -> Tensor:
    return (x if x.ndim == 2 else x.mean((2, 3)))[:, :MAX_EARLY_FEATURES]


class Adapter(nn.Linear):
    """What a swap trains after the kept encoder, so that features can move to a new prior's means.

    It starts as the identity, and reads the first k columns.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim)
        nn.init.eye_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features[:, : self.in_features])


class Contiguous(nn.Module):
    """Undoes channels-last for a user's module, which may call `view` on what it gets."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.contiguous_format)
