"""Compares how two samples divide among classes, and estimates the shares of true classes."""

import numpy as np
import scipy

CHANCE = 0.01
"""How often each test of a batch may raise an alarm by chance."""
_TOLERATED_GROWTH = 1.15
"""A share has grown only if it exceeds this multiple of its usual size. So a small shift raises no alarm."""
_EM_ROUNDS = 200
_PRIOR_ROWS = 5
"""Each class's estimated growth is shrunk toward 1, which counts as this many rows of the class."""


def has_grown(
    shares: np.ndarray,
    rows: float,
    usual_shares: np.ndarray,
    usual_rows: float,
    dispersion: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Booleans that mark the `shares` that exceed their usual size by more than chance.

    This is the conditional test of two Poisson counts, with Bonferroni's correction.
    `dispersion` is the variance of a row's part in each share, over its mean.
    """
    counts = shares * rows / dispersion
    usual_counts = usual_shares * usual_rows / dispersion
    by_chance = _TOLERATED_GROWTH * rows / (_TOLERATED_GROWTH * rows + usual_rows)
    p_values = scipy.special.betainc(np.maximum(counts, 1e-9), usual_counts + 1, by_chance)
    return p_values < CHANCE / len(shares)


def class_growth(confusion: "scipy.sparse.csr_array", mean_probs: np.ndarray, rows: float) -> np.ndarray:
    """[C], each true class's share of a batch over its share of the labelled rows.

    `confusion` [true class, C] sums the labelled rows' probabilities. `mean_probs` [C] are those of the
    batch's `rows`. The batch is a mixture of the confusion's rows, whose weights EM finds. As in "Detecting
    and Correcting for Label Shift with Black Box Predictors", the probabilities need not be calibrated.
    """
    # A part of a right row for each class lets the mixture explain a class that no labelled row has.
    confusion = confusion + 0.1 * scipy.sparse.eye_array(len(mean_probs), format="csr")
    confusion = confusion / confusion.sum()
    transposed = confusion.T.tocsr()
    usual_shares = confusion.sum(1)
    observed = mean_probs / mean_probs.sum()
    growth = np.ones(len(usual_shares))
    for _ in range(_EM_ROUNDS):
        growth *= confusion @ (observed / np.maximum(transposed @ growth, 1e-300)) / usual_shares
    return (growth * usual_shares * rows + _PRIOR_ROWS) / (usual_shares * rows + _PRIOR_ROWS)
