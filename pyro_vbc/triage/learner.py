"""The model that answers a work's rows, and how it learns from each round.

It needs no calibration of its own, since its doubts are checked against the labels that come after them.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples, Inputs, count
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.selection import CHOSEN, random_sample
from pyro_vbc.errors import DataWarning
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.features.neighbours import neighbour_view
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.fit.fit import QUIET, Monitor, fit
from pyro_vbc.fit.prepare import likely_members
from pyro_vbc.fit.train_on import pool_probs, train_on, training_rows
from pyro_vbc.labelling.choosing import View
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.store import folder as store
from pyro_vbc.triage.column_kinds import rows_to_fit
from pyro_vbc.triage.database import transaction
from pyro_vbc.triage.stored_inputs import array_bytes, array_from

START, MODEL = "start", "model"
"""The runs in a work folder: any fitted classifier that it started from, and the model that trains on."""
_MOST_MEMBERS = 4
"""People wait for each round, so its ensemble is small."""
_LEAST_HELD_OUT_ROWS = 100
"""Fewer would give each round's model another temperature by chance, and their doubts would not compare."""
_MOST_POOL_ROWS = 10_000
_MOST_STAND_INS = 3000
_UNSURE_SHARE = 0.2
_FEATURE_ROWS = 5000


class Lesson(NamedTuple):
    """What a model learns from."""

    inputs: Inputs
    """All rows of the work."""
    labelled: np.ndarray
    """The ids of the rows that people have labelled."""
    labels: np.ndarray
    selection: np.ndarray
    """For each of those rows, its class and `Metadata.selection`."""

    @property
    def classes(self) -> list[Any]:
        return list(dict.fromkeys(self.labels))

    def pool(self) -> np.ndarray:
        """The latest of the other rows."""
        return np.setdiff1d(np.arange(count(self.inputs)), self.labelled)[-_MOST_POOL_ROWS:]


class Guesses(NamedTuple):
    labels: np.ndarray
    doubts: np.ndarray
    """The runner-up's share of the two likeliest classes. It hardly depends on how many others there are."""


