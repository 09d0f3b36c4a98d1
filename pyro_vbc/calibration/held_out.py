"""Labelled rows, paired with a network that never trained on them.

They come from one of three sources: a member's fold, rows that were set aside, or rows outside the fit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.prediction import Prediction

MOST_ROWS = 20_000
"""The number of out-of-fold rows, over all members, or of outside rows, that validate."""
_MOST_VALUES = 1 << 22
"""Fewer out-of-fold rows validate if they would have more logits than this, though never under 3,000."""
_HELD_OUT_LOGITS = 1 << 26
"""Folds that set no guarantee take fewer draws if their rows would otherwise have more logits than this."""
_FEWEST_DRAWS = 8


@dataclass(eq=False)
class HeldOut:
    """Some rows of `data`, all drawn at random, and an `engine` that did not train on them."""

    engine: Engine
    data: TrainingSet
    positions: np.ndarray
    sample: np.ndarray = field(default_factory=partial(np.zeros, 0, int))
    """As many of the positions as validation needs. These rows are encoded only once."""
    trained_on: np.ndarray = field(default_factory=partial(np.zeros, 0, int))
    """The rows of `data` that the engine did train on."""
    member: int | None = None
    """For a fold, the index of the member that the engine is."""
    labels_are_true: bool = False

    @property
    def rows(self) -> Rows:
        """All rows of `data`. A fold's rows had a part in fitting the encoding, which must not show."""
        return self.data.rows if self.member is None else self.data.rows_as_new or self.data.rows

    def predict_sample(self) -> LabelledPrediction:
        """A prediction for the sample, by the engine as it is now. Ask for it only after training."""
        engine = self.engine
        return replace(self._encoded_sample, network=engine.network, steps=engine.steps)

    @cached_property
    def _encoded_sample(self) -> LabelledPrediction:
        return self._labelled(self.engine.encoded(self.rows.subset(self.sample)), self.sample)

    def predict_all(self) -> Iterator[tuple[np.ndarray, LabelledPrediction]]:
        """The positions of all rows, and their predictions, a batch at a time."""
        rows = self.rows.subset(self.positions)
        if len(self.positions) > len(self.sample):
            for where, batch in self.engine.predictions(rows):
                yield self.positions[where], self._labelled(batch, self.positions[where])
        elif len(self.positions):
            size = self.engine.batch_rows(rows)
            for start in range(0, len(rows), size):
                where = slice(start, start + size)
                yield self.positions[where], self.predict_sample()[where]

    def _labelled(self, prediction: Prediction, positions: np.ndarray) -> LabelledPrediction:
        data, device = self.data, self.engine.device
        targets = data.targets(positions, device)
        representatives = data.split.representatives
        is_representative = np.isin(positions, positions if representatives is None else representatives)
        return LabelledPrediction.of(
            prediction,
            y=targets.y,
            answers=targets.answers,
            labels_are_true=self.labels_are_true,
            sample_weight=None if data.weights is None else data.weights[positions].to(device),
            subgroups=torch.from_numpy(data.subgroups[positions]).to(device),
            is_representative=torch.from_numpy(is_representative).to(device),
        )


class Roles(NamedTuple):
    """What held-out rows are used for. The same rows may serve both purposes."""

    validation: list[HeldOut]
    """They fit the temperature and choose the steps' settings."""
    conformal: list[HeldOut]
    """They set the thresholds on which the promises rest."""


def roles_in_fit(engine: Engine, data: TrainingSet, outside: TrainingSet | None = None) -> Roles:
    """The conformal rows are any `outside` rows, or else those that were set aside, or else the folds."""
    validation = validation_rows(engine, data)
    split = data.split
    if outside is not None:
        return Roles(validation, [HeldOut(engine, outside, outside.split.conformal)])
    if split.fold is None or len(split.conformal) or engine.config.conformal_size is not None:
        return Roles(validation, [HeldOut(engine, data, split.at_random(split.conformal))])
    return Roles(validation, validation)


def roles_in_recalibration(engine: Engine, outside: TrainingSet) -> Roles:
    """The same new rows serve both purposes, and their labels are taken to be true."""
    positions = outside.split.conformal
    held_out = HeldOut(
        engine, outside, positions, subsample_evenly(positions, MOST_ROWS), labels_are_true=True
    )
    return Roles([held_out], [held_out])


def validation_rows(engine: Engine, data: TrainingSet) -> list[HeldOut]:
    """A fold for each member that has one, or else the validation rows for the whole engine."""
    split, members = data.split, engine.plan.members
    if split.fold is None:
        positions = split.at_random(split.validation)
        return [HeldOut(engine, data, positions, positions, split.train)]
    max_rows = min(MOST_ROWS, max(3000, _MOST_VALUES // len(engine.task.classes)))
    folds = []
    for index in range(members):
        rows = split.of_member(index)
        positions = split.at_random(rows.validation)
        if len(positions):
            member = engine.member(index)
            member.noise = _noise_of_fold(engine, len(split.train), index)
            sample = subsample_evenly(positions, math.ceil(max_rows / members))
            folds.append(HeldOut(member, data, positions, sample, rows.train, index))
    return folds


def _noise_of_fold(engine: Engine, num_rows: int, index: int) -> Tensor:
    """[S, k]. Each draw through a long chain of labels is costly, so its folds may take fewer."""
    affordable = _HELD_OUT_LOGITS // (num_rows * len(engine.task.classes))
    draws = max(_FEWEST_DRAWS, affordable // 2 * 2)
    if engine.task.folds_can_conform or draws >= len(engine.noise):
        return engine.noise
    return engine.noise.roll(-draws * index, 0)[:draws]
