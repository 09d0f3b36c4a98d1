"""A faster form of the tabular encoder, for prediction on a CPU.

Each member's first layer is a sum over the columns, and each term depends on one cell. So the terms are
tabulated, and a row looks up one entry for each category and three for each number.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.encoders.tables.quantiles import EMPTY, ONE_HOT, SPAN, RobustStem, clipped, unclipped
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
    expected_types = [Embeddings, *[HiddenLayer] * max(1, len(layers) - 2), MemberLinear]
    if type(stem) is not RobustStem or list(map(type, layers)) != expected_types:
        return encoder
    embeddings, first_hidden = layers[:2]
    entries = stem.numbers * (embeddings.cells + 2) + sum(stem.levels)
    bias = first_hidden.linear.bias
    if not bias.is_cpu or entries * bias.numel() > _MOST_VALUES:
        return encoder
    return Lookup(encoder, layers)


class Lookup(Encoder):
    stem: RobustStem

    def __init__(self, encoder: Encoder, layers: list[Any]) -> None:
        super().__init__(encoder.stem, encoder.body, encoder.members)
        embeddings, first_hidden, *blocks, output = layers
        self.cells = embeddings.cells
        self.numbers = self.stem.numbers
        terms = _terms(self.stem, embeddings, first_hidden.linear)
        table = torch.cat(terms, 1)
        self.table = table.flatten(0, 1)
        # Where each term starts in the table. A rank lies between two entries, so its term is read twice.
        starts = torch.tensor([0, *(term.shape[1] for term in terms[:-1])]).cumsum(0)
        starts = torch.cat([starts[: self.numbers] + 1, starts])
        starts = starts + table.shape[1] * torch.arange(self.members)[:, None, None]
        later_layers = [*(block.linear for block in blocks), output]
        self.member_tensors = [
            starts.int(),
            *(tensor.detach() for layer in later_layers for tensor in (layer.bias, layer.weight)),
        ]
        """What `_features` takes for each member. These weights are the encoder's, and not copies."""
        self.statistics = [getattr(self.stem, name).numpy() for name in ("knots", "ranks", "centre", "gain")]
        self.flag_statistics = [
            getattr(self.stem, name).numpy() for name in ("flag_columns", "code", "rates", "large_columns")
        ]

    def encode(
        self, batch: Tensor, prepared: bool = False, low_level_features: bool = True
    ) -> tuple[Tensor, Tensor]:
        if prepared:
            return super().encode(batch, prepared)
        indices, weights = map(torch.from_numpy, self._entries(batch.detach().numpy()))
        # As many members at a time as the CPU's cache holds.
        group_size = max(1, chunk_values(batch.device) // (8 * len(batch) * self.table.shape[1]))
        if group_size >= self.members:
            features = self._features(indices, weights, *self.member_tensors)
        else:
            groups = zip(*(tensor.split(group_size) for tensor in self.member_tensors), strict=True)
            features = torch.cat([self._features(indices, weights, *group) for group in groups])
        if not low_level_features:
            return features, batch[:, :0]
        return features, pooled(torch.from_numpy(self._low_level(batch.detach().numpy())))

    @np.errstate(over="ignore")
    def _low_level(self, batch: np.ndarray) -> np.ndarray:
        """The stem's low-level features, without the ranks that they do not need."""
        _, _, centre, gain = self.statistics
        flag_columns, flag_codes, rates, large_columns = self.flag_statistics
        numbers = unclipped(clipped(batch[:, : self.numbers], centre, gain))
        cells = batch[:, flag_columns]
        flags = np.where(flag_codes == EMPTY, np.isnan(cells), cells == flag_codes)
        lacks_category = ~(batch[:, large_columns] >= 0)
        return np.concatenate([np.where(np.isnan(numbers), 0, numbers), flags - rates, lacks_category], 1)

    @np.errstate(over="ignore")
    def _entries(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[B, lookups] twice: the index of each lookup within its term, and its weight.

        An empty cell has the weight 0. This uses NumPy, whose calls are much faster than torch's on few rows.
        """
        knots, ranks, centre, gain = self.statistics
        numbers, codes = batch[:, : self.numbers], batch[:, self.numbers :]
        ranked = np.array(list(map(np.interp, numbers.T, knots, ranks)), np.float32).T.reshape(numbers.shape)
        position = ranked * (self.cells / SPAN) + self.cells / 2
        cell = np.minimum(np.trunc(position), self.cells - 1)
        upper_weight = position - cell
        # The terms of the clipped numbers and the constant have one entry each.
        zeros = np.zeros((len(batch), self.numbers + 1), np.float32)
        constant_weight = zeros[:, :1] + 1
        indices = np.concatenate([cell, cell, codes, zeros], 1)
        weights = np.concatenate(
            [upper_weight, 1 - upper_weight, codes >= 0, clipped(numbers, centre, gain), constant_weight], 1
        )
        return np.fmax(indices, 0).astype(np.int32), np.where(np.isnan(weights), 0, weights)

    def _features(self, indices: Tensor, weights: Tensor, starts: Tensor, *layers: Tensor) -> Tensor:
        """[members, B, k] for a group of members. `layers` are the bias and weight of each later layer."""
        indices = indices + starts
        weights = weights.expand_as(indices).flatten(0, 1)
        sums = nn.functional.embedding_bag(
            indices.flatten(0, 1), self.table, None, mode="sum", per_sample_weights=weights
        )
        hidden = sums.view(*indices.shape[:2], -1).relu_()
        for bias, weight in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            hidden += torch.baddbmm(bias, hidden, weight).relu_()
        return torch.baddbmm(layers[-2], hidden, layers[-1])


def _terms(stem: RobustStem, embeddings: Embeddings, linear: MemberLinear) -> list[Tensor]:
    """Tables [M, entries, hidden]: of the ranks, the categories, the clipped numbers, and a constant.

    The constant is the layer's output for a row of empty cells, and the others are differences from it.
    """
    numbers = stem.numbers
    weight = linear.weight * embeddings.gain
    members = len(weight)
    # The layer's weights, divided by the kind of input that they multiply.
    sizes = [numbers, numbers, len(stem.rates), embeddings.mix.shape[2] * numbers]
    sizes.append(embeddings.width - sum(sizes))
    by_rank, by_clipped, by_flag, by_ramps, by_category = weight.split(sizes, 1)
    # The flags of empty numbers come before those of the one-hot categories.
    gap_flags = len(stem.rates) - sum(count for count in stem.levels if count <= ONE_HOT)

    grid = torch.linspace(-SPAN / 2, SPAN / 2, embeddings.cells + 1)
    ramps = embeddings.embed_ranks(torch.cat([grid, grid.new_zeros(1)]).expand(members, numbers, 1, -1))
    ranks = (ramps[..., :-1] - ramps[..., -1:]).mT @ by_ramps.unflatten(1, ramps.shape[1:3])
    ranks += grid[:, None] * by_rank[:, :, None]
    ranks[:, stem.flag_columns[:gap_flags]] -= by_flag[:, :gap_flags, None]

    categories = _category_terms(stem, embeddings, by_flag[:, gap_flags:], by_category)
    empty_row = stem(grid.new_full((1, numbers + len(stem.levels)), torch.nan))
    constant = linear(embeddings(empty_row.expand(members, 1, -1)))
    return [*ranks.unbind(1), *categories, *by_clipped[:, :, None].unbind(1), constant]


def _category_terms(
    stem: RobustStem, embeddings: Embeddings, by_one_hot: Tensor, by_embedding: Tensor
) -> list[Tensor]:
    """A table [M, levels, hidden] for each category. Those with few levels are one-hot, the rest embedded."""
    one_hot = iter(by_one_hot.split([count for count in stem.levels if count <= ONE_HOT], 1))
    embedded = []
    if embeddings.table is not None:
        weights = by_embedding.unflatten(1, (CATEGORY_VALUES, -1)).unbind(2)
        tables = embeddings.table.split([count + 1 for count in stem.large_levels], 2)
        embedded = [
            (table[..., 1:] - table[..., :1]).mT @ weight
            for table, weight in zip(tables, weights, strict=True)
        ]
    return [next(one_hot) if count <= ONE_HOT else embedded.pop(0) for count in stem.levels]
