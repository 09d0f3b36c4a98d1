"""Whether a batch of unlabelled rows has moved from the rows that the classifier knows, and how.

A batch is taken to be a mixture of the known classes, in unknown shares, and of new kinds of rows.
"""

import math
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import listing
from pyro_vbc.predictor.crowding import CROWDED, crowding_scores, has_core, is_mass_repeat
from pyro_vbc.predictor.posthoc.density import surprise
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.top_classes import TopClasses
from pyro_vbc.predictor.verdicts import Outcomes
from pyro_vbc.stats.shares import CHANCE, class_growth, has_grown
from pyro_vbc.utils.formatting import percent

EFFECT = 0.25
"""A share has moved if Cohen's h exceeds this by more than chance. This h is 50% to 62%, or 2% to 7%."""
UNFAMILIAR_EFFECT = 0.05
"""The same limit for the share of rows with a high OOD score. This h is 5% to 6.1%, or 20% to 22%."""
SCORE_TAILS = (0.2, 0.05, 0.01)
"""An OOD score is high if it lies in one of these upper tails of the familiar rows' scores."""
LEAST_ROWS = 10
"""In a smaller batch, a single odd row would count as drift. The gates already stop such a row."""
_LEAST_ROWS_TO_CROWD = 30
_MOST_COUNTED_ROWS = 5000
"""The columns of a larger batch are judged on a sample."""
_SUSPICIOUS = 1.2
"""A core of rows with this score in a sample is worth a search of the whole batch."""
_LEAST_SCREENED_ROWS = 250
_SCREENED_SHARE = 0.1
"""The search is slow, so it is first tried on this share of a batch, or on at least so many rows."""


@dataclass(frozen=True)
class Finding:
    """What the check has found in N rows."""

    reasons: list[str] = field(default_factory=list)
    """What has moved, in words. The list is empty if nothing has."""
    column_effects: dict[str, float] = field(default_factory=dict)
    """Each column's effect size, largest first. Dates are left out."""
    is_crowded: np.ndarray | None = None
    """[N] booleans that mark the rows that may be of a new kind, if any are."""
    new_share: float = 0.0
    """The estimated share of rows of new kinds."""
    shares_moved: bool = False
    growth: np.ndarray | None = None
    """[C], each true class's share over its usual share, if the shares moved and can be estimated."""


