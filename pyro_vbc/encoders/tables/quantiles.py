"""A table's preprocessing by quantiles, so that outliers and codes such as 999999 do not distort it."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.inference.ranks import ranked

KNOTS = 64
"""The map from a number to its rank is linear between this many quantiles."""
ONE_HOT = 64
"""A column with more categories than this keeps its codes, for a learnt embedding."""
SPAN = math.sqrt(12)
"""Ranks are spread over this range, which gives them a variance near 1."""
_SOFT_LIMIT = 3.0
"""The soft clip keeps a scaled number within this bound."""
_HARD_LIMIT = 30.0
"""With the soft clip undone, a scaled number stays within this bound."""
EMPTY = -1
"""The code of a flag that marks an empty cell, and not a category."""
Values = TypeVar("Values", Tensor, np.ndarray)


def clipped(numbers: Values, centre: Values, gain: Values) -> Values:
    """Centres and scales the numbers, and clips them softly."""
    scaled = ((numbers - centre) * gain).clip(-1e6, 1e6)
    return scaled / (1 + (scaled / _SOFT_LIMIT) ** 2) ** 0.5


def unclipped(softly_clipped: Values) -> Values:
    """Undoes the soft clip, up to the hard limit."""
    shrinkage = (1 - (softly_clipped / _SOFT_LIMIT) ** 2).clip(min=(_SOFT_LIMIT / _HARD_LIMIT) ** 2)
    return softly_clipped / shrinkage**0.5


class RobustStem(nn.Module):
    """[B, numbers + category codes] -> ranks, clipped numbers, centred flags, and the large columns' codes.

    A categorical column is large if it has more than ONE_HOT categories. The flags mark empty cells, and the
    categories of the other columns. An empty number is 0, both as a rank and as a clipped number.
    """

    knots: Tensor
    """[numbers, KNOTS], the quantiles of each numeric column."""
    ranks: Tensor
    """[numbers, KNOTS], the rank at each knot."""
    centre: Tensor
    gain: Tensor
    rates: Tensor
    """[flags], how often each flag is set in the training rows."""
    flag_columns: Tensor
    """[flags], the input column that each flag reads."""
    code: Tensor
    """[flags], the category that sets each flag, or EMPTY."""
    large_columns: Tensor
    """The positions of the large columns in the input."""

    def __init__(
        self, numbers: int, flagged: list[int], levels: list[int], dates: Iterable[int] = ()
    ) -> None:
        """A row has `numbers` numeric columns, and then one column of codes for each entry of `levels`.

        `levels` holds the number of categories of each such column. `flagged` lists the numeric columns that
        get a was-empty flag, and `dates` those that are parts of a date.
        """
        super().__init__()
        self.numbers = numbers
        self.levels = levels
        self.large_levels = [count for count in levels if count > ONE_HOT]
        # Each number is in the output twice: as a rank, and clipped.
        self.date_columns = [column + offset for column in dates for offset in (0, numbers)]

        flags = [(column, EMPTY) for column in flagged]
        large_columns = []
        for column, count in enumerate(levels, start=numbers):
            if count > ONE_HOT:
                large_columns.append(column)
            else:
                flags += [(column, code) for code in range(count)]
        self.shape = (2 * numbers + len(flags) + len(self.large_levels),)

        self.register_buffer("knots", torch.zeros(numbers, KNOTS))
        self.register_buffer("ranks", torch.zeros(numbers, KNOTS))
        self.register_buffer("centre", torch.zeros(numbers))
        self.register_buffer("gain", torch.zeros(numbers))
        self.register_buffer("rates", torch.zeros(len(flags)))
        owners = [column for column, _ in flags]
        codes = [code for _, code in flags]
        for name, values in (("flag_columns", owners), ("code", codes), ("large_columns", large_columns)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def fit(self, x: Tensor) -> None:
        """Takes each column's quantiles, and each flag's rate, from the training rows x."""
        for i, column in enumerate(x[:, : self.numbers].T.numpy()):
            present = column[~np.isnan(column)].astype(float)
            if not len(present):
                present = np.zeros(1)
            knots, ranks = _knots_and_ranks(present)
            self.knots[i] = torch.from_numpy(knots)
            self.ranks[i] = torch.from_numpy(ranks)
            median, spread = _median_and_spread(present)
            self.centre[i] = median
            self.gain[i] = 1 / max(spread, 1e-30)
        self.rates.copy_(self._flags(x).mean(0))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x[:, : self.numbers]
        ranks = ranked(numbers, self.knots, self.ranks)
        both_forms = torch.cat([ranks, clipped(numbers, self.centre, self.gain)], 1)
        both_forms = torch.where(numbers.isnan().repeat(1, 2), 0.0, both_forms)
        centred_flags = self._flags(x) - self.rates
        codes = (x[:, self.large_columns] + 1).nan_to_num(0.0)  # 0 stands for an empty or unseen cell
        return torch.cat([both_forms, centred_flags, codes], 1)

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads of this stem's output.

        That is the numbers with the soft clip undone, the flags, and which large columns have no category.
        """
        sizes = [self.numbers, self.shape[0] - 2 * self.numbers]
        softly_clipped, flags_and_codes = prepared[:, self.numbers :].split(sizes, 1)
        flags = flags_and_codes[:, : len(self.rates)]
        codes = flags_and_codes[:, len(self.rates) :]
        return torch.cat([unclipped(softly_clipped), flags, (codes == 0).float()], 1)

    def _flags(self, x: Tensor) -> Tensor:
        cells = x[:, self.flag_columns]
        marks_empty = cells.isnan() & (self.code == EMPTY)
        marks_category = (cells == self.code) & (self.code != EMPTY)
        return (marks_empty | marks_category).float()


def _knots_and_ranks(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """KNOTS of the column's values, evenly spaced in rank, and their ranks within ±SPAN / 2."""
    values, counts = np.unique(column, return_counts=True)
    rank_among_rows = (counts.cumsum() - counts / 2) / counts.sum()
    rank_among_values = (np.arange(len(values)) + 0.5) / len(values)
    # By the rank among rows alone, a value that most rows share would leave the other values no room.
    rank = (rank_among_rows + rank_among_values) / 2
    chosen = np.searchsorted(rank, np.linspace(rank[0], rank[-1], KNOTS)).clip(0, len(values) - 1)
    return values[chosen], (rank[chosen] - 0.5) * SPAN


def _median_and_spread(column: np.ndarray) -> tuple[float, float]:
    """The spread is the interquartile range. If that is 0, it is taken from the values off the median."""
    low, median, high = np.quantile(column, [0.25, 0.5, 0.75])
    if high != low:
        return median, high - low
    deviations = np.abs(column[column != median] - median)
    spread = 2 * float(np.median(deviations)) if len(deviations) else 1.0
    return median, spread
