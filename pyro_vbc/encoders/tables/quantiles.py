"""Fixed inputs for a table that no outlier or sentinel can move."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.inference.nearest_cluster import ranked

KNOTS = 64
ONE_HOT = 64
"""A column with more categories than this keeps its codes, for a learnt embedding."""
SPAN = math.sqrt(12)
"""Ranks are spread over this range, which gives them a variance near 1."""
_SOFT_LIMIT, _HARD_LIMIT = 3.0, 30.0
Values = TypeVar("Values", Tensor, np.ndarray)


def clipped(numbers: Values, centre: Values, gain: Values) -> Values:
    scaled = ((numbers - centre) * gain).clip(-1e6, 1e6)
    return scaled / (1 + (scaled / _SOFT_LIMIT) ** 2) ** 0.5


class RobustStem(nn.Module):
    """[B, numbers + category codes] -> ranks, clipped numbers, centred flags, and the large columns' codes.

    The flags mark small columns' categories, and empty cells. An empty number is 0 in both its forms.
    """

    knots: Tensor
    ranks: Tensor
    centre: Tensor
    gain: Tensor
    rates: Tensor
    owner: Tensor
    code: Tensor
    coded: Tensor

    def __init__(
        self, numbers: int, flagged: list[int], levels: list[int], dates: Iterable[int] = ()
    ) -> None:
        """`dates` are the places of the numbers that are parts of a date."""
        super().__init__()
        self.date_columns = [place + start for place in dates for start in (0, numbers)]
        columns = list(enumerate(levels, numbers))
        flags = [(column, -1) for column in flagged]
        flags += [(column, code) for column, count in columns if count <= ONE_HOT for code in range(count)]
        self.numbers, self.large = numbers, [count for count in levels if count > ONE_HOT]
        self.levels = levels
        self.shape = (2 * numbers + len(flags) + len(self.large),)
        for name in ("knots", "ranks"):
            self.register_buffer(name, torch.zeros(numbers, KNOTS))
        for name, size in (("centre", numbers), ("gain", numbers), ("rates", len(flags))):
            self.register_buffer(name, torch.zeros(size))
        owner, code = torch.tensor(flags, dtype=torch.long).view(-1, 2).T
        coded = torch.tensor([column for column, count in columns if count > ONE_HOT], dtype=torch.long)
        for name, values in (("owner", owner), ("code", code), ("coded", coded)):
            self.register_buffer(name, values.clone(), persistent=False)

    def fit(self, x: Tensor) -> None:
        """Takes each column's quantiles from training rows x."""
        for i, column in enumerate(x[:, : self.numbers].T.numpy()):
            present = column[~np.isnan(column)].astype(float)
            values, counts = np.unique(present if len(present) else 0.0, return_counts=True)
            low, median, high = np.quantile(values.repeat(counts), [0.25, 0.5, 0.75])
            # Among the rows alone, a value that most rows share would leave the others no room.
            rank = (
                (counts.cumsum() - counts / 2) / counts.sum() + (np.arange(len(values)) + 0.5) / len(values)
            ) / 2
            chosen = np.searchsorted(rank, np.linspace(rank[0], rank[-1], KNOTS)).clip(0, len(values) - 1)
            self.knots[i], self.ranks[i] = torch.tensor(
                np.stack([values[chosen], (rank[chosen] - 0.5) * SPAN])
            )
            others = np.abs(present[present != median] - median)
            spread = high - low or (2 * np.median(others) if len(others) else 1.0)
            self.centre[i], self.gain[i] = median, 1 / max(spread, 1e-30)
        self.rates.copy_(self._flags(x).mean(0))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x[:, : self.numbers]
        both = torch.cat(
            [ranked(numbers, self.knots, self.ranks), clipped(numbers, self.centre, self.gain)], 1
        )
        both = torch.where(numbers.isnan().repeat(1, 2), 0.0, both)
        return torch.cat([both, self._flags(x) - self.rates, (x[:, self.coded] + 1).nan_to_num(0.0)], 1)

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: the flags, and the numbers with the soft clip undone."""
        soft, flags = prepared[:, self.numbers :].split([self.numbers, self.shape[0] - 2 * self.numbers], 1)
        scaled = soft / (1 - (soft / _SOFT_LIMIT).square()).clamp(min=(_SOFT_LIMIT / _HARD_LIMIT) ** 2).sqrt()
        codes = flags[:, len(self.rates) :]
        return torch.cat([scaled, flags[:, : len(self.rates)], (codes == 0).float()], 1)

    def _flags(self, x: Tensor) -> Tensor:
        cells = x[:, self.owner]
        return ((cells.isnan() & (self.code < 0)) | ((cells == self.code) & (self.code >= 0))).float()
