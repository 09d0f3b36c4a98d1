"""Scores the validation rows during training, and fits the post-hoc steps after it."""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_vbc.classifier import Classifier
from pyro_vbc.data.rows import Rows, spaced
from pyro_vbc.distributions import log_mean
from pyro_vbc.errors import warn
from pyro_vbc.interfaces import Guide
from pyro_vbc.prediction import Prediction

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""The number of training rows that the guide and the steps observe."""
_TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)


@torch.no_grad()
def validation_scores(folds: list[Classifier], rows: Rows, y: Tensor) -> dict[str, float]:
    """Each epoch's figures. The NLL is at the best of a few temperatures, since one is fitted later."""
    totals, right, count, task = torch.zeros(len(_TEMPERATURES)), 0.0, 0.0, folds[0].task
    for fold in folds:
        likelihood, held_out = fold.network.likelihood, fold.split["validation"]
        for _, prediction in fold.predictions(rows.subset(held_out), y=y[held_out]) if len(held_out) else ():
            labels = prediction.labels
            logits = likelihood.logits(prediction.draws(fold.noise[:2]), labels)
            weights = task.row_weights(labels, likelihood.class_weight)
            totals -= torch.stack(
                [log_mean(likelihood.log_prob(logits / t, labels)) @ weights for t in _TEMPERATURES]
            ).cpu()
            count += float(weights.sum())
            if "accuracy" in task.headline:
                right += float(task.hits(logits.mean(0), labels).float() @ weights)
    if not count:
        return {}
    return {"val_nll": float(totals.min()) / count} | (
        {"val_accuracy": right / count} if "accuracy" in task.headline else {}
    )


@torch.no_grad()
def calibrate(folds: list[Classifier], rows: Rows, y: Tensor) -> Classifier:
    """Fits the steps of the first classifier, on the validation rows of all, and returns it."""
    classifier, config = folds[0], folds[0].config
    most = max(_REFERENCE_ROWS, 10 * (int(classifier.task.strata(y).max()) + 1))

    def encoded(fold: Classifier, part: str, most: int = len(y)) -> list[Prediction]:
        chosen = spaced(fold.split[part], most)
        return [fold.encoded(rows.subset(chosen), y[chosen])] if len(chosen) else []

    train = [encoded(fold, "train", most)[0] for fold in folds]
    for own in train:
        if isinstance(own.network.q, Guide):
            own.network.q.observe(own.features[0], own.labels)
    validation = [prediction for fold in folds for prediction in encoded(fold, "validation")]
    if config.calibrate and (available := sum(map(len, validation))) < FEW_ROWS:
        warn(f"only {available} validation rows: too few to calibrate well, so use probabilities with care")
    if not validation:  # training rows must stand in, and they say nothing about the temperature
        validation, config = train[:1], replace(config, calibrate=False)
    conformal = encoded(classifier, "conformal")
    for name, step in classifier.steps.items():
        for own in train:
            own.steps[name].observe(own, config)  # type: ignore[operator]
        classifier.record |= step.fit(validation, config) or {}
        if name == "temperature":
            for fold in folds:
                fold.network.likelihood.temperature.copy_(validation[0].network.likelihood.temperature)
        step.conform(conformal, config)
    return classifier.eval()
