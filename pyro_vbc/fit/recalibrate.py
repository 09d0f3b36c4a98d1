"""Renews what was fitted after the weights, from new labelled rows."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_representatives
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.schema import with_subgroups
from pyro_vbc.errors import listing, warn
from pyro_vbc.fit.calibrate import FEW_ROWS, fit_steps
from pyro_vbc.fit.conformalize import OutsideRows, conformalize, score_outside
from pyro_vbc.fit.fresh_rows import fresh_rows
from pyro_vbc.fit.temperature import PRIOR_SPREADS, fit_temperature, most_probable, validation_nll
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.record import Recalibration
from pyro_vbc.settings.config import checked_config
from pyro_vbc.stats.conformal import rows_needed

_FITTED_ROWS = 20_000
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
    new = copy.deepcopy(old)
    if false_alarm_rate is not None:
        checked = checked_config({"false_alarm_rate": false_alarm_rate})
        new.config = replace(new.config, false_alarm_rate=checked.false_alarm_rate)
    if subgroups is not None:
        new.config = replace(new.config, subgroups=checked_config({"subgroups": subgroups}).subgroups)
    new.schema = with_subgroups(new.schema, examples.inputs, new.config.subgroups)
    rows = new.schema.encode(examples.inputs)
    y = new.task.encode(examples)
    if len(y) < FEW_ROWS:
        warn(f"only {len(y)} rows: too few to calibrate well, so use the probabilities with care")

    likelihood = new.network.likelihood
    weights = new.config.class_weight
    likelihood.class_weight = None if weights is None else new.task.class_weights(weights, y).to(new.device)
    chosen = subsample_evenly(np.arange(len(y)), _FITTED_ROWS)
    validation = replace(new.encoded(rows.subset(chosen), y[chosen]), labels_are_true=True)
    likelihood.offset += _base_rate_offsets(validation)
    fit_temperature([validation]).apply_to(new.network)
    fit_steps(new, [], [validation])
    if new.profile.names:
        new.profile.fit(new.schema.averaged(rows.take(chosen)))
    if not new.cell_limits.is_fitted:
        new.cell_limits.fit(rows)
    elif not new.cell_limits.magnitudes.is_fitted:
        new.cell_limits.magnitudes.fit(rows)
    if not new.background.is_fitted:
        new.background.fit(new.schema.averaged(rows.take(chosen[:2000])), new.task.strata(y[chosen[:2000]]))

    outside = OutsideRows(rows, y, group_representatives(examples, new.record.grouped))
    conformalize(new, score_outside(new, outside))
    new.record = replace(new.record, recalibrated=Recalibration(len(y), new.schema.digest(rows, y)))
    _keep_absent_classes(new)
    return new.eval()


def _keep_absent_classes(predictor: Predictor) -> None:
    """Warns of classes that were common in training and have no conformal row now.

    If even the pool of rare classes is too small to give them a threshold, they stay in every set.
    """
    sets = predictor.steps.sets
    task = predictor.task
    min_rows = rows_needed(0.9)
    counts = torch.bincount(sets.labels.long(), minlength=len(task.classes))
    training_counts = predictor.network.likelihood.frequencies * predictor.record.rows.train
    absent = ((counts == 0) & (training_counts >= min_rows)).nonzero()[:, 0]
    if len(absent):
        warn(
            f"no row has {listing(task.names[c] for c in absent.tolist())}, so the model now takes such "
            "rows to be very rare, and can promise nothing for them: recalibrate on more rows"
        )
        pooled_rows = counts[counts < min_rows].sum()
        if pooled_rows < min_rows:
            sets.keep_in_every_set(absent)


def _base_rate_offsets(validation: Prediction) -> Tensor:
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
