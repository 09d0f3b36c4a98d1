"""Finds the first fit's rows among those of a swap, so that each of them keeps its role and its weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyro_vbc.data.examples import TRAIN_ONLY, Examples
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.labels import merge_spellings, set_unlabelled_aside
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import Split, split_rows
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.errors import InputError
from pyro_vbc.fit.screen import take_train_only_column
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.tasks import task_of
from pyro_vbc.tasks.base import Task

SplitOf = Callable[[Predictor, Tensor], Split]
"""Gives the split of a predictor's own rows, from their labels."""


@dataclass(frozen=True)
class SwapRows:
    """The labelled rows of a swap. The first fit's rows come first, and any added rows follow."""

    examples: Examples
    rows: Rows
    y: Tensor
    task: Task
    """The first fit's own task, unless the rows have new classes."""
    split: Split | None
    """The first fit's split, extended to the added rows. None if that fit's rows were not found."""
    weights: Tensor
    """[N], or empty. An added row has the mean weight."""
    has_added_rows: bool = False

    @property
    def are_unchanged(self) -> bool:
        return self.split is not None and not self.has_added_rows


def match_rows(old: Predictor, examples: Examples, split_of: SplitOf) -> SwapRows:
    """Encodes the labelled examples, and compares them with the rows that `old` was fitted on."""
    labelled = set_unlabelled_aside(take_train_only_column(examples))
    task = old.task
    if _has_new_classes(task, labelled):
        if old.record.grouped:
            raise InputError(
                "swap cannot add classes after a fit with groups, since it does not know the new rows' "
                "groups: fit anew"
            )
        labelled = merge_spellings(labelled)
        task = task_of(labelled)
    examples = _first_fit_first(old, labelled, has_new_classes=task is not old.task)
    rows, y = old.schema.encode(examples.inputs), task.encode(examples)
    num_old = old.split.num_rows or len(rows)
    num_added = len(rows) - num_old
    if num_added < 0 or (num_added and old.record.grouped) or not _starts_with(old, examples, rows, num_old):
        if examples is not labelled:
            rows, y = old.schema.encode(labelled.inputs), task.encode(labelled)
        return SwapRows(labelled, rows, y, task, None, old.sample_weight[:0])
    weights = old.sample_weight
    if not num_added:
        return SwapRows(examples, rows, y, task, split_of(old, y), weights)
    if len(weights):
        weights = nn.functional.pad(weights, (0, num_added), value=1)
    split = _extended_split(old, examples, rows, task.strata(y).numpy())
    return SwapRows(examples, rows, y, task, split, weights, has_added_rows=True)


def _has_new_classes(task: Task, labelled: Examples) -> bool:
    if not task.is_multiclass or labelled.labels is None or labelled.labels.ndim != 1:
        return False
    _, texts = distinct_texts(pd.Series(labelled.labels))
    return any(task.find(text) is None for text in texts)


def _first_fit_first(old: Predictor, labelled: Examples, has_new_classes: bool) -> Examples:
    """The rows that the first fit used, and then the added ones. Rows that it left out stay out."""
    used, positions = old.split.source, labelled.positions
    if used is None or old.split.test is not None or not np.isin(used, positions).all():
        return labelled
    if has_new_classes and old.record.pool:  # rows of the pool may have got a label since
        is_added = ~np.isin(positions, used)
        if old.split.weightless is not None:
            is_added &= ~np.isin(positions, old.split.weightless)
    else:
        is_added = positions >= old.record.source_rows
    return labelled[np.append(np.searchsorted(positions, used), np.flatnonzero(is_added))]


def _starts_with(old: Predictor, examples: Examples, rows: Rows, num_old: int) -> bool:
    """Whether the first `num_old` rows are those of the first fit, with the same labels."""
    if num_old < len(rows):
        examples, rows = examples[np.arange(num_old)], rows.subset(np.arange(num_old))
    if _has_new_classes(old.task, examples):
        return False
    return old.record.digest == old.schema.digest(rows, old.task.encode(examples))


def _extended_split(old: Predictor, examples: Examples, rows: Rows, strata: np.ndarray) -> Split:
    """The first fit's split, followed by one of the added rows, which are held out just as often."""
    split, num_old = old.split, old.split.num_rows
    has_folds = split.fold is not None
    val_share = None if has_folds else len(split.validation) / num_old
    conformal_share = len(split.conformal) / num_old
    extras = group_duplicates(examples[np.arange(num_old, len(rows))]).extras
    hashes = rows.hashes()
    repeats_old_row = np.isin(hashes[num_old:], hashes[:num_old])
    extras = extras | {TRAIN_ONLY: repeats_old_row | extras.get(TRAIN_ONLY, False)}
    added = split_rows(strata[num_old:], val_share, conformal_share, has_folds, old.config.seed, extras)
    is_in_order = np.array_equal(examples.positions, np.arange(examples.total))
    source = None if is_in_order else examples.positions
    return replace(split.followed_by(added.dealt_to(old.plan.members)), source=source)
