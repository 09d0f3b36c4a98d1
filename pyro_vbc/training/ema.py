"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class WeightAverage:
    def __init__(self, network: nn.Module, horizon: float) -> None:
        """`horizon` is the number of steps that the average looks back over. With 0, nothing is averaged."""
        named = {name: p.detach() for name, p in network.named_parameters() if horizon and p.requires_grad}
        self.live = list(named.values())
        self.horizon = max(horizon, 1)
        self.state = {name: value.clone() for name, value in named.items()}

    def update(self, step: int) -> None:
        """`step` counts from 1."""
        if self.live:
            torch._foreach_lerp_(list(self.state.values()), self.live, 1 / min(step, self.horizon))

    def apply(self) -> None:
        """Overwrites the network's weights with their average."""
        for live, mean in zip(self.live, self.state.values(), strict=True):
            live.copy_(mean)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the network the averaged weights for the duration."""
        before = [live.clone() for live in self.live]
        self.apply()
        yield
        for live, value in zip(self.live, before, strict=True):
            live.copy_(value)
