"""Conformal prediction sets that cover each class and are never empty."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.stats.conformal import by_class, class_floors, lowest_floor, probability_floor, rows_needed
from pyro_vbc.tasks.base import Task


class Sets(Step):
    name = "sets"

    conformity: Tensor
    """[n], the conformity score of each conformal row."""
    class_scores: Tensor
    """[m], the probability of each true label of those rows. It is empty if the run did not save them."""
    labels: Tensor
    """[m], the class behind each of the `class_scores`."""
    row_subgroups: Tensor
    label_subgroups: Tensor
    """[n] and [m], the subgroup behind each of those scores. They are empty in a run without subgroups."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("conformity", torch.zeros(0))
        self.register_buffer("class_scores", torch.zeros(0))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int16))
        self.register_buffer("row_subgroups", torch.zeros(0, dtype=torch.int16))
        self.register_buffer("label_subgroups", torch.zeros(0, dtype=torch.int16))
        self.ranks: list[int] = []
        """Each class's place in the order of the classes, if they have one. Sets are then intervals."""
        self._floors: dict[tuple[float, bool], tuple[list[float], str]] = {}
        self._subgroup_floors: dict[tuple[int, float, bool], tuple[list[float], list[int]]] = {}

    def scores_to_keep(self, conformal: Prediction) -> dict[str, Tensor]:
        task, probs = conformal.task, conformal.probs
        rows, labels = task.indicators(conformal.labels).nonzero().T
        return {
            "conformity": task.conformity(probs, conformal.labels),
            "class_scores": probs[rows, labels],
            "labels": labels.short(),
        }

    def subgroups_to_keep(self, conformal: Prediction, subgroups: Tensor) -> dict[str, Tensor]:
        rows = conformal.task.indicators(conformal.labels).nonzero()[:, 0]
        return {"row_subgroups": subgroups, "label_subgroups": subgroups[rows]}

    def conformalize(self, task: Task, config: Config) -> None:
        if not config.subgroups:  # an earlier calibration may have had some
            self.row_subgroups = self.row_subgroups[:0]
            self.label_subgroups = self.label_subgroups[:0]
        self._floors = {}
        self._subgroup_floors = {}

    @property
    def knows_classes(self) -> bool:
        return bool(len(self.class_scores))

    def floors(self, task: Task, coverage: float, per_class: bool = True) -> tuple[list[float], str]:
        """The least probability that puts each class in the set, and a warning that may be empty."""
        needed = rows_needed(coverage)
        classes = len(task.classes)
        if (coverage, per_class) in self._floors:
            return self._floors[coverage, per_class]
        overall = probability_floor(self.conformity.cpu().numpy(), coverage)
        floors = np.full(classes, overall)
        caveat = ""
        if len(self.conformity) < needed:  # This result is not cached, so that each call warns.
            return floors.tolist(), caveat
        if per_class and not self.knows_classes:
            caveat = "this run's sets hold over all rows, and not for each class: recalibrate it on new rows"
        elif per_class:
            scores, labels = self.class_scores.cpu().numpy(), self.labels.cpu().numpy()
            floors, pooled = class_floors(scores, labels, classes, coverage, overall)
            if not task.is_multiclass:  # The set must also hold all of a row's labels at once.
                floors = np.minimum(floors, overall)
            if pooled:
                caveat = (
                    f"the {task.noun} {listing((task.names[c] for c in pooled), 5)} have fewer than {needed} "
                    f"conformal rows each, so they are pooled: coverage {coverage:g} may not hold for each"
                )
        return self._floors.setdefault((coverage, per_class), (floors.tolist(), caveat))

    def floors_within(
        self, subgroup: int, task: Task, coverage: float, per_class: bool = True
    ) -> tuple[list[float], list[int]]:
        """The floors from one subgroup's rows, and the classes of which it has too few.

        Such a class keeps the floor that it has over all rows, lowered to the subgroup's lowest score.
        """
        key = (subgroup, coverage, per_class)
        if key in self._subgroup_floors:
            return self._subgroup_floors[key]
        conformity = self.conformity[self.row_subgroups == subgroup].cpu().numpy()
        scores_by_class = [conformity] * len(task.classes)
        if per_class:
            positions = (self.label_subgroups == subgroup).nonzero()[:, 0]
            scores, labels = self.class_scores[positions].cpu().numpy(), self.labels[positions].cpu().numpy()
            scores_by_class = list(by_class(scores, labels, len(task.classes), min_rows=0)[0].values())
        needed = rows_needed(coverage)
        floors = np.array(self.floors(task, coverage, per_class)[0])
        small_classes = []
        for label, scores in enumerate(scores_by_class):
            if len(scores) >= needed:
                floors[label] = probability_floor(scores, coverage)
            else:
                floors[label] = lowest_floor(scores, floors[label])
                small_classes.append(label)
        if not task.is_multiclass and len(conformity) >= needed:
            floors = np.minimum(floors, probability_floor(conformity, coverage))
        return self._subgroup_floors.setdefault(key, (floors.tolist(), small_classes))

    def keep_in_every_set(self, absent: Tensor) -> None:
        """Gives the score 0 to classes that have no conformal row, since no evidence can rule them out."""
        self.labels = torch.cat([self.labels, absent.short()])
        self.class_scores = torch.cat([self.class_scores, self.class_scores.new_zeros(len(absent))])
        self._floors = {}
        self._subgroup_floors = {}

    def of(self, probs: Tensor, floors: list[float] | np.ndarray | Tensor) -> Tensor:
        """[B, C] booleans, the sets for `probs` [B, C]. `floors` is [C] or [B, C]."""
        sets = probs >= torch.as_tensor(floors, dtype=probs.dtype, device=probs.device)
        if not self.knows_classes:  # A run without class scores keeps its empty sets.
            return sets
        is_likeliest = torch.arange(probs.shape[1], device=probs.device) == probs.argmax(1, keepdim=True)
        is_empty = sets.sum(1, keepdim=True) == 0
        sets = sets | (is_likeliest & is_empty)
        return _as_intervals(sets, probs.new_tensor(self.ranks)) if self.ranks else sets

    def forward(self, prediction: Prediction) -> Tensor:
        floors, caveat = self.floors(prediction.task, prediction.coverage, prediction.per_class)
        if caveat:
            warn(caveat)
        return self.of(prediction.probs, floors)


def _as_intervals(sets: Tensor, ranks: Tensor) -> Tensor:
    """Adds the classes that lie between two classes of a set. That can only raise its coverage."""
    lowest = ranks.where(sets, len(ranks)).amin(1, keepdim=True)
    highest = ranks.where(sets, -1).amax(1, keepdim=True)
    return (ranks >= lowest) & (ranks <= highest)
