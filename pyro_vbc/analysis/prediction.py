"""What the analyses are given."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """The draws for N rows, reduced to what the analyses need."""

    probs: np.ndarray
    """[N, C]"""
    decisions: np.ndarray
    """[N] class indices, or [N, C] booleans"""
    embedding: np.ndarray
    """[N, k]"""
    expected_entropy: np.ndarray
    """[N], the mean over draws of each draw's entropy"""
    mutual_information: np.ndarray
    """[N], the entropy that the spread of z adds"""
    scores: dict[str, np.ndarray]
    """OOD scores by name, each [N]; higher is less familiar"""
    log_likelihood: np.ndarray | None = None
    """[N], log p(y|x), if the rows had labels"""
