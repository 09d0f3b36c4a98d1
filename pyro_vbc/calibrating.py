"""Scores the validation rows during training, and fits the post-hoc steps after it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis.cell_limits import NO_FAULT
from pyro_vbc.classifier import BATCH_ROWS, Classifier
from pyro_vbc.config import Config
from pyro_vbc.data.perturbations import perturbed
from pyro_vbc.data.rows import Rows, spaced
from pyro_vbc.devices import seeded
from pyro_vbc.distributions import log_mean
from pyro_vbc.errors import warn
from pyro_vbc.interfaces import Guide
from pyro_vbc.members import Members
from pyro_vbc.prediction import Prediction

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""The number of training rows that the guide and the steps observe."""
_FOLD_ROWS = 20_000
"""The number of out-of-fold rows, over all members, that validate. All of them are conformal rows."""
_FOLD_VALUES = 1 << 22
"""With hundreds of classes there are fewer of them, though never under 3,000."""
_SHIFTED_ROWS, _SHIFTED_VALUES = 3000, 1 << 24
"""At most this many validation rows are perturbed, and fewer of large ones."""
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
        own.split["held_out"] = own.split["validation"]
        own.split["validation"] = spaced(own.split["validation"], -(-most // len(members)))
    return [own for own in members if len(own.split["validation"])]


@torch.no_grad()
def validation_scores(validators: list[Classifier], rows: Rows, y: Tensor) -> dict[str, float]:
    """Each epoch's figures. The NLL is at the best of a few temperatures, since one is fitted later."""
    task, likelihood, parts = validators[0].task, validators[0].network.likelihood, []
    for own in validators:
        noise = own.noise[: 2 * own.plan.members]
        parts += [
            (p.draws(noise), p.labels, p.weights) for _, p in _labelled(own, own.split["validation"], rows, y)
        ]
    if not parts:
        return {}
    draws, labels, each_weights = zip(*parts, strict=True)
    z, y, weights = torch.cat(draws, 1), torch.cat(labels), torch.cat(each_weights)
    weights, nlls, right = weights / weights.sum(), z.new_zeros(len(_TEMPERATURES)), 0.0
    size = min(BATCH_ROWS, _FOLD_VALUES // len(task.classes))
    for start in range(0, len(y), size):
        some = slice(start, start + size)
        logits = likelihood.logits(z[:, some], y[some])
        each = torch.stack([log_mean(likelihood.log_prob(logits / t, y[some])) for t in _TEMPERATURES])
        nlls -= each @ weights[some]
        if "accuracy" in task.headline:
            right += float(task.hits(logits.mean(0), y[some]).float() @ weights[some])
    return {"val_nll": float(nlls.min())} | ({"val_accuracy": right} if "accuracy" in task.headline else {})


@torch.no_grad()
def calibrate(
    classifier: Classifier,
    rows: Rows,
    y: Tensor,
    conformal: tuple[Rows, Tensor, Tensor] | None = None,
    as_rows: Callable[[Rows], Rows] = lambda rows: rows,
) -> Classifier:
    """Fits the classifier's post-hoc steps, and returns it.

    `conformal` are rows from outside the split, their labels, and which of them are independent.
    `as_rows` turns rows as the schema encodes them into what the classifier's encoder takes.
    """
    config, split = classifier.config, classifier.split
    reference = max(_REFERENCE_ROWS, 10 * (int(classifier.task.strata(y).max()) + 1))

    def encoded(own: Classifier, part: str, most: int = len(y)) -> list[Prediction]:
        chosen = spaced(own.split[part], most)
        return [own.encoded(rows.subset(chosen), **_per_row(own, chosen, y))] if len(chosen) else []

    validators = validators_of(classifier)
    if "fold" in split:
        _detach_folds(classifier, validators)
    train = [encoded(own, "train", reference)[0] for own in dict.fromkeys([*validators, classifier])]
    for prediction in train:
        _observe(prediction)
    validation = [prediction for own in validators for prediction in encoded(own, "validation")]
    if config.calibrate and "fold" in split:
        for own, fold in zip(validators, validation, strict=True):
            fold.ensemble = classifier.encoded(rows.subset(own.split["validation"]))
            fold.member_index = int(split["fold"][split["train"] == own.split["validation"][0]][0])
    if config.calibrate and classifier.network.distance_guides:
        with seeded(config.seed, classifier.device):
            for own, fold in zip(validators, validation, strict=False):
                changed, chosen = _perturbed(own, rows.source or rows, len(validators))
                fold.shifted = own.encoded(as_rows(changed), y[chosen])
    if config.calibrate and (available := sum(map(len, validation))) < FEW_ROWS:
        warn(
            f"only {available} validation rows: too few to calibrate well, so use the probabilities with care"
        )
    if not validation:  # training rows must stand in, and they say nothing about the temperature
        validation, config = train[-1:], replace(config, calibrate=False)
    fit_steps(classifier, train, validation, config)
    del train, validation

    classifier.label_quality = torch.full((len(y),), torch.nan, device=classifier.device)
    held_out = (p for own in validators for p in _rated(classifier, own, _held_out(own, y), rows, y))
    has_own_rows = conformal is not None or config.conformal_size is not None or len(split["conformal"])
    if "fold" in split and not has_own_rows:
        return conform(classifier, held_out)
    for _ in held_out:  # here they only rate their labels
        pass
    if conformal is None:
        return conform(classifier, _rated(classifier, classifier, split["conformal"], rows, y))
    return conform_on(classifier, *conformal)


def fit_steps(
    classifier: Classifier, train: list[Prediction], validation: list[Prediction], config: Config
) -> None:
    """`train` has each fold's training rows and then the whole classifier's, or nothing."""
    folds = train[:-1]
    for name, step in classifier.steps.items():
        for fold in folds:
            fold.steps[name].observe(fold, config)  # type: ignore[operator]
        if step.joins_folds and len(folds) == classifier.plan.members:
            step.take_from_folds([fold.steps[name] for fold in folds])
        elif train:
            step.observe(train[-1], config)
        classifier.record |= step.fit(validation, config) or {}
        if not step.outputs:  # it may have changed the network, so what was computed before is stale
            for prediction in (*train, *validation):
                prediction.forget()


def conform_on(classifier: Classifier, rows: Rows, y: Tensor, leads: Tensor) -> Classifier:
    """`conform` on encoded rows from outside the split. `leads` marks one row of each group."""
    batches = classifier.predictions(rows, y=y, leads=leads, odd_cells=_odd_cells(classifier, rows))
    return conform(classifier, (prediction for _, prediction in batches))


def _odd_cells(classifier: Classifier, rows: Rows) -> Tensor:
    return torch.from_numpy(classifier.cell_limits.faults(rows) != NO_FAULT)


def conform(classifier: Classifier, batches: Iterable[Prediction]) -> Classifier:
    """Sets the steps' levels from the conformal rows, of which only their few scores stay in memory."""
    steps = classifier.steps.values()
    kept = [[step.keeps(batch) for step in steps] for batch in batches]
    for number, step in enumerate(steps):
        for name in kept[0][number] if kept else ():
            setattr(step, name, torch.cat([batch[number][name] for batch in kept]))
        step.conform(classifier.task, classifier.config)
    return classifier.eval()


def _detach_folds(classifier: Classifier, folds: list[Classifier]) -> None:
    """Gives the folds their own copies of what is fitted after training.

    Each observes its own training rows. All share one temperature and spread, which are not the ensemble's.
    """
    likelihood = copy.deepcopy(classifier.network.likelihood)
    spread = classifier.network.spread.clone()
    for fold in folds:
        fold.steps = copy.deepcopy(fold.steps)
        fold.network.stretch = fold.network.stretch.for_fold()
        fold.network.likelihood = likelihood
        fold.network.spread = spread


def _perturbed(own: Classifier, rows: Rows, folds: int) -> tuple[Rows, np.ndarray]:
    """Changed copies of some of its validation rows, and the positions of those rows."""
    most = max(16, min(_SHIFTED_ROWS, _SHIFTED_VALUES // rows.row_values) // folds)
    chosen = spaced(own.split["validation"], most)
    return perturbed(rows.subset(chosen), own.schema), chosen


def _held_out(own: Classifier, y: Tensor) -> np.ndarray:
    """Its validation rows, all of them. It cannot judge those of a class that it never trained on."""
    chosen, strata = own.split.get("held_out", own.split["validation"]), own.task.strata(y).numpy()
    return chosen[np.isin(strata[chosen], strata[own.split["train"]])]


def _per_row(own: Classifier, chosen: np.ndarray, y: Tensor) -> dict[str, Tensor]:
    return {"y": y[chosen]} | ({"sample_weight": own.sample_weight[chosen]} if len(own.sample_weight) else {})


def _labelled(
    own: Classifier, chosen: np.ndarray, rows: Rows, y: Tensor, **more: Tensor
) -> Iterable[tuple[slice, Prediction]]:
    return own.predictions(rows.subset(chosen), **_per_row(own, chosen, y), **more) if len(chosen) else ()


def _rated(
    classifier: Classifier, own: Classifier, chosen: np.ndarray, rows: Rows, y: Tensor
) -> Iterator[Prediction]:
    """`own`'s predictions for rows that it did not train on. Each also gives its labels their quality."""
    leads = torch.from_numpy(np.isin(chosen, classifier.split.get("leads", chosen)))
    odd_cells = _odd_cells(classifier, (rows.source or rows).subset(chosen))
    for where, prediction in _labelled(own, chosen, rows, y, leads=leads, odd_cells=odd_cells):
        classifier.label_quality[chosen[where]] = 1 - own.task.doubt(
            prediction.probs, prediction.labels
        ).amax(1)
        yield prediction


def _observe(train: Prediction) -> None:
    q, features = train.network.q, train.features
    pairs = zip(q, features, strict=True) if isinstance(q, Members) else [(q, features.squeeze(0))]
    for guide, own in pairs:
        if isinstance(guide, Guide):
            guide.observe(own, train.labels)
