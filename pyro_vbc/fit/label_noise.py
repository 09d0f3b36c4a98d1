"""What a fit needs for labels that may be wrong: the raters' answers, and the true classes that it infers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.errors import InputError, warn
from pyro_vbc.fit.folds import Fold, Labelled
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.tasks.base import Task

_MOST_CONFUSIONS = 5_000_000
"""The most entries that all confusion matrices together may have."""


def raters_of(examples: Examples, task: Task, has_label_noise: bool) -> list[Any]:
    """The raters who get a confusion matrix each, in sorted order."""
    raters = {rater for answers in examples.extras.get("answers", ()) for rater, _, _ in answers}
    if raters and not has_label_noise:
        warn("each item gets its raters' commonest answer; the likelihood 'noisy' learns whom to trust")
    if not has_label_noise:
        return []
    if max(len(raters), 1) * len(task.classes) ** 2 > _MOST_CONFUSIONS:
        raise InputError(
            f"{max(len(raters), 1):,} confusion matrices of {len(task.classes):,} classes have more than "
            f"{_MOST_CONFUSIONS:,} entries, which is the limit: merge raters, or take another likelihood"
        )
    return sorted(raters, key=lambda rater: (len(as_text(rater)), as_text(rater)))


def encode_answers(examples: Examples, task: Task, raters: list[Any]) -> Tensor:
    """[N, A, 2], the rater and the class of each answer, padded with -1. It is empty for a single rater.

    An answer that is never an item's commonest is no class, and is left out.
    """
    if len(raters) < 2:
        return torch.zeros(0, dtype=torch.long)
    items = examples.extras["answers"]
    position_of = {rater: position for position, rater in enumerate(raters)}
    encoded = np.full((len(items), max(map(len, items)), 2), -1)
    for row, answers in enumerate(items):
        for column, (rater, label, _) in enumerate(answers):
            if task.find(label) is not None:
                encoded[row, column] = position_of[rater], task.index(label)
    return torch.from_numpy(encoded)


def items_of_rows(examples: Examples) -> np.ndarray:
    """For each row that was read, its position among the examples, or -1 if it is not among them."""
    items = np.full(examples.total, -1)
    items[examples.positions] = np.arange(len(examples))
    for item, answers in enumerate(examples.extras.get("answers", ())):
        items[[position for _, _, position in answers]] = item
    return items


def infer_true_classes(predictor: Predictor, folds: list[Fold], data: Labelled) -> Tensor:
    """[N], each row's likeliest true class, given its inputs and its answers.

    Where there is one, the inputs are judged by a network that did not train on the row.
    """
    posterior = torch.zeros(len(data.y), dtype=torch.long)
    held_out = np.concatenate([fold.held_out for fold in folds])
    others = np.setdiff1d(np.arange(len(data.y)), held_out)
    for engine, positions in [*((fold.engine, fold.held_out) for fold in folds), (predictor, others)]:
        for where, batch in data.predicted_by(engine, positions):
            posterior[positions[where]] = (batch.probs.log() + batch.evidence).argmax(1).cpu()
    return posterior