class Learner:
    def __init__(self, folder: Path, config: Config, own_parts: dict[str, Any], progress: bool) -> None:
        self.folder = folder
        self.config = config
        self.own_parts = own_parts
        self.progress = progress
        self.predictor: Predictor | None = None
        self._identity: object = None
        """That of the saved run which `predictor` is."""

    def guesses(self, lesson: Lesson, ids: np.ndarray) -> Guesses | None:
        """The answers for these rows, after learning the lesson. None if there is nothing to go on."""
        predictor = self._saved()
        if predictor and not len(lesson.labelled):
            return _guesses(predictor, self._rows(predictor, lesson.inputs).subset(ids))
        if not predictor and len(lesson.classes) < 2:
            return _only_class(lesson, len(ids))
        pool = lesson.pool()
        lesson = self._with_stand_ins(lesson)
        knows_classes = predictor and all(predictor.task.find(label) is not None for label in lesson.classes)
        if not (predictor and knows_classes):
            predictor = self.predictor = self._new_model(lesson)
        rows = self._rows(predictor, lesson.inputs)
        y = predictor.task.encode(Examples(lesson.labels, lesson.labels))
        data = training_rows(predictor, rows.subset(lesson.labelled), y)
        if knows_classes:
            self._identity = None  # if training is interrupted, the saved weights are loaded again
            train_on(predictor, data, self.progress)
            self._keep(predictor)

        guesses = _guesses(predictor, rows.subset(ids))
        if predictor.featurizer.has_backbone:
            probs = pool_probs(predictor, replace(data, pool=rows.subset(pool)), self.progress)
            _, among_ids, in_pool = np.intersect1d(ids, pool, return_indices=True)
            likeliest, doubts = _likeliest_and_doubts(torch.from_numpy(probs[in_pool]))
            guesses.labels[among_ids] = predictor.task.decode(likeliest.numpy())
            guesses.doubts[among_ids] = doubts
        return guesses

    def view(self, inputs: Inputs) -> View:
        """Gives the `neighbour_view` of the rows with some ids."""
        predictor = self._saved() or self.predictor
        featurizer = predictor.featurizer if predictor else featurizer_for(inputs, self.config)
        rows = self._rows(predictor, inputs) if predictor else self._features(featurizer, inputs)
        return lambda ids: neighbour_view(featurizer, rows.subset(ids))

    def calibrated(self, lesson: Lesson) -> Predictor:
        """An ordinary fit to the lesson, which holds the random rows out. It is not kept."""
        if not len(lesson.labelled) and store.is_taken(self.folder / START):
            return self._load(START)
        config = with_default_backbones(self.config, lesson.inputs)
        lesson = self._with_stand_ins(lesson)
        return self._fit(lesson, config, with_pool=_has_backbone(config))

    def _new_model(self, lesson: Lesson) -> Predictor:
        config = with_default_backbones(self.config, lesson.inputs)
        trains_on = _has_backbone(config) or store.is_taken(self.folder / START)
        if trains_on or random_sample(lesson.selection).sum() < _LEAST_HELD_OUT_ROWS:
            lesson = lesson._replace(selection=np.full(len(lesson.labelled), CHOSEN))
        members = 2 if trains_on else min(_MOST_MEMBERS, likely_members(Examples(lesson.inputs), config))
        # A fit's advice on labels and calibration is for those who run the loop themselves.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            predictor = self._fit(lesson, replace(config, members=config.members or members))
        # Without a backbone, the first layers are fitted to the rows, so each round makes the model anew.
        if trains_on:
            self._keep(predictor)
        return predictor

    def _with_stand_ins(self, lesson: Lesson) -> Lesson:
        """The first classifier's own rows are gone. So its surer answers teach what it knew."""
        if not store.is_taken(self.folder / START) or not len(lesson.pool()):
            return lesson
        start = self._load(START)
        ids = subsample_evenly(lesson.pool(), _MOST_STAND_INS)
        probs = start.probs(self._features(start.featurizer, lesson.inputs[ids]))
        ranks = pd.Series(probs.max(1)).groupby(probs.argmax(1)).rank(method="max", pct=True)
        is_sure = ranks.to_numpy() > _UNSURE_SHARE
        return Lesson(
            lesson.inputs,
            np.append(lesson.labelled, ids[is_sure]),
            np.append(lesson.labels, np.array(start.task.classes, object)[probs.argmax(1)[is_sure]]),
            np.append(lesson.selection, np.full(is_sure.sum(), CHOSEN)),
        )

    def _fit(self, lesson: Lesson, config: Config, with_pool: bool = False) -> Predictor:
        pool = lesson.pool() if with_pool else lesson.labelled[:0]
        labels = np.append(lesson.labels, np.full(len(pool), None))
        inputs = rows_to_fit(lesson.inputs, np.append(lesson.labelled, pool), config)
        examples = Examples(inputs, labels, name="the work", classes_are_stated=True)
        examples = examples.with_metadata(selection=np.append(lesson.selection, np.full(len(pool), CHOSEN)))
        if config.classes:
            config = replace(config, classes=dict.fromkeys(lesson.classes) | config.classes)
        only_a_bar = Monitor(log=lambda line: None)
        return fit(examples, config, only_a_bar if self.progress else QUIET)

    def _saved(self) -> Predictor | None:
        """The model that trains on, if there is one. Another process may have trained it since."""
        name = next((name for name in (MODEL, START) if store.is_taken(self.folder / name)), None)
        if name is None:
            return None
        identity = store.identity(self.folder / name)
        if identity != self._identity:
            self.predictor, self._identity = self._load(name), identity
        return self.predictor

    def _load(self, name: str) -> Predictor:
        return store.load(self.folder / name, self.config.device, **self.own_parts)

    def _keep(self, predictor: Predictor) -> None:
        store.save(predictor, self.folder / MODEL, overwrite=True)
        self.predictor, self._identity = predictor, store.identity(self.folder / MODEL)

    def _features(self, featurizer: Featurizer, inputs: Inputs) -> Rows:
        # To a model of few rows, many categories are new.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            rows = featurizer.schema.encode(inputs, Missing())
        return featurizer.features(rows, self.progress) if featurizer.has_backbone else rows

    def _rows(self, predictor: Predictor, inputs: Inputs) -> Rows:
        """All rows, as the network reads them. A backbone's features are kept in the database."""
        if not predictor.featurizer.has_backbone:
            return self._features(predictor.featurizer, inputs)
        model = predictor.record.digest  # each new fit scales the features anew
        with transaction(self.folder) as database:
            stored = database.execute("SELECT data FROM features WHERE model = ? ORDER BY first_id", (model,))
            parts = [array_from(data) for (data,) in stored]
        for first_id in range(sum(map(len, parts)), count(inputs), _FEATURE_ROWS):
            ids = np.arange(first_id, min(first_id + _FEATURE_ROWS, count(inputs)))
            parts.append(self._features(predictor.featurizer, inputs[ids]).fetch(slice(None)))
            with transaction(self.folder, writes=True) as database:
                database.execute("DELETE FROM features WHERE model != ?", (model,))
                database.execute(
                    "INSERT INTO features VALUES (?, ?, ?)", (first_id, model, array_bytes(parts[-1]))
                )
        return Rows.of(np.concatenate(parts), prepared=True)


def _guesses(predictor: Predictor, rows: Rows) -> Guesses:
    likeliest, doubts = predictor.outputs(
        rows, lambda batch: _likeliest_and_doubts(batch.probs_at_means), ood=False
    )
    return Guesses(predictor.task.decode(likeliest).astype(object), doubts)


def _likeliest_and_doubts(probs: Tensor) -> tuple[Tensor, Tensor]:
    top = probs.topk(2)
    return top.indices[:, 0], top.values[:, 1] / top.values.sum(1)


def _has_backbone(config: Config) -> bool:
    return bool(config.freeze or config.text_encoder)


def _only_class(lesson: Lesson, num_rows: int) -> Guesses | None:
    """While all labels are alike, that label is the answer. Its doubt is Laplace's rule of succession."""
    if not len(lesson.labels):
        return None
    doubt = 1 / (len(lesson.labels) + 2)
    return Guesses(np.full(num_rows, lesson.labels[0], object), np.full(num_rows, doubt))
