"""The default OOD score. It is fitted on familiar rows alone.

The score has five parts, because each one misses some kind of unfamiliar row:

- Entropy and the direction of the features find unseen classes.
- The distance to the nearest cluster finds unusual combinations of ordinary inputs.
- The Mahalanobis distances of the features and of the low-level features find inputs in the wrong unit.

Each part becomes a surprise: -log of its p-value among the validation rows. The score is their weighted sum.

Some classes are more varied than others. So the score that is usual for a row's classes is subtracted, and
one threshold then serves all classes.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.errors import warn
from pyro_vbc.inference.mahalanobis import Mahalanobis
from pyro_vbc.inference.nearest_cluster import NearestCluster
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.stats.conformal import alarm_level, by_class, stated_alarm_rate
from pyro_vbc.tasks.base import Task

PARTS = ("entropy", "direction", "distance", "input_distance", "nearest_cluster")
_DISTANCES = ("distance", "input_distance", "nearest_cluster")
USUAL_WEIGHTS = dict(zip(PARTS, (0.5, 0.5, 0.5, 0.5, 1.0), strict=True))
"""Chosen on validation rows, with other classes left out and other tables shuffled than those reported.

An encoder's defaults may hold other weights, which the study `ood_weights` has chosen.
"""
_TAIL_SHARES = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02)
"""The p-values at which each part's quantiles are kept."""
_PRIOR_ROWS = 20
"""A class's own level is shrunk toward that of all rows, which counts as this many rows of the class."""


