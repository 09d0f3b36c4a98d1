"""Fits everything that comes after the weights: the temperature, the post-hoc steps and their thresholds."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.errors import warn
from pyro_vbc.fit.conformalize import OutsideRows, conformalize, label_quality, score_held_out, score_outside
from pyro_vbc.fit.folds import Fold, Labelled, folds_of
from pyro_vbc.fit.held_out_latents import refit_latents
from pyro_vbc.fit.label_noise import infer_true_classes
from pyro_vbc.fit.perturbations import perturbed
from pyro_vbc.fit.spread_growth import fit_growth
from pyro_vbc.fit.temperature import fit_temperature
from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.ensemble import Members
from pyro_vbc.inference.stretch import Stretch
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import seeded

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""The number of training rows that the guide and the steps observe."""
_SHIFTED_ROWS = 3000
"""At most this many validation rows are perturbed."""
_SHIFTED_VALUES = 1 << 24
"""Fewer rows are perturbed if they would hold more values than this."""

RowMap = Callable[[Rows], Rows]


@torch.no_grad()
def calibrate(
    predictor: Predictor,
    rows: Rows,
    y: Tensor,
    outside: OutsideRows | None = None,
    as_rows: RowMap = lambda rows: rows,
) -> Predictor:
    """Calibrates a trained predictor in place, and returns it.

    `outside` rows take the place of the split's conformal rows.
    `as_rows` turns rows as the schema encodes them into what the predictor's encoder takes.
    """
    data = Labelled(rows, y, predictor.sample_weight, predictor.answers)
    folds = folds_of(predictor)
    has_folds = predictor.split.fold is not None
    if has_folds and predictor.network.likelihood.latent_shapes:
        refit_latents(predictor, folds, data)
    if has_folds:
        _detach(predictor, folds)
    _fit_on_validation_rows(predictor, folds, data, as_rows)

    split = predictor.split
    has_conformal_rows = (
        outside is not None or predictor.config.conformal_size is not None or len(split.conformal)
    )
    cross_conformal = has_folds and not has_conformal_rows
    scores = []
    for fold in folds:
        scores += score_held_out(
            predictor, fold.engine, _scorable_rows(fold, y), data, conformal=cross_conformal
        )
    if cross_conformal:
        conformalize(predictor, scores)
    elif outside is None:
        set_aside = score_held_out(predictor, predictor, split.conformal, data)
        conformalize(predictor, set_aside)
        scores += set_aside
    else:
        conformalize(predictor, score_outside(predictor, outside))
    predictor.label_quality = label_quality(scores, len(y), predictor.device)
    if predictor.network.likelihood.has_label_noise():
        predictor.inferred_labels = infer_true_classes(predictor, folds, data).to(predictor.device)
    return predictor.eval()


def fit_steps(predictor: Predictor, train: list[Prediction], validation: list[Prediction]) -> None:
    """Fits the post-hoc steps.

    `train` has a prediction for each fold's training rows, and then one for all training rows.
    If `train` is empty, the steps keep what they have observed before.
    """
    config = predictor.config
    train_of_folds = train[:-1]
    for name, step in predictor.steps.items():
        for fold in train_of_folds:
            fold.steps[name].observe(fold, config)
        if step.joins_folds and len(train_of_folds) == predictor.plan.members:
            step.take_from_folds([fold.steps[name] for fold in train_of_folds])
        elif train:
            step.observe(train[-1], config)
        predictor.record = replace(predictor.record, **(step.fit(validation, config) or {}))


def _fit_on_validation_rows(predictor: Predictor, folds: list[Fold], data: Labelled, as_rows: RowMap) -> None:
    max_rows = max(_REFERENCE_ROWS, 10 * (int(predictor.task.strata(data.y).max()) + 1))
    train = [data.encoded_by(fold.engine, subsample_evenly(fold.train, max_rows)) for fold in folds]
    if predictor.split.fold is not None:
        train.append(data.encoded_by(predictor, subsample_evenly(predictor.split.train, max_rows)))
    for rows in train:
        _show_to_guide(rows)
    validation = [data.encoded_by(fold.engine, fold.validation) for fold in folds if len(fold.validation)]
    available = sum(map(len, validation))
    if predictor.config.calibrate and available < FEW_ROWS:
        warn(
            f"only {available} validation rows: too few to calibrate well, so use the probabilities with care"
        )
    if predictor.config.calibrate and validation:
        _fit_temperatures(predictor, folds, data, validation)
        if predictor.network.distance_guides:
            _fit_spread_growth(predictor, folds, data, train, validation, as_rows)
    # Without validation rows, training rows must stand in.
    fit_steps(predictor, train, validation or train[-1:])


def _fit_temperatures(
    predictor: Predictor, folds: list[Fold], data: Labelled, validation: list[Prediction]
) -> None:
    """An ensemble's average is less confident than its members, so each gets a temperature of its own.

    The average is what predicts. The single members' predictions calibrate the later steps.
    """
    if predictor.split.fold is not None:
        beside_ensemble = [
            replace(
                rows, ensemble=data.encoded_by(predictor, fold.validation), member_index=fold.member_index
            )
            for fold, rows in zip(folds, validation, strict=True)
        ]
        fit_temperature(beside_ensemble, of_average=True).apply_to(predictor.network)
    fit_temperature(validation).apply_to(folds[0].engine.network)


def _fit_spread_growth(
    predictor: Predictor,
    folds: list[Fold],
    data: Labelled,
    train: list[Prediction],
    validation: list[Prediction],
    as_rows: RowMap,
) -> None:
    for rows in train:
        rows.network.stretch.distance.fit(rows.low_level_features, predictor.task.strata(rows.labels))
    source = data.rows.source or data.rows
    max_rows = max(16, min(_SHIFTED_ROWS, _SHIFTED_VALUES // source.row_values) // len(folds))
    shifted = []
    with seeded(predictor.config.seed, predictor.device):
        for fold in folds:
            positions = subsample_evenly(fold.validation, max_rows)
            changed = perturbed(source.subset(positions), predictor.schema)
            shifted.append(fold.engine.encoded(as_rows(changed), data.y[positions]))
    growth = fit_growth(validation, shifted)
    for rows in train:
        growth.apply_to(rows.network)


def _detach(predictor: Predictor, folds: list[Fold]) -> None:
    """Gives the folds their own copies of what is fitted after training.

    Each observes its own training rows. All share one temperature and spread, which are not the ensemble's.
    """
    likelihood = copy.deepcopy(predictor.network.likelihood)
    spread = predictor.network.spread.clone()
    for fold in folds:
        fold.engine.steps = copy.deepcopy(predictor.steps)
        fold.engine.network.stretch = Stretch().to(predictor.device)
        fold.engine.network.likelihood = likelihood
        fold.engine.network.spread = spread


def _scorable_rows(fold: Fold, y: Tensor) -> np.ndarray:
    """The fold's held-out rows, apart from those of a class that its network never trained on."""
    strata = fold.engine.task.strata(y).numpy()
    return fold.held_out[np.isin(strata[fold.held_out], strata[fold.train])]


def _show_to_guide(train: Prediction) -> None:
    q = train.network.q
    features = train.features
    pairs = zip(q, features, strict=True) if isinstance(q, Members) else [(q, features.squeeze(0))]
    for guide, guide_features in pairs:
        if isinstance(guide, Guide):
            guide.observe(guide_features, train.labels)
