"""Corrects a model's doubts by how often it was wrong on the rows that people labelled afterwards.

Those rows were chosen by their doubts. That biases their mean error, but not the error at a given doubt.
"""

import numpy as np
from scipy import special

_LEAST_DOUBT = 0.002
_KNOTS = special.logit([_LEAST_DOUBT, 0.02, 0.12, 0.5])
"""The correction of the log-odds is linear between these doubts."""
_PRIOR_MEAN = np.array([0.7, 0.0, 0.0, 0.0])
"""A model is seldom as right as it feels where it is surest."""
_PRIOR_PRECISION = np.linalg.inv(0.5 + 0.6 * np.exp(-np.abs(_KNOTS[:, None] - _KNOTS) / 4))
_NEWTON_STEPS = 25


def corrected_doubts(
    doubts: np.ndarray, past_doubts: np.ndarray, were_wrong: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """[N], the chance that each answer is wrong. The other arrays describe answers that people checked."""
    log_odds, basis = _log_odds_and_basis(past_doubts)
    shifts = _PRIOR_MEAN.copy()
    for _ in range(_NEWTON_STEPS):
        chances = special.expit(log_odds + basis @ shifts)
        gradient = basis.T @ (weights * (were_wrong - chances)) - _PRIOR_PRECISION @ (shifts - _PRIOR_MEAN)
        curvature = (basis.T * weights * chances * (1 - chances)) @ basis + _PRIOR_PRECISION
        step = np.linalg.solve(curvature, gradient)
        shifts += step / max(1, np.abs(step).max())
    log_odds, basis = _log_odds_and_basis(doubts)
    return special.expit(log_odds + basis @ shifts)


def _log_odds_and_basis(doubts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_odds = special.logit(doubts.clip(_LEAST_DOUBT, 0.99))
    return log_odds, np.stack([np.interp(log_odds, _KNOTS, unit) for unit in np.eye(len(_KNOTS))], 1)
