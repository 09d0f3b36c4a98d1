"""Scores a network on its held-out rows, after each epoch."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.held_out import HeldOut
from pyro_vbc.inference.distributions import log_mean
from pyro_vbc.inference.ensemble import is_batchable
from pyro_vbc.predictor.engine import BATCH_ROWS, Engine
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.utils.devices import to_device, without_tf32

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
    if len(held_out) == engine.plan.members > 1 and is_batchable(engine.network.encoder.body):
        z = _draws_of_all_folds(engine, held_out)
    else:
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


def _draws_of_all_folds(engine: Engine, folds: list[HeldOut]) -> Tensor:
    """The `_draws` of one fold after the other. All members run at once, each on its own rows."""
    network, rows, device = engine.network, folds[0].data.rows, engine.device
    encoder, members = network.encoder, len(folds)
    sizes = [len(fold.sample) for fold in folds]
    positions = np.stack([np.resize(fold.sample, max(sizes)) for fold in folds])
    noise = torch.cat([fold.engine.noise[:2] for fold in folds])
    chunk_rows = min(encoder.chunk_rows((rows.row_values,), device), max(1, BATCH_ROWS // members))
    chunks = []
    with without_tf32(device):
        for start in range(0, max(sizes), chunk_rows):
            x = to_device(rows.take(positions[:, start : start + chunk_rows].flatten()), device)
            features = encoder.body((x if rows.prepared else encoder.stem(x)).unflatten(0, (members, -1)))
            no_low_level = features[0, :, :0]
            batch = Prediction(network, engine.task, engine.steps, noise, 0, features, no_low_level)
            chunks.append(batch.draws())
    by_member = torch.cat(chunks, 1).unflatten(0, (members, 2))
    return torch.cat([z[:, :size] for z, size in zip(by_member, sizes, strict=True)], 1)
