"""Scores a network on its held-out rows, after each epoch."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.held_out import HeldOut
from pyro_vbc.inference.distributions import log_mean
from pyro_vbc.predictor.engine import BATCH_ROWS, Engine

_CHUNK_LOGITS = 1 << 22
_TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)


@torch.no_grad()
def validation_scores(engine: Engine, held_out: list[HeldOut]) -> dict[str, float]:
    """The validation NLL, and the accuracy if each row has one class. Without rows, there are no scores.

    The NLL is taken at the best of a few temperatures, since a temperature is fitted later.
    """
    task, likelihood, data = engine.task, engine.network.likelihood, held_out[0].data
    positions = np.concatenate([rows.sample for rows in held_out])
    if not len(positions):
        return {}
    z = torch.cat([_draws(rows) for rows in held_out], 1)
    targets = data.targets(positions, engine.device)
    y = targets.y
    evidence = likelihood.evidence(y, targets.answers)
    weights = task.row_weights(y, likelihood.class_weight)
    if data.weights is not None:
        weights = weights * data.weights[positions].to(engine.device)
    weights = weights / weights.sum()
    nlls = z.new_zeros(len(_TEMPERATURES))
    accuracy = 0.0
    chunk_rows = min(BATCH_ROWS, _CHUNK_LOGITS // len(task.classes))
    for start in range(0, len(y), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        logits = likelihood.logits(z[:, chunk], y[chunk])
        log_probs = torch.stack(
            [log_mean(likelihood.log_prob(logits / t, evidence[chunk])) for t in _TEMPERATURES]
        )
        nlls -= log_probs @ weights[chunk]
        if task.is_multiclass:
            accuracy += float(task.hits(logits.mean(0), y[chunk]).float() @ weights[chunk])
    scores = {"val_nll": float(nlls.min())}
    if task.is_multiclass:
        scores["val_accuracy"] = accuracy
    return scores


def _draws(rows: HeldOut) -> Tensor:
    """z [S, N, k] for the sample of the rows, with two draws from each member."""
    engine = rows.engine
    noise = engine.noise[: 2 * engine.plan.members]
    batches = engine.predictions(rows.data.rows.subset(rows.sample), ood=False)
    return torch.cat([batch.draws(noise) for _, batch in batches], 1)
