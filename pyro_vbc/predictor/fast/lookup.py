"""The members of a table's encoder as prediction runs them on a CPU.

Their first layer is a sum over the columns, and each term depends on one cell. So the terms are tabulated,
and a row looks up one entry for each category and three for each number.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.encoders.tables.quantiles import ONE_HOT, SPAN, RobustStem, clipped
from pyro_vbc.encoders.tables.tabular import CATEGORY_VALUES, Embeddings, HiddenLayer
from pyro_vbc.inference.encoder import Encoder, pooled
from pyro_vbc.inference.ensemble import MemberLinear
from pyro_vbc.utils.devices import chunk_values

_MOST_VALUES = 1 << 23
"""Larger tables would take more memory than they are worth."""


@torch.no_grad()
def with_lookup(encoder: Encoder) -> Encoder:
    """A faster encoder with the same features, or else the encoder itself."""
    stem: Any = encoder.stem
    layers: list[Any] = list(encoder.body.children())
    usual = [Embeddings, *[HiddenLayer] * max(1, len(layers) - 2), MemberLinear]
    if type(stem) is not RobustStem or list(map(type, layers)) != usual:
        return encoder
    entries = stem.numbers * (layers[0].cells + 2) + sum(stem.levels)
    bias = layers[1].linear.bias
    return Lookup(encoder, layers) if bias.is_cpu and entries * bias.numel() <= _MOST_VALUES else encoder


class Lookup(Encoder):
    stem: RobustStem

    def __init__(self, encoder: Encoder, layers: list[Any]) -> None:
        super().__init__(encoder.stem, encoder.body, encoder.members)
        inputs, first, *blocks, output = layers
        self.cells, self.numbers = inputs.cells, self.stem.numbers
        terms = _terms(self.stem, inputs, first.linear)
        table = torch.cat(terms, 1)
        starts = torch.tensor([0, *(term.shape[1] for term in terms[:-1])]).cumsum(0)
        starts = torch.cat([starts[: self.numbers] + 1, starts])  # a rank lies between two entries
        starts = starts + table.shape[1] * torch.arange(self.members)[:, None, None]
        later = [*(block.linear for block in blocks), output]
        self.table = table.flatten(0, 1)
        self.member_tensors = [
            starts.int(),
            *(t.detach() for one in later for t in (one.bias, one.weight)),
        ]
        """What `_features` takes for each member. These weights are the encoder's, and not copies."""
        self.statistics = [getattr(self.stem, name).numpy() for name in ("knots", "ranks", "centre", "gain")]

    def encode(
        self, batch: Tensor, prepared: bool = False, low_level_features: bool = True
    ) -> tuple[Tensor, Tensor]:
        if prepared:
            return super().encode(batch, prepared)
        places, shares = map(torch.from_numpy, self._entries(batch.detach().numpy()))
        # As many members at a time as the cache holds.
        size = max(1, chunk_values(batch.device) // (8 * len(batch) * self.table.shape[1]))
        groups = (
            [self.member_tensors]
            if size >= self.members
            else zip(*(t.split(size) for t in self.member_tensors), strict=True)
        )
        each = [self._features(places, shares, *group) for group in groups]
        low_level = pooled(self.stem.low_level(self.stem(batch))) if low_level_features else batch[:, :0]
        return torch.cat(each) if len(each) > 1 else each[0], low_level

    @np.errstate(over="ignore")
    def _entries(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place within each term, and the share that it takes of it. An empty cell takes none.

        On a few rows, a call of NumPy's takes a fraction of the time of one of torch's.
        """
        knots, ranks, centre, gain = self.statistics
        numbers, codes = batch[:, : self.numbers], batch[:, self.numbers :]
        ranked = np.array(list(map(np.interp, numbers.T, knots, ranks)), np.float32).T.reshape(numbers.shape)
        position = ranked * (self.cells / SPAN) + self.cells / 2
        cell = np.minimum(np.trunc(position), self.cells - 1)
        above, first = position - cell, np.zeros((len(batch), self.numbers + 1), np.float32)
        places = np.concatenate([cell, cell, codes, first], 1)
        own = [above, 1 - above, codes >= 0, clipped(numbers, centre, gain), first[:, :1] + 1]
        shares = np.concatenate(own, 1)
        return np.fmax(places, 0).astype(np.int32), np.where(shares == shares, shares, 0)

    def _features(self, places: Tensor, shares: Tensor, starts: Tensor, *layers: Tensor) -> Tensor:
        """Of some members. `layers` are the bias and the weight of each further layer."""
        places = places + starts
        shares = shares.expand_as(places).flatten(0, 1)
        found = nn.functional.embedding_bag(
            places.flatten(0, 1), self.table, None, mode="sum", per_sample_weights=shares
        )
        hidden = found.view(*places.shape[:2], -1).relu_()
        for bias, weight in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            hidden += torch.baddbmm(bias, hidden, weight).relu_()
        return torch.baddbmm(layers[-2], hidden, layers[-1])


def _terms(stem: RobustStem, inputs: Embeddings, linear: MemberLinear) -> list[Tensor]:
    """Tables [M, entries, hidden]: of the ranks, the categories, the clipped numbers, and a constant.

    The constant is the layer's output for a row of empty cells, and the others are differences from it.
    """
    numbers, weight = stem.numbers, linear.weight * inputs.gain
    sizes = [numbers, numbers, len(stem.rates), inputs.mix.shape[2] * numbers]
    by_rank, by_clipped, by_flag, by_ramps, by_category = weight.split([*sizes, inputs.width - sum(sizes)], 1)
    grid = torch.linspace(-SPAN / 2, SPAN / 2, inputs.cells + 1)
    ramps = inputs.embedded(torch.cat([grid, grid.new_zeros(1)]).expand(len(weight), numbers, 1, -1))
    ranks = (ramps[..., :-1] - ramps[..., -1:]).mT @ by_ramps.unflatten(1, ramps.shape[1:3])
    ranks += grid[:, None] * by_rank[:, :, None]
    gaps = len(stem.rates) - sum(count for count in stem.levels if count <= ONE_HOT)
    ranks[:, stem.owner[:gaps]] -= by_flag[:, :gaps, None]
    small = iter(by_flag[:, gaps:].split([count for count in stem.levels if count <= ONE_HOT], 1))
    large = []
    if inputs.table is not None:
        mixes = by_category.unflatten(1, (CATEGORY_VALUES, -1)).unbind(2)
        tables = inputs.table.split([count + 1 for count in stem.large], 2)
        large = [(own[..., 1:] - own[..., :1]).mT @ mix for own, mix in zip(tables, mixes, strict=True)]
    categories = [next(small) if count <= ONE_HOT else large.pop(0) for count in stem.levels]
    empty = stem(grid.new_full((1, numbers + len(stem.levels)), torch.nan))
    constant = linear(inputs(empty.expand(len(weight), 1, -1)))
    return [*ranks.unbind(1), *categories, *by_clipped[:, :, None].unbind(1), constant]
