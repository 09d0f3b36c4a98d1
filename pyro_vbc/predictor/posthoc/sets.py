"""Conformal prediction sets that cover each class and are never empty."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.subgroups import Subgroups
from pyro_vbc.errors import listing
from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.posthoc.base import Step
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
    """[n] and [m], the subgroup behind each of those scores."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("conformity", torch.zeros(0))
        self.register_buffer("class_scores", torch.zeros(0))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int16))
        self.register_buffer("row_subgroups", torch.zeros(0, dtype=torch.int16))
        self.register_buffer("label_subgroups", torch.zeros(0, dtype=torch.int16))
        self.ranks: list[int] = []
        """Each class's place in the order of the classes, if they have one. Sets are then intervals."""
        self._tables: dict[tuple[float, bool], tuple[Tensor, str]] = {}

    def scores_to_keep(self, conformal: LabelledPrediction) -> dict[str, Tensor]:
        task, probs = conformal.task, conformal.probs
        rows, labels = task.indicators(conformal.labels).nonzero().T
        return {
            "conformity": task.conformity(probs, conformal.labels),
            "class_scores": probs[rows, labels],
            "labels": labels.short(),
            "row_subgroups": conformal.subgroups,
            "label_subgroups": conformal.subgroups[rows],
        }

    def conformalize(self, task: Task, config: Config) -> None:
        self._tables = {}

    @property
    def knows_classes(self) -> bool:
        return bool(len(self.class_scores))

    def floors(
        self, task: Task, subgroups: Subgroups | None, coverage: float, per_class: bool = True
    ) -> tuple[Tensor, str]:
        """The least probability that puts each class in the set, and a warning that may be empty.

        The floors are [subgroups + 1, C], on the CPU. The last row is for an unseen subgroup.
        """
        needed = rows_needed(coverage)
        if (coverage, per_class) in self._tables:
            return self._tables[coverage, per_class]
        of_all_rows, caveat = self._floors_of_all_rows(task, coverage, per_class)
        by_subgroup = [of_all_rows]
        if subgroups is not None:
            by_subgroup, caveat = self._floors_by_subgroup(task, subgroups, of_all_rows, coverage, per_class)
        table = torch.tensor(np.stack([*by_subgroup, of_all_rows]), dtype=torch.float32)
        if len(self.conformity) >= needed:  # with fewer rows, each call must warn again
            self._tables[coverage, per_class] = table, caveat
        return table, caveat

    def _floors_of_all_rows(self, task: Task, coverage: float, per_class: bool) -> tuple[np.ndarray, str]:
        needed = rows_needed(coverage)
        classes = len(task.classes)
        overall = probability_floor(self.conformity.cpu().numpy(), coverage)
        floors = np.full(classes, overall)
        caveat = ""
        if len(self.conformity) < needed:
            return floors, caveat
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
        return floors, caveat

    def _floors_by_subgroup(
        self, task: Task, subgroups: Subgroups, of_all_rows: np.ndarray, coverage: float, per_class: bool
    ) -> tuple[list[np.ndarray], str]:
        by_subgroup = []
        small_cells = []
        for code, name in enumerate(subgroups.names):
            floors, small_classes = self._floors_within(code, task, of_all_rows, coverage, per_class)
            by_subgroup.append(floors)
            if len(small_classes) == len(task.classes):
                small_cells.append(name)
            else:
                small_cells += [f"{task.names[label]} with {name}" for label in small_classes]
        if not small_cells:
            return by_subgroup, ""
        return by_subgroup, (
            f"there are too few conformal rows of {listing(small_cells, 5)}: coverage {coverage:g} needs "
            f"{rows_needed(coverage)} of each class in each subgroup, and may not hold for them"
        )

    def _floors_within(
        self, subgroup: int, task: Task, of_all_rows: np.ndarray, coverage: float, per_class: bool
    ) -> tuple[np.ndarray, list[int]]:
        """The floors from one subgroup's rows, and the classes of which it has too few.

        Such a class keeps the floor that it has over all rows, lowered to the subgroup's lowest score.
        """
        conformity = self.conformity[self.row_subgroups == subgroup].cpu().numpy()
        scores_by_class = [conformity] * len(task.classes)
        if per_class:
            positions = (self.label_subgroups == subgroup).nonzero()[:, 0]
            scores, labels = self.class_scores[positions].cpu().numpy(), self.labels[positions].cpu().numpy()
            scores_by_class = list(by_class(scores, labels, len(task.classes), min_rows=0)[0].values())
        needed = rows_needed(coverage)
        floors = of_all_rows.astype(float)
        small_classes = []
        for label, scores in enumerate(scores_by_class):
            if len(scores) >= needed:
                floors[label] = probability_floor(scores, coverage)
            else:
                floors[label] = lowest_floor(scores, floors[label])
                small_classes.append(label)
        if not task.is_multiclass and len(conformity) >= needed:
            floors = np.minimum(floors, probability_floor(conformity, coverage))
        return floors, small_classes

    def keep_in_every_set(self, absent: Tensor) -> None:
        """Gives the score 0 to classes that have no conformal row, since no evidence can rule them out."""
        self.labels = torch.cat([self.labels, absent.short()])
        self.class_scores = torch.cat([self.class_scores, self.class_scores.new_zeros(len(absent))])
        self._tables = {}

    def of(self, probs: Tensor, floors: Tensor) -> Tensor:
        """[B, C] booleans, the sets for `probs` and each row's `floors`, which are [B, C] too."""
        sets = probs >= floors
        if not self.knows_classes:  # A run without class scores keeps its empty sets.
            return sets
        is_likeliest = torch.arange(probs.shape[1], device=probs.device) == probs.argmax(1, keepdim=True)
        is_empty = sets.sum(1, keepdim=True) == 0
        sets = sets | (is_likeliest & is_empty)
        return _as_intervals(sets, probs.new_tensor(self.ranks)) if self.ranks else sets


def _as_intervals(sets: Tensor, ranks: Tensor) -> Tensor:
    """Adds the classes that lie between two classes of a set. That can only raise its coverage."""
    lowest = ranks.where(sets, len(ranks)).amin(1, keepdim=True)
    highest = ranks.where(sets, -1).amax(1, keepdim=True)
    return (ranks >= lowest) & (ranks <= highest)
