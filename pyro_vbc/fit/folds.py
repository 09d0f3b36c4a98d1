"""Pairs held-out rows with the network that never trained on them: one member, or the whole predictor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.inference.distributions import log_mean
from pyro_vbc.predictor.engine import BATCH_ROWS, Engine
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import to_device, without_tf32

_MOST_ROWS = 20_000
"""The number of out-of-fold rows, over all members, that validate."""
_MOST_VALUES = 1 << 22
"""Fewer rows validate if they would have more logits than this, though never under 3,000."""
_HELD_OUT_LOGITS = 1 << 26
"""Folds that set no guarantee take fewer draws if their rows would otherwise have more logits than this."""
_FEWEST_DRAWS = 8
_TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)


@dataclass(frozen=True)
class Labelled:
    """All rows of a fit, with their labels and any weights."""

    rows: Rows
    y: Tensor
    weights: Tensor
    """[N], or empty if all rows count alike."""
    answers: Tensor
    """[N, A, 2], the raters' answers, or empty."""

    def encoded_by(self, engine: Engine, positions: np.ndarray) -> Prediction:
        """One labelled prediction for these rows."""
        return engine.encoded(self.rows.subset(positions), **self._per_row(positions))

    def predicted_by(
        self, engine: Engine, positions: np.ndarray, **per_row: Tensor
    ) -> Iterator[tuple[slice, Prediction]]:
        """Labelled predictions for these rows, a batch at a time."""
        if len(positions):
            yield from engine.predictions(self.rows.subset(positions), **self._per_row(positions), **per_row)

    def _per_row(self, positions: np.ndarray) -> dict[str, Any]:
        weights = self.weights[positions] if len(self.weights) else None
        answers = self.answers[positions] if len(self.answers) else None
        return {"y": self.y[positions], "sample_weight": weights, "answers": answers}


@dataclass(frozen=True)
class Fold:
    """A network, the rows that it trained on, and rows that it did not."""

    engine: Engine
    train: np.ndarray
    held_out: np.ndarray
    validation: np.ndarray
    """As many of the held-out rows as validation needs."""
    member_index: int = 0


def folds_of(predictor: Predictor) -> list[Fold]:
    """A fold for each member that has one, or else one for the whole predictor."""
    split, members = predictor.split, predictor.plan.members
    if split.fold is None:
        return [Fold(predictor, split.train, split.validation, split.validation)]
    max_rows = min(_MOST_ROWS, max(3000, _MOST_VALUES // len(predictor.task.classes)))
    folds = []
    for index in range(members):
        rows = split.of_member(index)
        if len(rows.validation):
            validation = subsample_evenly(rows.validation, math.ceil(max_rows / members))
            engine = predictor.member(index)
            engine.noise = _noise_of_fold(predictor, index)
            folds.append(Fold(engine, rows.train, rows.validation, validation, index))
    return folds


def _noise_of_fold(predictor: Predictor, index: int) -> Tensor:
    """[S, k]. Each draw through a long chain of labels is costly, so its folds may take fewer."""
    affordable = _HELD_OUT_LOGITS // (len(predictor.split.train) * len(predictor.task.classes))
    draws = max(_FEWEST_DRAWS, affordable // 2 * 2)
    if predictor.task.folds_can_conform or draws >= len(predictor.noise):
        return predictor.noise
    return predictor.noise.roll(-draws * index, 0)[:draws]


@torch.no_grad()
def validation_scores(predictor: Predictor, folds: list[Fold], data: Labelled) -> dict[str, float]:
    """The validation NLL after an epoch, and the accuracy if each row has one class.

    The NLL is taken at the best of a few temperatures, since a temperature is fitted later.
    """
    task = predictor.task
    likelihood = predictor.network.likelihood
    positions = np.concatenate([fold.validation for fold in folds])
    if not len(positions):
        return {}
    runs_together = data.rows.prepared and len(folds) == predictor.plan.members > 1
    z = _draws_together(predictor, folds, data.rows) if runs_together else _draws_in_turn(folds, data.rows)
    y = data.y[positions].to(z.device)
    weights = task.row_weights(y, likelihood.class_weight)
    if len(data.weights):
        weights = weights * data.weights[positions]
    evidence = likelihood.evidence(y, data.answers[positions] if len(data.answers) else None)
    weights = weights / weights.sum()
    nlls = z.new_zeros(len(_TEMPERATURES))
    accuracy = 0.0
    chunk_rows = min(BATCH_ROWS, _MOST_VALUES // len(task.classes))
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


def _draws_in_turn(folds: list[Fold], rows: Rows) -> Tensor:
    """z [S, N, k] for the folds' validation rows in order, with two draws from each of a fold's members."""
    draws = []
    for fold in folds:
        noise = fold.engine.noise[: 2 * fold.engine.plan.members]
        batches = fold.engine.predictions(rows.subset(fold.validation), ood=False)
        draws += [batch.draws(noise) for _, batch in batches]
    return torch.cat(draws, 1)


def _draws_together(predictor: Predictor, folds: list[Fold], rows: Rows) -> Tensor:
    """As `_draws_in_turn`, in one pass. Each member gets its own prepared rows, as in training."""
    network, device = predictor.network, predictor.device
    sizes = [len(fold.validation) for fold in folds]
    padded = np.stack([np.resize(fold.validation, max(sizes)) for fold in folds])
    noise = torch.cat([fold.engine.noise[:2] for fold in folds])
    chunk_rows = network.encoder.chunk_rows((rows.row_values,), device)
    draws = []
    for start in range(0, max(sizes), chunk_rows):
        batch = to_device(rows.take(padded[:, start : start + chunk_rows].ravel()), device)
        with without_tf32(device):
            features = network.encoder.body(batch.unflatten(0, (len(folds), -1)))
        no_low_level = features[0, :, :0]
        prediction = Prediction(
            network, predictor.task, None, noise, predictor.config.seed, features, no_low_level
        )
        draws.append(prediction.draws())
    by_member = torch.cat(draws, 1).unflatten(0, (len(folds), -1))
    return torch.cat([z[:, :size] for z, size in zip(by_member, sizes, strict=True)], 1)
