"""Renews what was fitted after the weights, from new labelled rows."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_representatives
from pyro_vbc.data.rows import subsample_evenly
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
def recalibrate(old: Predictor, examples: Examples, false_alarm_rate: float | None = None) -> Predictor:
    """A copy with the same weights. The rows serve both as its validation rows and as its conformal rows."""
    examples = fresh_rows([old], examples)
    new = copy.deepcopy(old)
    if false_alarm_rate is not None:
        checked = checked_config({"false_alarm_rate": false_alarm_rate})
        new.config = replace(new.config, false_alarm_rate=checked.false_alarm_rate)
    rows, y = new.schema.encode(examples.inputs), new.task.encode(examples)
    if len(y) < FEW_ROWS:
        warn(f"only {len(y)} rows: too few to calibrate well, so use the probabilities with care")
    likelihood, weights = new.network.likelihood, new.config.class_weight
    likelihood.class_weight = None if weights is None else new.task.class_weights(weights, y).to(new.device)
    chosen = subsample_evenly(np.arange(len(y)), _FITTED_ROWS)
    validation = new.encoded(rows.subset(chosen), y[chosen])
    likelihood.offset += _base_rate_offsets(validation)
    fit_temperature([validation]).apply_to(new.network)
    fit_steps(new, [], [validation])
    if new.profile.names:
        new.profile.fit(rows.take(chosen))
    if not new.cell_limits.is_fitted:
        new.cell_limits.fit(rows)
    outside = OutsideRows(rows, y, group_representatives(examples, new.record.grouped))
    conformalize(new, score_outside(new, outside))
    new.record = replace(new.record, recalibrated=Recalibration(len(y), new.schema.digest(rows, y)))
    _keep_absent_classes(new)
    return new.eval()


def _keep_absent_classes(predictor: Predictor) -> None:
    """A well-trained class that neither these rows nor a pool can speak for stays in every set."""
    sets, least, task = predictor.steps.sets, rows_needed(0.9), predictor.task
    counts = torch.bincount(sets.labels.long(), minlength=len(task.classes))
    trained = predictor.network.likelihood.frequencies * predictor.record.rows.train
    absent = ((counts == 0) & (trained >= least)).nonzero()[:, 0]
    if len(absent):
        warn(
            f"no row has {listing(task.names[c] for c in absent.tolist())}, so the model now takes such "
            "rows to be very rare, and can promise nothing for them: recalibrate on more rows"
        )
        if counts[counts < least].sum() < least:
            sets.keep_in_every_set(absent)


def _base_rate_offsets(validation: Prediction) -> Tensor:
    """An offset to each class's logit, by as much as the rows can tell it from none.

    The temperature is free meanwhile, so that the offsets do not stand in for it. Chance alone gains about
    1 for each offset, and the James–Stein factor takes that much off.
    """
    likelihood, (total_nll, count, _) = validation.network.likelihood, validation_nll([validation])
    spreads = torch.tensor([*PRIOR_SPREADS[:count], *[_OFFSET_SPREAD] * likelihood.num_classes])
    _, without = most_probable(lambda logs: total_nll(logs.exp()), spreads[:count], 3.0)
    found, gain = most_probable(lambda own: total_nll(own[:count].exp(), own[count:]), spreads, 8.0)
    share = max(0.0, 1 - likelihood.num_classes / max(gain - without, 1e-9))
    return likelihood.temperature * likelihood.offset.new_tensor(share * np.exp(found[0]) * found[count:])
