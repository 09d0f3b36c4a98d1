"""Which classes keep a row from being accepted with another answer.

The error bound is a mean, so all errors could fall on one rare class. A class that cannot be ruled out
therefore stops a row. The floors for that start from those of the sets.
"""

import numpy as np
import scipy
import torch
from torch import Tensor

from pyro_vbc.predictor.posthoc.accept import Accept
from pyro_vbc.predictor.top_classes import TopClasses
from pyro_vbc.stats import rounding
from pyro_vbc.stats.risk_control import CONFIDENCE

FEW_CLASSES = 5
"""With more classes than this, only the rare ones are protected."""
RARE = 0.5
"""A class is rare if it has less than this part of the classes' mean share."""
MOST_REFUSED = 0.2
"""Floors that refuse more of the rows than this are raised, as far as their classes' rows allow."""
_UNPROTECTED = 2.0
"""A floor that no probability reaches."""


def rival_floors(set_floors: Tensor, frequencies: Tensor, accept: Accept, coverage: float) -> Tensor:
    """[subgroups + 1, C], the least probability with which each class stops a row that has another answer."""
    floors = set_floors.numpy().copy()
    if len(frequencies) > FEW_CLASSES:
        floors[:, (frequencies >= RARE * frequencies.mean()).cpu().numpy()] = _UNPROTECTED
    if accept.knows_classes:
        top, labels = accept.top_classes(len(frequencies)), accept.labels.long().cpu().numpy()
        subgroups = accept.subgroups.cpu().numpy()
        for subgroup in np.unique(subgroups[subgroups >= 0]):
            rows = subgroups == subgroup
            lowered = _with_margin(floors[subgroup], top.subset(rows), labels[rows])
            floors[subgroup] = _raised(lowered, top.subset(rows), labels[rows], coverage)
    return torch.from_numpy(floors)


def _with_margin(floors: np.ndarray, top: TopClasses, labels: np.ndarray) -> np.ndarray:
    """A set covers its class only on average. So each floor goes down to cover one more of its rows."""
    scores = top.probability_of(labels)
    is_missed = (scores < floors[labels]) & (floors[labels] < _UNPROTECTED)
    next_scores = np.zeros(len(floors))
    np.maximum.at(next_scores, labels[is_missed], scores[is_missed])
    return np.where(next_scores > 0, next_scores * (1 - rounding.PROBABILITY), floors)


def _raised(floors: np.ndarray, top: TopClasses, labels: np.ndarray, coverage: float) -> np.ndarray:
    """With few rows of a class, one odd row sets its floor, which can then stop most rows of all classes."""
    rivals, probs = top.classes[:, 1:], top.probs[:, 1:]
    strongest_rival = np.where(probs >= floors[rivals], probs, 0).max(1, initial=0)
    needed = np.quantile(strongest_rival, 1 - MOST_REFUSED, method="higher") * (1 + rounding.PROBABILITY)
    if needed <= floors.min():
        return floors
    chance = (1 - CONFIDENCE) / (floors < _UNPROTECTED).sum()
    limits = _highest_plausible(top.probability_of(labels), labels, len(floors), coverage, chance)
    return np.maximum(floors, np.minimum(needed, limits))


def _highest_plausible(
    scores: np.ndarray, labels: np.ndarray, classes: int, coverage: float, chance: float
) -> np.ndarray:
    """[C], an upper confidence limit for the floor that covers each class. With too few rows it is inf."""
    counts = np.bincount(labels, minlength=classes)
    # The binomial quantile: at most so many of a class's rows plausibly lie below its true floor.
    below = np.ceil(np.nan_to_num(scipy.special.bdtrik(1 - chance, counts, 1 - coverage))).astype(int)
    by_class = scores[np.lexsort((scores, labels))]
    has_limit = below < counts
    limits = np.full(classes, np.inf)
    limits[has_limit] = by_class[(counts.cumsum() - counts + below)[has_limit]] * (1 - rounding.PROBABILITY)
    return limits
