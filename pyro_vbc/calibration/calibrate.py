"""Fits everything that comes after the weights: the temperature, the post-hoc steps and their thresholds."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.conformalize import conformalize
from pyro_vbc.calibration.held_out import HeldOut, Roles
from pyro_vbc.calibration.latents import refit_latents
from pyro_vbc.calibration.spread_growth import fit_spread_growth
from pyro_vbc.calibration.temperature import fit_temperature
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import warn
from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.ensemble import Members
from pyro_vbc.inference.stretch import Stretch
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.posthoc.density import LEAST_SOURCE_ROWS, reads_learnt_features
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.row_summary import RowSummary

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""The number of training rows that the guide and the steps observe."""


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` returns. Nothing changes it afterwards: a recalibration starts from a copy."""

    engine: Engine
    """Its network carries the temperature and the spread, and its steps are fitted."""
    label_quality: Tensor
    """For each row of the validation rows' data, the held-out probability of its label, or NaN."""
    choices: dict[str, Any]
    """The fields of the training record that the steps have set."""


@torch.no_grad()
def calibrate(engine: Engine, held_out: Roles, summary: RowSummary) -> Calibration:
    """Takes over a trained engine, and calibrates it. Every fit, swap and recalibration ends here."""
    folds = [rows for rows in held_out.validation if rows.member is not None]
    if folds and engine.network.likelihood.latent_shapes:
        refit_latents(engine, folds)
    _detach(engine, folds)

    train = _training_predictions(engine, held_out.validation)
    for prediction in train:
        _show_to_guide(prediction)
    validation = [rows for rows in held_out.validation if len(rows.sample)]
    if engine.config.calibrate:
        _warn_of_few_rows(sum(len(rows.sample) for rows in validation))
    if engine.config.calibrate and validation:
        _fit_temperatures(engine, validation)
        if train and engine.network.distance_guides:
            fit_spread_growth(train, validation, summary.schema)

    # Without validation rows, training rows must stand in.
    choices = _fit_steps(engine, train, [rows.predict_sample() for rows in validation] or train)
    label_quality = conformalize(engine, held_out, summary.cell_limits)
    _describe_source(engine, held_out, train, summary.schema)
    return Calibration(engine, label_quality, choices)


def _detach(engine: Engine, folds: list[HeldOut]) -> None:
    """Gives the folds their own copies of what is fitted after training.

    Each observes its own training rows. All share one temperature and spread, which are not the ensemble's.
    """
    if not folds:
        return
    likelihood = copy.deepcopy(engine.network.likelihood)
    spread = engine.network.spread.clone()
    for fold in folds:
        fold.engine.steps = copy.deepcopy(engine.steps)
        fold.engine.network.stretch = Stretch().to(engine.device)
        fold.engine.network.likelihood = likelihood
        fold.engine.network.spread = spread


def _training_predictions(engine: Engine, validation: list[HeldOut]) -> list[Prediction]:
    """A prediction for each fold's training rows, and then one for all. A recalibration has no such rows."""
    data = validation[0].data
    if not len(data.split.train):
        return []
    folds = [_reference(fold.engine, data, fold.trained_on) for fold in validation if fold.member is not None]
    return [*folds, _reference(engine, data, data.split.train)]


def _reference(engine: Engine, data: TrainingSet, positions: np.ndarray) -> Prediction:
    num_strata = int(engine.task.strata(data.y).max()) + 1
    sample = subsample_evenly(positions, max(_REFERENCE_ROWS, 10 * num_strata))
    return engine.encoded(data.rows.subset(sample), data.y[sample])


def _show_to_guide(train: Prediction) -> None:
    q = train.network.q
    features = train.features
    pairs = zip(q, features, strict=True) if isinstance(q, Members) else [(q, features.squeeze(0))]
    for guide, guide_features in pairs:
        if isinstance(guide, Guide):
            guide.observe(guide_features, train.labels)


def _warn_of_few_rows(num_rows: int) -> None:
    if num_rows < FEW_ROWS:
        warn(
            f"only {num_rows} validation rows: too few to calibrate well, so use the probabilities with care"
        )


def _fit_temperatures(engine: Engine, validation: list[HeldOut]) -> None:
    """An ensemble's average is less confident than its members, so each gets a temperature of its own.

    The average is what predicts. The single members' predictions calibrate the later steps.
    """
    if validation[0].member is not None:
        beside_others = [_with_other_members(engine, fold) for fold in validation]
        fit_temperature(beside_others, of_average=True).apply_to(engine.network)
    fit_temperature([rows.predict_sample() for rows in validation]).apply_to(validation[0].engine.network)


def _with_other_members(engine: Engine, fold: HeldOut) -> LabelledPrediction:
    assert fold.member is not None
    means = engine.encoded(fold.rows.subset(fold.sample)).member_embeddings
    others = means[torch.arange(len(means)) != fold.member]
    return replace(fold.predict_sample(), other_members=others.transpose(0, 1))


def _fit_steps(engine: Engine, train: list[Prediction], validation: Sequence[Prediction]) -> dict[str, Any]:
    """Fits the post-hoc steps. Without training rows, they keep what they have observed before."""
    config = engine.config
    train_of_folds = train[:-1]
    choices: dict[str, Any] = {}
    for name, step in engine.steps.items():
        for fold in train_of_folds:
            fold.steps[name].observe(fold, config)
        if step.joins_folds and len(train_of_folds) == engine.plan.members:
            step.take_from_folds([fold.steps[name] for fold in train_of_folds])
        elif train:
            step.observe(train[-1], config)
        choices |= step.fit(validation, config) or {}
    return choices


def _describe_source(engine: Engine, held_out: Roles, train: list[Prediction], schema: Schema) -> None:
    source = _source_prediction(engine, held_out, train)
    if source is None or len(source) < LEAST_SOURCE_ROWS:
        engine.steps.density.forget()
    else:
        engine.steps.density.describe(source, engine.plan, schema)


def _source_prediction(engine: Engine, held_out: Roles, train: list[Prediction]) -> Prediction | None:
    """A prediction for a random sample of the source, which later batches are compared with."""
    data = held_out.validation[0].data
    rows: Rows | None
    if not train or reads_learnt_features(engine.plan):
        roles = dict.fromkeys([*held_out.validation, *held_out.conformal])
        # Rows from outside a fit are encoded in another form than its own rows.
        parts = [role.data.rows.subset(role.positions) for role in roles if role.data is data]
        rows = Rows.joined(parts)
    elif data.split.chosen is None:
        return train[-1][:]  # without outputs from before the calibration
    else:
        rows, _ = data.source_sample(data.split.train)
    if not rows:
        return None
    return engine.encoded(rows.subset(subsample_evenly(np.arange(len(rows)), _REFERENCE_ROWS)))
