"""How well confidence matches being right."""

from typing import NamedTuple

import numpy as np

BINS = 15


class Reliability(NamedTuple):
    """For each bin that is not empty."""

    confidence: np.ndarray
    accuracy: np.ndarray
    rows: np.ndarray


def reliability(
    confidence: np.ndarray, right: np.ndarray, bins: int = BINS, equal_mass: bool = False
) -> Reliability:
    """Bins are closed on the right, so a confidence of 1 shares the last bin. Ties share a bin."""
    confidence = np.asarray(confidence, float)
    cuts = np.arange(1, bins) / bins
    which = np.searchsorted(np.quantile(confidence, cuts) if equal_mass else cuts, confidence)
    rows = np.bincount(which)
    used = rows > 0
    confidence, accuracy = (np.bincount(which, values)[used] / rows[used] for values in (confidence, right))
    return Reliability(confidence, accuracy, rows[used])


def ece(confidence: np.ndarray, right: np.ndarray, bins: int = BINS, equal_mass: bool = False) -> float:
    """Expected calibration error."""
    table = reliability(confidence, right, bins, equal_mass)
    return float(np.average(np.abs(table.confidence - table.accuracy), weights=table.rows))


def brier(probs: np.ndarray, y: np.ndarray) -> float:
    """The squared distance to the one-hot label, from 0 to 2."""
    return float(np.mean(np.square(probs).sum(1, dtype=float) - 2 * probs[np.arange(len(y)), y] + 1))


def risk_coverage(confidence: np.ndarray, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coverage, and the mean loss of that share of the rows when the most confident are taken first.

    Rows that tie get their mean loss, so that their order does not matter.
    """
    _, which, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    taken = np.arange(1, len(loss) + 1)
    return taken / len(loss), np.repeat(np.bincount(which, loss) / counts, counts).cumsum() / taken


def aurc(confidence: np.ndarray, loss: np.ndarray) -> float:
    return float(risk_coverage(confidence, loss)[1].mean())


def automation(confidence: np.ndarray, loss: np.ndarray, risk: float) -> tuple[float, float]:
    """The largest share of rows whose mean loss is within `risk`, and the least confidence among them."""
    ranked = np.sort(confidence)[::-1]
    coverage, risks = risk_coverage(confidence, loss)
    within = np.flatnonzero((risks <= risk) & np.append(ranked[1:] < ranked[:-1], True))
    return (float(coverage[within[-1]]), float(ranked[within[-1]])) if len(within) else (0.0, 1.0)
