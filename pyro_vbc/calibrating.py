"""Scores the validation rows during training, and fits the post-hoc steps after it."""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_vbc.classifier import BATCH_ROWS, Classifier
from pyro_vbc.data.rows import Rows, spaced
from pyro_vbc.distributions import log_mean
from pyro_vbc.errors import warn
from pyro_vbc.interfaces import Guide
from pyro_vbc.members import Members
from pyro_vbc.prediction import Prediction

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""The number of training rows that the guide and the steps observe."""
_FOLD_ROWS = 20_000
"""The number of out-of-fold rows, over all members, that validate and calibrate."""
_FOLD_VALUES = 1 << 22
"""With hundreds of classes there are fewer of them, though never under 3,000."""
_TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)


def validators_of(classifier: Classifier) -> list[Classifier]:
    """Who predicts the validation rows: each member its own fold, or else the whole classifier.

    They share its weights, and so follow its training.
    """
    if "fold" not in classifier.split:
        return [classifier]
    members = [classifier.member(index) for index in range(classifier.plan.members)]
    most = min(_FOLD_ROWS, max(3000, _FOLD_VALUES // len(classifier.task.classes)))
    for own in members:
        own.split["validation"] = spaced(own.split["validation"], -(-most // len(members)))
    return [own for own in members if len(own.split["validation"])]


@torch.no_grad()
def validation_scores(validators: list[Classifier], rows: Rows, y: Tensor) -> dict[str, float]:
    """Each epoch's figures. The NLL is at the best of a few temperatures, since one is fitted later."""
    task, likelihood, parts = validators[0].task, validators[0].network.likelihood, []
    for own in validators:
        held_out, noise = own.split["validation"], own.noise[: 2 * own.plan.members]
        for _, prediction in own.predictions(rows.subset(held_out), y=y[held_out]) if len(held_out) else ():
            parts.append((prediction.draws(noise), prediction.labels))
    if not parts:
        return {}
    z, y = torch.cat([z for z, _ in parts], 1), torch.cat([labels for _, labels in parts])
    weights = task.row_weights(y, likelihood.class_weight)
    weights, nlls, right = weights / weights.sum(), z.new_zeros(len(_TEMPERATURES)), 0.0
    for start in range(0, len(y), BATCH_ROWS):
        some = slice(start, start + BATCH_ROWS)
        logits = likelihood.logits(z[:, some], y[some])
        each = torch.stack([log_mean(likelihood.log_prob(logits / t, y[some])) for t in _TEMPERATURES])
        nlls -= each @ weights[some]
        if "accuracy" in task.headline:
            right += float(task.hits(logits.mean(0), y[some]).float() @ weights[some])
    return {"val_nll": float(nlls.min())} | ({"val_accuracy": right} if "accuracy" in task.headline else {})


@torch.no_grad()
def calibrate(classifier: Classifier, rows: Rows, y: Tensor) -> Classifier:
    """Fits the classifier's post-hoc steps, and returns it."""
    config = classifier.config
    reference = max(_REFERENCE_ROWS, 10 * (int(classifier.task.strata(y).max()) + 1))

    def encoded(own: Classifier, part: str, most: int = len(y)) -> list[Prediction]:
        chosen = spaced(own.split[part], most)
        return [own.encoded(rows.subset(chosen), y[chosen])] if len(chosen) else []

    validators = validators_of(classifier)
    train = [encoded(own, "train", reference)[0] for own in dict.fromkeys([*validators, classifier])]
    for own in train:
        _observe(own)
    validation = [prediction for own in validators for prediction in encoded(own, "validation")]
    if config.calibrate and (available := sum(map(len, validation))) < FEW_ROWS:
        warn(
            f"only {available} validation rows: too few to calibrate well, so use the probabilities with care"
        )
    if not validation:  # training rows must stand in, and they say nothing about the temperature
        validation, config = train[-1:], replace(config, calibrate=False)
    out_of_fold = "fold" in classifier.split and config.conformal_size is None
    conformal = validation if out_of_fold else encoded(classifier, "conformal")
    for name, step in classifier.steps.items():
        for own in train:
            own.steps[name].observe(own, config)  # type: ignore[operator]
        classifier.record |= step.fit(validation, config) or {}
        step.conform(conformal, config)
        if not step.outputs:  # it has changed the network, so what was computed before is stale
            for prediction in (*train, *validation, *conformal):
                prediction.forget()
    return classifier.eval()


def _observe(train: Prediction) -> None:
    q, features = train.network.q, train.features
    pairs = zip(q, features, strict=True) if isinstance(q, Members) else [(q, features.squeeze(0))]
    for guide, own in pairs:
        if isinstance(guide, Guide):
            guide.observe(own, train.labels)
