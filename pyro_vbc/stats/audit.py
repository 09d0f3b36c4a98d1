"""Tests, by betting, whether too many of a model's fixed answers are wrong. docs/triage.md has the proof.

People label some of the rows, one after the other. Some are drawn at random from those that are left, and the
others may be chosen in any way. Before each random draw, the test bets that the answer is right. If too many
answers are wrong, the bets are unfavourable. By Ville's inequality, the wealth then reaches 1/δ with a chance
of at most δ, however often one looks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RISK = 0.1
"""The chance that a release goes out with too many errors, over all its attempts."""
_FIRST_PART = 0.65
"""Each attempt spends this part of the risk that is left."""
_BETS = (0.2, 0.8)
_GRID = 80


def wealth_needed(failed_attempts: int) -> float:
    """The logarithm of the wealth at which an attempt passes."""
    return -math.log(RISK * _FIRST_PART) - failed_attempts * math.log(1 - _FIRST_PART)


class Course(NamedTuple):
    """The cheapest way to a release, if the errors come as they are expected."""

    doubtful: int
    """People label so many of the most doubtful rows."""
    audited: int
    """They then label so many random rows."""
    bet: float = 0.0

    @property
    def labels(self) -> int:
        return self.doubtful + self.audited


@dataclass(frozen=True)
class Audit:
    """One attempt at a release. Its arrays have an entry for each row that went to people, in their order."""

    max_error: float
    needed: float
    """From `wealth_needed`."""
    remaining: int
    """The rows that the model would answer."""
    bets: np.ndarray
    """The share of the wealth that was staked on each row, from 0 to below 1. It is 0 for a chosen row."""
    is_wrong: np.ndarray
    is_set_aside: np.ndarray
    is_waiting: np.ndarray
    """The rows that have no label, for good or as yet. They lose their bets, but are not known as errors."""

    @classmethod
    def new(cls, max_error: float, needed: float, remaining: int) -> "Audit":
        return cls(max_error, needed, remaining, np.zeros(0), *np.zeros((3, 0), bool))

    @property
    def has_passed(self) -> bool:
        log_wealth = np.log(self._factors(self.is_wrong | self.is_set_aside | self.is_waiting)).cumsum()
        return bool(log_wealth.max(initial=0) >= self.needed)

    def cheapest_course(self, expected_errors: np.ndarray) -> Course:
        """`expected_errors` are the chances that each of the remaining answers is wrong, largest first.

        The labels that are still out are taken to agree with the model.
        """
        rows, bound = self.remaining, self.max_error
        sizes = np.unique(np.geomspace(1, rows + 1, _GRID).astype(int)) - 1
        doubtful = np.union1d(sizes, np.linspace(0, rows, _GRID).astype(int))[:, None]
        audited = sizes[None]
        found = np.append(0, expected_errors.cumsum())[doubtful]
        rest = np.maximum(rows - doubtful, 1)
        rate = (expected_errors.sum() - found) / rest
        # The bound is for the rows that remain, so the audit's own rows lower the rate that is tested.
        tested = np.maximum(bound - (bound - rate) * audited / rest / 2, 1e-9)
        bet = np.clip(1 - rate / tested, *_BETS)
        growth = rate * np.log1p(bet * (tested - 1)) + (1 - rate) * np.log1p(bet * tested)

        # Each error that is found later makes the earlier bets look better.
        factors = self._factors(self.is_wrong | self.is_set_aside)
        gain_an_error = (self.bets / self._rows_at_each_draw() / factors).sum()
        more_errors = found + rate * audited - bound * (doubtful + audited)
        log_wealth = np.log(factors).sum() + gain_an_error * more_errors + audited * growth

        labels = np.where(log_wealth >= self.needed, doubtful + audited, rows)
        best = np.unravel_index(labels.argmin(), labels.shape)
        if labels[best] >= rows:
            return Course(rows, 0)
        return Course(int(doubtful[best[0], 0]), int(sizes[best[1]]), float(bet[best]))

    def _rows_at_each_draw(self) -> np.ndarray:
        return self.remaining + np.arange(len(self.bets), 0, -1)

    def _factors(self, is_lost: np.ndarray) -> np.ndarray:
        """What each bet did to the wealth. The odds are fair if just too many remaining rows are wrong."""
        too_many = math.floor(self.max_error * self.remaining + 1e-9) + 1
        found_from_then_on = self.is_wrong[::-1].cumsum()[::-1]
        error_rates = np.minimum((too_many + found_from_then_on) / self._rows_at_each_draw(), 1)
        return 1 + self.bets * (error_rates - is_lost)
