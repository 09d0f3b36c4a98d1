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
VERY_RARE = 0.05
"""A usual error bound could be spent on all rows of a class with a smaller share than this."""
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
        is_very_rare = (frequencies < VERY_RARE).cpu().numpy()
        for subgroup in np.unique(subgroups[subgroups >= 0]):
            rows = subgroups == subgroup
            floors[subgroup] = _adjusted(
                floors[subgroup], top.subset(rows), labels[rows], is_very_rare, coverage
            )
    return torch.from_numpy(floors)


def _adjusted(
    floors: np.ndarray, top: TopClasses, labels: np.ndarray, is_very_rare: np.ndarray, coverage: float
) -> np.ndarray:
    """[C]. A set covers its class only on average, and with few rows of the class its floor is noisy.

    So a very rare class takes the lowest floor that its rows make plausible. But one odd row can then stop
    most rows of all classes, and such floors go up again, to at most the highest that is plausible.
    """
    scores, is_protected = top.probability_of(labels), floors < _UNPROTECTED
    counts = np.bincount(labels, minlength=len(floors))

    def rows_below(chance: float) -> np.ndarray:
        """[C], the binomial quantile of how many of each class's rows lie below its true floor."""
        return np.ceil(np.nan_to_num(scipy.special.bdtrik(chance, counts, 1 - coverage))).astype(int)

    lowest = _floors_at(scores, labels, counts, (rows_below(1 - CONFIDENCE) - 1).clip(0))
    floors = np.where(is_very_rare & is_protected & (lowest > 0), np.minimum(floors, lowest), floors)

    rivals, probs = top.classes[:, 1:], top.probs[:, 1:]
    strongest_rival = np.where(probs >= floors[rivals], probs, 0).max(1, initial=0)
    needed = np.quantile(strongest_rival, 1 - MOST_REFUSED, method="higher") * (1 + rounding.PROBABILITY)
    highest = _floors_at(
        scores, labels, counts, rows_below(1 - (1 - CONFIDENCE) / max(is_protected.sum(), 1))
    )
    return np.maximum(floors, np.minimum(needed, highest))


def _floors_at(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray, missed: np.ndarray) -> np.ndarray:
    """[C], the floors that miss so many of each class's `counts` rows. A floor that misses all is inf."""
    by_class = scores[np.lexsort((scores, labels))]
    has_row = missed < counts
    floors = np.full(len(counts), np.inf)
    floors[has_row] = by_class[(counts.cumsum() - counts + missed)[has_row]] * (1 - rounding.PROBABILITY)
    return floors