class Detector(Step):
    name = "ood"
    joins_folds = True

    quantiles: Tensor
    surprises: Tensor
    """[parts, tail shares] each: a part's weighted surprise is linear between its quantiles."""
    tail_rises: Tensor
    """[parts], how much the surprise rises over the last three quantiles. It goes on at that slope."""
    class_levels: Tensor
    """[C], how much higher each class's familiar rows score than all rows do. It may be empty."""
    familiar_scores: Tensor
    """[n], the conformal rows' scores."""
    threshold: Tensor
    """A row with a higher score is flagged."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.direction = Mahalanobis()
        self.distance = Mahalanobis()
        self.input_distance = Mahalanobis()
        self.nearest_cluster = NearestCluster()
        self.register_buffer("quantiles", torch.zeros(len(PARTS), len(_TAIL_SHARES)))
        self.weigh({})
        self.by_class = True
        self.register_buffer("class_levels", torch.zeros(0))
        self.register_buffer("familiar_scores", torch.zeros(0))
        self.register_buffer("threshold", torch.tensor(math.inf))

    def weigh(self, weights: dict[str, float], tail: float = 1.0) -> None:
        """Sets the weights of these parts, and gives the others their usual ones. `tail` is as in `Plan`."""
        in_order = torch.tensor(list((USUAL_WEIGHTS | weights).values()))
        surprises = -torch.tensor(_TAIL_SHARES).log()
        self.register_buffer("surprises", in_order[:, None] * beyond_tail(surprises[:, None], tail).T)
        self.register_buffer("tail_rises", in_order * (surprises[-1] - surprises[-4]))

    def observe(self, train: Prediction, config: Config) -> None:
        features = scored_features(train.undated)
        groups = train.task.strata(train.labels)
        self.direction.fit(nn.functional.normalize(features, dim=-1), groups)
        self.distance.fit(features, groups)
        self.input_distance.fit(train.low_level_features, groups)
        self.nearest_cluster.fit(train.low_level_features)

    def take_from_folds(self, folds: list[Any]) -> None:
        # A distance's scale depends on how many rows it was fitted to. So the threshold holds only if new
        # rows are measured by the same distances as the conformal rows were.
        self.direction.join([fold.direction for fold in folds])
        self.distance.join([fold.distance for fold in folds])
        # The low-level features of an ensemble are its first member's.
        self.input_distance = copy.deepcopy(folds[0].input_distance)
        self.nearest_cluster = copy.deepcopy(folds[0].nearest_cluster)

    def fit(self, validation: Sequence[Prediction], config: Config) -> None:
        undated = [fold.undated for fold in validation]
        # Each fold's rows are measured from the training rows of that fold.
        detectors: list[Any] = [fold.steps[self.name] for fold in validation]
        parts = torch.cat([detector.parts(fold) for detector, fold in zip(detectors, undated, strict=True)])
        quantiles = part_quantiles(parts)
        for step in self.with_copies(validation):
            step.quantiles = quantiles
        if validation[0].task.is_multiclass and self.by_class:
            self._fit_class_levels(undated, detectors, self.total_surprise(parts), config.false_alarm_rate)

    def _fit_class_levels(
        self, folds: list[Prediction], detectors: list["Detector"], surprise: Tensor, rate: float
    ) -> None:
        """Sets `class_levels` here and in each fold's detector. `surprise` [N] spans all folds."""
        probs = torch.cat([_balanced_probs(fold) for fold in folds])
        labels = torch.cat([fold.labels for fold in folds])
        self.class_levels = _class_levels(surprise, probs, labels, rate)
        if len(folds) == 1:
            detectors[0].class_levels = self.class_levels
            return
        # The folds' scores will set the threshold. Levels that were fitted to a fold would make its scores
        # too low, so each fold takes its levels from the other folds.
        fold_of_row = torch.cat([torch.full_like(fold.labels, i) for i, fold in enumerate(folds)])
        for index, detector in enumerate(detectors):
            others = fold_of_row != index
            detector.class_levels = _class_levels(surprise[others], probs[others], labels[others], rate)

    def scores_to_keep(self, conformal: Prediction) -> dict[str, Tensor]:
        return {"familiar_scores": conformal.ood_score}

    def conformalize(self, task: Task, config: Config) -> None:
        rows = len(self.familiar_scores)
        rate = config.false_alarm_rate
        if (rows + 1) * rate < 1 - 1e-9:
            effect = f"raises false alarms for about 1 row in {rows + 1}" if rows else "is never raised"
            warn(f"only {rows} conformal rows: too few for a rate of {rate:g}, so the OOD flag {effect}")
        self.threshold.fill_(alarm_level(self.familiar_scores.cpu().numpy(), rate))

    def stated_rate(self, config: Config) -> float:
        return stated_alarm_rate(len(self.familiar_scores), config.false_alarm_rate)

    def forward(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The parts [B, 5] and the score [B]."""
        prediction = prediction.undated
        parts = self.parts(prediction)
        score = self.total_surprise(parts)
        if len(self.class_levels):
            score = score - _balanced_probs(prediction) @ self.class_levels
        return parts, score

    def parts(self, prediction: Prediction) -> Tensor:
        """[B, 5], in the order of PARTS. An ensemble's distances are the means over its members."""
        features = scored_features(prediction)
        unit_features = nn.functional.normalize(features, dim=-1)
        distances = torch.stack([self.direction(unit_features), self.distance(features)])
        direction, distance = distances if features.ndim == 2 else distances.mean(1)
        input_distance = self.input_distance(prediction.low_level_features)
        nearest_cluster = self.nearest_cluster(prediction.low_level_features)
        return torch.stack([prediction.entropy, direction, distance, input_distance, nearest_cluster], 1)

    def total_surprise(self, parts: Tensor) -> Tensor:
        """[B], the sum of the weighted surprises of the parts [B, 5]."""
        quantiles, surprises = self.quantiles, self.surprises
        widths = quantiles[:, 1:] - quantiles[:, :-1]
        # How much of each interval between two quantiles lies below the part's value.
        passed = ((parts.unsqueeze(-1) - quantiles[:, :-1]) / widths).clamp(0, 1)
        within = passed.flatten(1) @ (surprises[:, 1:] - surprises[:, :-1]).flatten()
        tail_slopes = self.tail_rises / (quantiles[:, -1] - quantiles[:, -4])
        return within + (parts - quantiles[:, -1]).relu() @ tail_slopes


def beyond_tail(surprises: Tensor, tail: float) -> Tensor:
    """[N, 5], in which the three distances add nothing until their p-value falls below `tail`.

    Where new classes look ordinary to those distances, they would otherwise only add noise.
    """
    uncounted = [-math.log(tail) if part in _DISTANCES else 0.0 for part in PARTS]
    return (surprises - surprises.new_tensor(uncounted)).relu()


def part_quantiles(parts: Tensor) -> Tensor:
    """[5, tail shares], from the parts [N, 5] of validation rows."""
    quantiles = parts.quantile(1 - parts.new_tensor(_TAIL_SHARES), dim=0).T
    # Tied quantiles would make the surprise jump, and the score would then depend on rounding errors.
    least_gap = 1e-3 * quantiles.abs().amax(1, keepdim=True).clamp(min=1e-2)
    gaps = quantiles.diff(dim=1).maximum(least_gap)
    return torch.cat([quantiles[:, :1], gaps], 1).cumsum(1)


def _balanced_probs(prediction: Prediction) -> Tensor:
    """[B, C], the probabilities as if all classes were equally common.

    A row of a rare class is often predicted as a common one, and must still get its own class's level.
    """
    likelihoods = prediction.probs / prediction.network.likelihood.frequencies
    return likelihoods / likelihoods.sum(1, keepdim=True)


def _class_levels(surprise: Tensor, probs: Tensor, labels: Tensor, rate: float) -> Tensor:
    """[C]: levels that bring each class's upper quantile of the score to that of all rows.

    A row's level is a mean of the classes' levels, weighted by `probs` [N, C]. So a row gets only a part of
    its own class's level, and a second round adds what is still missing.
    """
    classes = probs.shape[1]
    levels = surprise.new_zeros(classes)
    for _ in range(2):
        scores = (surprise - probs @ levels).cpu().numpy()
        overall = np.quantile(scores, 1 - rate)
        excess = np.zeros(classes)
        scores_by_class, _ = by_class(scores, labels.cpu().numpy(), classes, min_rows=1)
        for label, class_scores in scores_by_class.items():
            weight = len(class_scores) / (len(class_scores) + _PRIOR_ROWS)
            excess[label] = weight * (np.quantile(class_scores, 1 - rate) - overall)
        levels += levels.new_tensor(excess)
    return levels


def scored_features(prediction: Prediction) -> Tensor:
    """[B, k], or [M, B, k] of several members. Columns beyond the guide's size are left out."""
    features = prediction.features[..., : getattr(prediction.network.q, "dim", None)]
    return features[0] if len(features) == 1 else features
