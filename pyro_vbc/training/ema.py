"""An exponential mean of the weights over the last steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class WeightAverage:
    def __init__(self, network: nn.Module, horizon: float) -> None:
        """`horizon` is the number of steps over which it looks back. With 0, it does nothing."""
        named = {name: p.detach() for name, p in network.named_parameters() if horizon and p.requires_grad}
        self.live, self.horizon = list(named.values()), max(horizon, 1)
        self.state = {name: value.clone() for name, value in named.items()}

    def update(self, step: int) -> None:
        """`step` counts from 1."""
        if self.live:
            torch._foreach_lerp_(list(self.state.values()), self.live, 1 / min(step, self.horizon))

    def apply(self) -> None:
        for live, mean in zip(self.live, self.state.values(), strict=True):
            live.copy_(mean)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = [live.clone() for live in self.live]
        self.apply()
        yield
        for live, value in zip(self.live, before, strict=True):
            live.copy_(value)
