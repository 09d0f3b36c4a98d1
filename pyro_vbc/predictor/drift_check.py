"""Whether a batch of unlabelled rows has moved from the rows that the classifier knows."""

from collections import Counter
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.predictor import Predictor

EFFECT = 0.25
"""A share has moved if Cohen's h exceeds this by more than chance. This h is 50% to 62%, or 2% to 7%."""
UNFAMILIAR_EFFECT = 0.1
"""The same limit for the share of rows with a high OOD score. This h is 5% to 7.4%, or 1% to 2.2%."""
SCORE_TAILS = (0.2, 0.05, 0.01)
"""An OOD score is high if it lies in one of these upper tails of the familiar rows' scores."""
LEAST_ROWS_TO_WARN = 10
"""In a smaller batch, a single odd row would count as drift. The gates already stop such a row."""
_CHANCE = 0.01
"""How often each of the three checks may raise an alarm by chance."""


class DriftCheck:
    """Counts what a batch holds, a piece at a time, and compares the counts with the familiar rows'."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.rows = 0
        self.group_sizes = Counter[Any]()
        self.scores: list[np.ndarray] = []
        self.class_counts = np.zeros(len(predictor.task.classes))
        self.column_counts = np.zeros(predictor.summary.profile.shares.shape)

    def add(
        self, rows: Rows, decisions: np.ndarray, scores: np.ndarray, groups: np.ndarray | None = None
    ) -> None:
        """Takes in encoded rows, with their predicted labels and OOD scores."""
        self.rows += len(rows)
        self.scores.append(scores)
        self.class_counts += self.predictor.task.indicators(torch.from_numpy(decisions)).numpy().sum(0)
        if self.column_counts.size:
            self.column_counts += self.predictor.summary.profile.counts_in(rows)
        if groups is not None:
            self.group_sizes.update(groups.tolist())

    @property
    def class_shares(self) -> np.ndarray:
        return self.class_counts / self.rows

    def reasons(self) -> list[str]:
        """What has moved, in words. The list is empty if nothing has."""
        reasons = []
        if self._has_more_unfamiliar_rows():
            reasons.append("more rows are unfamiliar than usual")
        classes = self._moved_classes()
        if classes:
            noun = self.predictor.task.noun
            reasons.append(f"the predicted {noun} have other shares than usual: {listing(classes, 5)}")
        _, columns = self.column_effects()
        if columns:
            reasons.append(f"the values have moved in {listing(columns, 5)}")
        return reasons

    def warn_if_drifted(self) -> None:
        if self.rows >= LEAST_ROWS_TO_WARN and (reasons := self.reasons()):
            warn(
                f"these {self.rows:,} rows have drifted, so the error bound and the sets may not hold for "
                f"them: {'; '.join(reasons)}"
            )

    def column_effects(self) -> tuple[dict[str, float], list[str]]:
        """Each column's effect size, largest first, and the columns that have moved. Dates are left out."""
        profile = self.predictor.summary.profile
        if not self.column_counts.size:
            return {}, []
        reference = profile.shares.cpu().numpy()
        effects = np.abs(_cohens_h(self.column_counts / self.rows, reference)).max(1)
        limit = EFFECT + self._chance_margin(int(profile.rows), reference.size)
        order = [j for j in np.argsort(-effects, kind="stable") if not profile.is_calendar[j]]
        by_name = {profile.names[j]: float(effects[j]) for j in order}
        return by_name, [name for name, effect in by_name.items() if effect > limit]

    def _has_more_unfamiliar_rows(self) -> bool:
        familiar = self.predictor.steps.ood.familiar_scores.cpu().numpy()
        if not len(familiar):
            return False
        thresholds = np.quantile(familiar, 1 - np.array(SCORE_TAILS))
        observed = (np.concatenate(self.scores)[:, None] > thresholds).mean(0)
        limit = UNFAMILIAR_EFFECT + self._chance_margin(len(familiar), len(SCORE_TAILS))
        return bool((_cohens_h(observed, np.array(SCORE_TAILS)) > limit).any())

    def _moved_classes(self) -> list[str]:
        steps = self.predictor.steps
        if not steps.drift.counts.numel():
            return []
        familiar_rows = len(steps.ood.familiar_scores)
        reference = steps.drift.counts[0].cpu().numpy() / familiar_rows
        limit = EFFECT + self._chance_margin(familiar_rows, len(reference))
        moved = np.abs(_cohens_h(self.class_shares, reference)) > limit
        return np.array(self.predictor.task.names)[moved].tolist()

    def _chance_margin(self, reference_rows: int, comparisons: int) -> float:
        """The largest Cohen's h that chance plausibly gives in any of so many `comparisons`."""
        steps = self.predictor.steps
        # The rows of a group may be all alike, so only one of them is taken to be independent.
        groups = len(steps.drift.errors)
        familiar_rows = len(steps.ood.familiar_scores)
        independent_share = groups / familiar_rows if groups and self.predictor.record.grouped else 1.0
        if self.group_sizes:
            variance = sum(size**2 for size in self.group_sizes.values()) / self.rows**2
        else:  # if training had groups, these rows are taken to have groups of the same size
            variance = 1 / max(self.rows * independent_share, 1)
        variance += 1 / max(reference_rows * independent_share, 1)
        return float(NormalDist().inv_cdf(1 - _CHANCE / comparisons) * np.sqrt(variance))


def _cohens_h(observed: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The change in a share, on a scale where its standard error is 1/√rows."""
    return 2 * (np.arcsin(np.sqrt(observed)) - np.arcsin(np.sqrt(np.minimum(reference, 1))))
