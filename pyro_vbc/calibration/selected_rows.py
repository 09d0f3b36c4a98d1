"""Tests whether the rows that calibrate look selected by a model, as those of a review queue are.

A review queue lacks the easy rows, and the rows that were automated lack the hard ones.
Neither is a random sample, so no promise that rests on them holds for ordinary rows.
"""

import numpy as np
import pandas as pd
import scipy

from pyro_vbc.errors import warn

_LEAST_ROWS = 30
_CHANCE = 1e-4
_EASY_SHARE = 0.5
_HARD_SHARE = 0.1
_LEAST_EASY = 0.2
_LEAST_HARD = 0.02
"""Rows look selected if fewer of them than this are as easy, or as hard, as that share of the usual rows."""
_BLOCKS_TRIED = 24
_CONSEQUENCE = "If a model selected them, the sets and the error bound will not hold for ordinary rows"


def warn_if_selected(expected_errors: np.ndarray, usual_errors: np.ndarray, name: str) -> None:
    """Compares new calibration rows with rows that are known to be random, by their expected errors."""
    if min(len(expected_errors), len(usual_errors)) < _LEAST_ROWS:
        return
    if _lacks_lowest(expected_errors, usual_errors, _EASY_SHARE, _LEAST_EASY):
        finding = "hardly any is easy for the model, as in a review queue"
    elif _lacks_lowest(-expected_errors, -usual_errors, _HARD_SHARE, _LEAST_HARD):
        finding = "hardly any is hard for the model, as among automated rows"
    else:
        return
    warn(f"the rows of {name} look selected: {finding}. {_CONSEQUENCE}: calibrate on a random sample")


def warn_if_block_selected(label_probs: np.ndarray, strata: np.ndarray) -> None:
    """Looks for a review queue that was put before or after a fit's other rows.

    `label_probs` [N] are held-out probabilities, and NaN for the rows that do not calibrate.
    """
    calibrating = np.flatnonzero(~np.isnan(label_probs))
    if len(calibrating) < 3 * _LEAST_ROWS:
        return
    # Ranks within each class, because a file may be sorted by class.
    hardness = pd.Series(-label_probs[calibrating]).groupby(strata[calibrating]).rank(pct=True).to_numpy()
    sizes = np.geomspace(len(hardness) * 2 / 3, _LEAST_ROWS, _BLOCKS_TRIED).astype(int)
    for size in sizes:
        for end, ordered in (("first", hardness), ("last", hardness[::-1])):
            if _lacks_lowest(ordered[:size], ordered[size:], _EASY_SHARE, _LEAST_EASY):
                rows = round(size * len(label_probs) / len(calibrating))
                warn(
                    f"about the {end} {rows:,} labelled rows look selected: hardly any is easy for the "
                    f"model, as in a review queue. {_CONSEQUENCE}: mark them as train_only"
                )
                return


def _lacks_lowest(values: np.ndarray, usual: np.ndarray, usual_share: float, least_share: float) -> bool:
    """Whether far fewer of the values are as low as the lowest `usual_share` of the usual ones."""
    threshold = np.quantile(usual, usual_share)
    low, usual_low = (values <= threshold).sum(), (usual < threshold).sum()
    if low >= least_share * len(values):
        return False
    # Fisher's exact test.
    chance = scipy.stats.hypergeom.cdf(low, len(values) + len(usual), low + usual_low, len(values))
    return bool(chance < _CHANCE)
