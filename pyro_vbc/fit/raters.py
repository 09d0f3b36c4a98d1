"""Numbers the raters of a fit, and encodes their answers."""

from typing import Any

import torch

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.targets import Answers
from pyro_vbc.errors import InputError, warn
from pyro_vbc.tasks.base import Task

_MOST_CONFUSIONS = 5_000_000
"""The most entries that all confusion matrices together may have."""


def raters_of(examples: Examples, task: Task, has_label_noise: bool) -> list[Any]:
    """The raters who get a confusion matrix each, in sorted order."""
    items = examples.metadata.answers
    raters = set() if items is None else {rater for answers in items for rater, _, _ in answers}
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


def encode_answers(examples: Examples, task: Task, raters: list[Any]) -> Answers | None:
    """The answers of all items. A single rater's answers are the labels themselves."""
    items = examples.metadata.answers
    if items is None or len(raters) < 2:
        return None
    position_of = {rater: position for position, rater in enumerate(raters)}
    return Answers(
        starts=torch.tensor([0, *map(len, items)]).cumsum(0),
        raters=torch.tensor([position_of[rater] for answers in items for rater, _, _ in answers]),
        classes=torch.tensor([task.index(label) for answers in items for _, label, _ in answers]),
    )
