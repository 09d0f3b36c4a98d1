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
from scipy import special

RISK = 0.1
"""The chance that a release goes out with too many errors, over all its attempts."""
_FIRST_PART = 0.8
"""Each attempt spends this part of the risk that is left."""
_BETS = np.array([0.25, 0.4, 0.55, 0.7, 0.8, 0.9])
_GRID = 30
_LEAST_SAVING = 0.05
"""An audit that is expected to save a smaller share of the labels is not worth an attempt."""
_EARLIER_LOOKS = 1.5
"""An audit that is behind at one look may have passed at an earlier one. This power fits simulations."""
_FIRST_LOOK = 0.3
"""Rows are drawn until the audit has this chance of passing. It then looks at their labels."""


def wealth_needed(failed_attempts: int) -> float:
    """The logarithm of the wealth at which an attempt passes."""
    return -math.log(RISK * _FIRST_PART) - failed_attempts * math.log(1 - _FIRST_PART)


class Course(NamedTuple):
    """The way to a release that is expected to take the fewest labels."""

    doubtful: int
    """People label so many of the most doubtful rows."""
    audited: int
    """They are then expected to label so many random rows."""
    first_draws: int = 0
    """With some luck, so many random rows are enough."""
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
        rows = self.remaining
        doubtful = np.union1d(_sizes(rows, 0), np.linspace(0, rows, _GRID).astype(int))
        draws = _sizes(rows, 150)
        chances = self._chances_of_passing(expected_errors, doubtful, draws)
        # An audit that never passes ends when people have labelled every row.
        steps = np.diff(np.minimum(draws, (rows - doubtful)[:, None]))
        audited = (steps * (1 - chances[..., :-1]) ** _EARLIER_LOOKS).sum(-1)
        bet, best = np.unravel_index((doubtful + audited).argmin(), audited.shape)
        if doubtful[best] + audited[bet, best] >= (1 - _LEAST_SAVING) * rows:
            return Course(rows, 0)
        first_look = (chances[bet, best] >= _FIRST_LOOK * chances[bet, best, -1]).argmax()
        return Course(int(doubtful[best]), round(audited[bet, best]), int(draws[first_look]), _BETS[bet])

    def _chances_of_passing(
        self, expected_errors: np.ndarray, doubtful: np.ndarray, draws: np.ndarray
    ) -> np.ndarray:
        """[bets, doubtful, draws], roughly: after people have labelled so many rows of each kind."""
        bound, bet, doubtful = self.max_error, _BETS[:, None, None], doubtful[:, None]
        found = np.append(0, expected_errors.cumsum())[doubtful]
        rest = np.maximum(self.remaining - doubtful, 1)
        error_rate = (expected_errors.sum() - found).clip(min=0) / rest
        # The bound is for the rows that remain, so the audit's own rows lower the rate that is tested.
        released = np.maximum(rest - draws, 1)
        too_many = _too_many(bound, released)
        one_row = np.log((rest + 0.5) / (released + 0.5)) / np.maximum(draws, 1)
        tested = np.minimum(too_many * one_row, 1)

        # Each error that is found later makes the earlier bets look better.
        factors = self._factors(self.is_wrong | self.is_set_aside)
        gain_an_error = (self.bets / self._rows_at_each_draw() / factors).sum()
        more_errors = np.floor(found) + too_many - _too_many(bound, self.remaining)
        without_error = np.log(factors).sum() + gain_an_error * more_errors + draws * np.log1p(bet * tested)
        loss_an_error = np.log1p(bet * tested) - np.log1p(bet * (tested - 1))
        loss_an_error -= gain_an_error + bet * one_row * draws / 2

        errors_allowed = np.floor((without_error - self.needed) / loss_an_error.clip(min=0.1))
        is_possible = (errors_allowed >= 0) & (draws < rest) & (error_rate < bound)
        chances = special.pdtr(errors_allowed.clip(min=0), error_rate * draws) * is_possible
        return np.maximum.accumulate(chances, -1)

    def _rows_at_each_draw(self) -> np.ndarray:
        return self.remaining + np.arange(len(self.bets), 0, -1)

    def _factors(self, is_lost: np.ndarray) -> np.ndarray:
        """What each bet did to the wealth. The odds are fair if just too many remaining rows are wrong."""
        too_many = _too_many(self.max_error, self.remaining)
        found_from_then_on = self.is_wrong[::-1].cumsum()[::-1]
        error_rates = np.minimum((too_many + found_from_then_on) / self._rows_at_each_draw(), 1)
        return 1 + self.bets * (error_rates - is_lost)


def _too_many(max_error: float, rows: np.ndarray | int) -> np.ndarray:
    """The fewest errors among so many rows that break the bound."""
    return np.floor(max_error * rows + 1e-9) + 1


def _sizes(rows: int, finely_up_to: int) -> np.ndarray:
    """Counts from 0 to `rows`, which lie further apart as they grow."""
    coarse = np.geomspace(min(rows, finely_up_to) + 1, rows + 1, _GRID).round().astype(int) - 1
    return np.union1d(np.arange(0, min(rows, finely_up_to), 2), coarse)