class DriftCheck:
    def __init__(
        self, predictor: Predictor, rows: Rows, outcomes: Outcomes, groups: np.ndarray | None = None
    ) -> None:
        """Rows that share a value of `groups` [N] count as one observation."""
        self.predictor = predictor
        self.steps = predictor.steps
        self.rows = rows
        self.outcomes = outcomes
        self.familiar_scores = self.steps.ood.familiar_scores.cpu().numpy()
        # The rows of a group may be all alike, so only one of them is taken to be independent.
        training_groups = len(self.steps.drift.errors) if predictor.record.grouped else 0
        self.usual_independence = training_groups / len(self.familiar_scores) if training_groups else 1.0
        # If training had groups and the batch names none, it is taken to have groups of the same size.
        self.independence = self.usual_independence
        if groups is not None:
            sizes = pd.Series(groups).value_counts(dropna=False).to_numpy(float)
            self.independence = len(rows) / (sizes**2).sum()

    def run(self) -> Finding:
        outcomes = self.outcomes
        top = TopClasses.of(outcomes.probs) if self.steps.accept.knows_classes else None
        is_familiar = outcomes.has_usual_cells & (outcomes.ood_score <= float(self.steps.ood.threshold))
        classes, growth = self._moved_classes(top, is_familiar)
        column_effects, columns = self._column_effects()
        has_more_unfamiliar = self._has_more_unfamiliar_rows()
        scores = self._crowding_scores(top, growth, has_moved=bool(has_more_unfamiliar or classes or columns))
        is_crowded = None if scores is None else scores > CROWDED
        if is_crowded is not None:
            # A new kind is mostly taken for one known class, which then seems to have grown.
            classes, growth = self._moved_classes(top, is_familiar & ~is_crowded)
        new_share = self._new_share(scores) if has_more_unfamiliar or scores is not None else 0.0

        reasons = ["more rows are unfamiliar than usual"] if has_more_unfamiliar else []
        if is_crowded is not None:
            reasons.append(f"some rows crowd where training had few, and about {percent(new_share)} are new")
        if classes:
            noun = self.predictor.task.noun
            reasons.append(f"the predicted {noun} have other shares than usual: {listing(classes, 5)}")
        if columns:
            reasons.append(f"the values have moved in {listing(columns, 5)}")
        return Finding(reasons, column_effects, is_crowded, new_share, bool(classes), growth)

    def _moved_classes(self, top: TopClasses | None, rows: np.ndarray) -> tuple[list[str], np.ndarray | None]:
        """The names of the classes whose shares have moved among the marked `rows`, and `Finding.growth`."""
        names = np.array(self.predictor.task.names)
        if top is None:
            return names[self._has_other_predicted_share(rows)].tolist(), None
        accept = self.steps.accept
        is_familiar = (accept.ood_scores <= self.steps.ood.threshold).cpu().numpy()
        if not rows.any() or not is_familiar.any():
            return [], None
        usual = accept.top_classes(len(names)).subset(is_familiar)
        num_rows, num_usual = rows.sum() * self.independence, len(usual.probs)
        moments, usual_moments = np.array(top.subset(rows).moments()), np.array(usual.moments())
        mean, mean_square = (num_rows * moments + num_usual * usual_moments) / (num_rows + num_usual)
        dispersion = (mean_square / np.maximum(mean, 1e-12) - mean).clip(0.05, 1)
        grown = has_grown(moments[0], num_rows, usual_moments[0], num_usual, dispersion)
        if not grown.any():
            return [], None
        confusion = usual.confusion(accept.labels.long().cpu().numpy()[is_familiar])
        return names[grown].tolist(), class_growth(confusion, moments[0], num_rows)

    def _has_other_predicted_share(self, rows: np.ndarray) -> np.ndarray:
        """[C] booleans. This serves label sets, and runs that did not save their conformal rows' classes."""
        task, counts = self.predictor.task, self.steps.drift.counts
        if not counts.numel() or not rows.any():
            return np.zeros(len(task.classes), bool)
        usual_shares = counts[0].cpu().numpy() / len(self.familiar_scores)
        shares = task.indicators(torch.from_numpy(self.outcomes.likeliest[rows])).numpy().mean(0)
        margin = self._chance_margin(rows.sum(), len(self.familiar_scores), len(shares))
        return np.abs(_cohens_h(shares, usual_shares)) > EFFECT + margin

    def _column_effects(self) -> tuple[dict[str, float], list[str]]:
        """`Finding.column_effects`, and the columns that have moved."""
        profile = self.predictor.summary.profile
        if not profile.shares.numel():
            return {}, []
        sample = self.rows.subset(_sample(len(self.rows), _MOST_COUNTED_ROWS))
        usual_shares = profile.shares.cpu().numpy()
        effects = np.abs(_cohens_h(profile.counts_in(sample) / len(sample), usual_shares)).max(1)
        limit = EFFECT + self._chance_margin(len(self.rows), int(profile.rows), usual_shares.size)
        order = [j for j in np.argsort(-effects, kind="stable") if not profile.is_calendar[j]]
        by_name = {profile.names[j]: float(effects[j]) for j in order}
        return by_name, [name for name, effect in by_name.items() if effect > limit]

    def _has_more_unfamiliar_rows(self) -> bool:
        if not len(self.familiar_scores):
            return False
        # A row that is repeated very often would cross a threshold with all its copies, so it counts once.
        familiar, scores = np.unique(self.familiar_scores), np.unique(self.outcomes.ood_score)
        tails = np.array(SCORE_TAILS)
        observed = 1 - scores.searchsorted(np.quantile(familiar, 1 - tails), "right") / len(scores)
        margin = self._chance_margin(len(scores), len(familiar), len(tails))
        return bool((_cohens_h(observed, tails) > UNFAMILIAR_EFFECT + margin).any())

    def _crowding_scores(
        self, top: TopClasses | None, growth: np.ndarray | None, has_moved: bool
    ) -> np.ndarray | None:
        """[N], or None if no new kind is found. A row that cannot be compared gets 0."""
        outcomes = self.outcomes
        if not self.steps.density.is_fitted:
            return None
        usable = np.flatnonzero(outcomes.has_usual_cells & ~is_mass_repeat(outcomes.places))
        if len(usable) < _LEAST_ROWS_TO_CROWD:
            return None
        explained = np.ones(len(self.rows)) if top is None or growth is None else top.mean_of(growth.clip(1))

        def scores_of(rows: np.ndarray) -> np.ndarray:
            surprises = surprise(outcomes.ood_score[rows], self.familiar_scores)
            independent_rows, num_classes = len(usable) * self.independence, outcomes.probs.shape[1]
            return crowding_scores(
                self.steps.density,
                outcomes.places[rows],
                surprises,
                explained[rows],
                independent_rows,
                num_classes,
            )

        size = max(_LEAST_SCREENED_ROWS, min(round(_SCREENED_SHARE * len(usable)), _MOST_COUNTED_ROWS))
        is_screened = not has_moved and size < len(usable)
        if is_screened and not has_core(scores_of(usable[_sample(len(usable), size)]), _SUSPICIOUS):
            return None
        scores = np.zeros(len(self.rows))
        scores[usable] = scores_of(usable)
        return scores if has_core(scores[usable]) else None

    def _new_share(self, scores: np.ndarray | None) -> float:
        """The flagged rows and the excess among the crowded rows, less the usual false alarms."""
        threshold = float(self.steps.ood.threshold)
        chances = (self.outcomes.ood_score > threshold).astype(float)
        if scores is not None:
            chances = np.maximum(chances, np.where(scores > CROWDED, 1 - np.exp(-scores), 0))
        false_alarms = (self.familiar_scores > threshold).sum() / max(len(self.familiar_scores), 1)
        return max(0.0, float((chances.mean() - false_alarms) / (1 - false_alarms)))

    def _chance_margin(self, rows: float, usual_rows: int, comparisons: int) -> float:
        """The largest Cohen's h that chance plausibly gives in any of so many `comparisons`."""
        independent_rows = max(min(rows * self.independence, _MOST_COUNTED_ROWS), 1)
        variance = 1 / independent_rows + 1 / max(usual_rows * self.usual_independence, 1)
        return NormalDist().inv_cdf(1 - CHANCE / comparisons) * math.sqrt(variance)


def _sample(rows: int, size: int) -> np.ndarray:
    """The positions of at most `size` of so many rows, drawn at random."""
    if rows <= size:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _cohens_h(observed: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The change in a share, on a scale where its standard error is 1/√rows."""
    return 2 * (np.arcsin(np.sqrt(observed)) - np.arcsin(np.sqrt(np.minimum(reference, 1))))
