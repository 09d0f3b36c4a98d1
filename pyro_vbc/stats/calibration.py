"""Calibration and selective prediction: how well confidence matches accuracy."""

from typing import NamedTuple

import numpy as np

BINS = 15


class Reliability(NamedTuple):
    """The mean confidence, the accuracy and the number of rows of each bin that is not empty."""

    confidence: np.ndarray
    accuracy: np.ndarray
    rows: np.ndarray


def reliability(
    confidence: np.ndarray, right: np.ndarray, bins: int = BINS, equal_mass: bool = False
) -> Reliability:
    """The table behind a reliability diagram, from `confidence` [N] and whether each row is `right` [N].

    Bins are closed on the right, so a confidence of 1 falls in the last bin. Tied rows share a bin.
    """
    confidence = np.asarray(confidence, float)
    edges = np.arange(1, bins) / bins
    if equal_mass:
        edges = np.quantile(confidence, edges)
    bin_of_row = np.searchsorted(edges, confidence)
    rows = np.bincount(bin_of_row)
    used = rows > 0
    mean_confidence = np.bincount(bin_of_row, confidence)[used] / rows[used]
    accuracy = np.bincount(bin_of_row, right)[used] / rows[used]
    return Reliability(mean_confidence, accuracy, rows[used])


def ece(confidence: np.ndarray, right: np.ndarray, bins: int = BINS, equal_mass: bool = False) -> float:
    """Expected calibration error."""
    table = reliability(confidence, right, bins, equal_mass)
    return float(np.average(np.abs(table.confidence - table.accuracy), weights=table.rows))


def brier(probs: np.ndarray, y: np.ndarray) -> float:
    """The mean squared distance between `probs` [N, C] and the one-hot labels, from 0 to 2."""
    return float(np.mean(np.square(probs).sum(1, dtype=float) - 2 * probs[np.arange(len(y)), y] + 1))


def risk_coverage(confidence: np.ndarray, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coverage, and the mean loss of that share of the rows when the most confident are taken first.

    Rows that tie get their mean loss, so that their order does not matter.
    """
    _, tie_group, group_sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    ranked_loss = np.repeat(np.bincount(tie_group, loss) / group_sizes, group_sizes)
    taken = np.arange(1, len(loss) + 1)
    return taken / len(loss), ranked_loss.cumsum() / taken


def aurc(confidence: np.ndarray, loss: np.ndarray) -> float:
    """The area under the risk-coverage curve."""
    return float(risk_coverage(confidence, loss)[1].mean())


def automation(confidence: np.ndarray, loss: np.ndarray, risk: float) -> tuple[float, float]:
    """The largest share of rows whose mean loss is within `risk`, and the least confidence among them."""
    ranked = np.sort(confidence)[::-1]
    coverage, risks = risk_coverage(confidence, loss)
    # A threshold on the confidence cannot separate tied rows.
    is_last_of_tie = np.append(ranked[1:] < ranked[:-1], True)
    within = np.flatnonzero((risks <= risk) & is_last_of_tie)
    if not len(within):
        return 0.0, 1.0
    return float(coverage[within[-1]]), float(ranked[within[-1]])
