"""Keeps thresholds away from the scores that set them.

A row's scores differ in their last digits between batches, devices and ONNX. A threshold that equalled a
calibration row's score would let those digits decide every repeat of that row.
"""

import numpy as np

PROBABILITY = 1e-4
"""Probabilities that differ by less than this share of their size may be those of one row."""
SCORE = 2e-3
"""The same for OOD scores, as a share of their size or of 1."""


def below(probability: float) -> float:
    """A threshold that every repeat of a row with this probability reaches."""
    return float(probability) * (1 - PROBABILITY)


def of_loss(expected_loss: np.ndarray) -> np.ndarray:
    """How far a repeat of each row may lie from this expected loss, which is 1 minus a float32."""
    return PROBABILITY * expected_loss + 5e-7


def above_score(score: float) -> float:
    """A threshold that no repeat of a row with this OOD score exceeds."""
    return float(score) + SCORE * max(1.0, abs(float(score)))
