"""Infers the true classes of training rows whose labels may be wrong."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.held_out import HeldOut
from pyro_vbc.predictor.engine import Engine


@torch.no_grad()
def infer_true_classes(engine: Engine, validation: list[HeldOut]) -> Tensor | None:
    """[N], each row's likeliest class, given its inputs and its answers. None without label noise.

    Where there is one, the inputs are judged by a network that did not train on the row.
    """
    if not engine.network.likelihood.has_label_noise():
        return None
    data = validation[0].data
    others = np.setdiff1d(np.arange(len(data)), np.concatenate([rows.positions for rows in validation]))
    true_classes = torch.zeros(len(data), dtype=torch.long)
    for rows in [*validation, HeldOut(engine, data, others)]:
        for positions, batch in rows.predict_all():
            true_classes[positions] = (batch.probs.log() + batch.evidence).argmax(1).cpu()
    return true_classes
