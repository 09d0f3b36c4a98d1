"""Renews what was fitted after the weights, from new labelled rows."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.calibrate import calibrate
from pyro_vbc.calibration.fresh_rows import conformal_set, fresh_rows
from pyro_vbc.calibration.held_out import roles_in_recalibration
from pyro_vbc.calibration.selected_rows import warn_if_selected
from pyro_vbc.calibration.temperature import PRIOR_SPREADS, most_probable, validation_nll
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.tables.schema import with_subgroups
from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.record import Recalibration
from pyro_vbc.settings.config import Config, checked_config
from pyro_vbc.stats.conformal import rows_needed

_OFFSET_SPREAD = 1.5
"""The standard deviation of a normal prior on the change in each class's log odds."""


@torch.no_grad()
def recalibrate(
    old: Predictor, examples: Examples, false_alarm_rate: float | None = None, subgroups: Any = None
) -> Predictor:
    """A copy with the same weights, calibrated on `examples`.

    The examples serve both as validation rows and as conformal rows. A setting that is None stays as it was.
    """
    examples = fresh_rows([old], examples)
    engine = copy.deepcopy(old)
    engine.config = _config(old.config, false_alarm_rate=false_alarm_rate, subgroups=subgroups)
    task, summary = engine.task, engine.summary
    summary.schema = with_subgroups(old.schema, examples.inputs, engine.config.subgroups)
    data = conformal_set(examples, summary.schema, task, old.record.grouped)
    summary.describe_columns(data, data.split.conformal, task.strata(data.y))
    held_out = roles_in_recalibration(
        engine, replace(data, rows=engine.featurizer.backbone_features(data.rows))
    )

    expected_errors = held_out.validation[0].predict_sample().expected_error.cpu().numpy()
    warn_if_selected(expected_errors, old.steps.drift.expected_errors.cpu().numpy(), examples.name)

    likelihood = engine.network.likelihood
    weights = engine.config.class_weight
    likelihood.class_weight = None if weights is None else task.class_weights(weights, data.y).to(old.device)
    likelihood.offset += _base_rate_offsets(held_out.validation[0].predict_sample())
    calibration = calibrate(engine, held_out, summary)
    _keep_absent_classes(calibration.engine, old.record.rows.train)

    recalibration = Recalibration(len(data), summary.schema.digest(data.rows, data.y))
    record = replace(old.record, recalibrated=recalibration, **calibration.choices)
    return Predictor(calibration.engine, summary, engine.labels, old.split, record)


def _config(old: Config, **settings: Any) -> Config:
    """The old config with those of the settings that are not None. A recalibrated run is calibrated."""
    given = {name: value for name, value in settings.items() if value is not None}
    checked = checked_config(given)
    return replace(old, calibrate=True, **{name: getattr(checked, name) for name in given})


def _keep_absent_classes(engine: Engine, training_rows: int) -> None:
    """Warns of classes that were common in training and have no conformal row now.

    If even the pool of rare classes is too small to give them a threshold, they stay in every set.
    """
    sets = engine.steps.sets
    task = engine.task
    min_rows = rows_needed(0.9)
    counts = torch.bincount(sets.labels.long(), minlength=len(task.classes))
    training_counts = engine.network.likelihood.frequencies * training_rows
    absent = ((counts == 0) & (training_counts >= min_rows)).nonzero()[:, 0]
    if len(absent):
        warn(
            f"no row has {listing(task.names[c] for c in absent.tolist())}, so the model now takes such "
            "rows to be very rare, and can promise nothing for them: recalibrate on more rows"
        )
        pooled_rows = counts[counts < min_rows].sum()
        if pooled_rows < min_rows:
            sets.keep_in_every_set(absent)


def _base_rate_offsets(validation: LabelledPrediction) -> Tensor:
    """[C], an offset to each class's logit, shrunk toward 0 where the evidence is weak.

    The temperature is fitted alongside, so that the offsets do not do its job.
    Chance alone gains about 1 for each offset, and the James–Stein factor takes that much off.
    """
    likelihood = validation.network.likelihood
    total_nll, num_factors, _ = validation_nll([validation])

    def nll_with_offsets(values: Tensor) -> Tensor:
        return total_nll(values[:num_factors].exp(), values[num_factors:])

    prior_scales = torch.tensor([*PRIOR_SPREADS[:num_factors], *[_OFFSET_SPREAD] * likelihood.num_classes])
    _, factors_gain = most_probable(lambda logs: total_nll(logs.exp()), prior_scales[:num_factors], 3.0)
    estimate, joint_gain = most_probable(nll_with_offsets, prior_scales, 8.0)
    shrinkage = max(0.0, 1 - likelihood.num_classes / max(joint_gain - factors_gain, 1e-9))
    offsets = shrinkage * np.exp(estimate[0]) * estimate[num_factors:]
    return likelihood.temperature * likelihood.offset.new_tensor(offsets)
