"""Finds the first fit's rows among those of a swap, so that each of them keeps its role and its weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.splits import Split, extended
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.errors import InputError
from pyro_vbc.fit.screen import screen
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.tasks import task_of
from pyro_vbc.tasks.base import Task

SplitOf = Callable[[Predictor, Tensor], Split]
"""Gives the split of a predictor's own rows, from their labels."""


@dataclass(frozen=True)
class SwapRows:
    """The screened rows of a swap. The first fit's rows come first, and any added rows follow."""

    examples: Examples
    encoded: Rows
    task: Task
    """The first fit's own task, unless the rows have new classes."""
    split: Split | None
    """The first fit's split, extended to the added rows. None if that fit's rows were not found."""
    has_added_rows: bool = False


def match_rows(old: Predictor, examples: Examples, split_of: SplitOf) -> SwapRows:
    """Screens and encodes the examples, and compares them with the rows that `old` was fitted on."""
    if len(old.labels.items) and examples.metadata.rater is None:
        raise InputError("this classifier learnt from several raters: pass raters= to swap too")
    has_new_classes = _has_new_classes(old.task, examples)
    examples = screen(
        replace(examples, classes_are_stated=not has_new_classes), Config(classes=old.config.classes)
    )
    task = task_of(examples) if has_new_classes else old.task
    num_old = old.split.num_rows or len(examples)
    ordered = _first_fit_first(old, examples, num_old)
    has_other_rows = ordered is None or len(ordered) > num_old
    if has_other_rows and old.record.grouped and examples.metadata.group is None:
        raise InputError(
            "this classifier was fitted with groups, and these are not just its own rows: "
            "pass groups= to swap too, so that no group is split"
        )
    if ordered is None:
        return SwapRows(examples, old.schema.encode(examples.inputs), task, None)

    y = task.encode(ordered)
    split = split_of(old, y)
    if has_other_rows:
        split = extended(split, task.strata(y).numpy(), ordered.metadata, old.plan.members, old.config.seed)
        is_in_order = np.array_equal(ordered.positions, np.arange(ordered.total))
        split = replace(split, source=None if is_in_order else ordered.positions)
    weights = old.labels.weights.cpu().numpy()
    if len(weights):  # an added row has the mean weight
        ordered = ordered.with_metadata(weight=np.append(weights, np.ones(len(ordered) - num_old)))
    return SwapRows(ordered, old.schema.encode(ordered.inputs), task, split, has_other_rows)


def _has_new_classes(task: Task, examples: Examples) -> bool:
    if not task.is_multiclass or examples.labels is None or examples.labels.ndim != 1:
        return False
    _, texts = distinct_texts(pd.Series(examples.labels[~lacks_label(examples)]))
    return any(task.find(text) is None for text in texts)


def _first_fit_first(old: Predictor, examples: Examples, num_old: int) -> Examples | None:
    """The first fit's rows and then all others, or None if that fit's rows are not among the examples.

    They may stand where they stood in that fit's data, or else at the start. Rows of weight 0 stay out.
    """
    used, positions = old.split.source, examples.positions
    candidates = [examples]
    if used is None:
        used = np.arange(num_old)
    if np.isin(used, positions).all():
        left_out = used if old.split.weightless is None else np.append(used, old.split.weightless)
        added = np.flatnonzero(~np.isin(positions, left_out))
        candidates.insert(0, examples[np.append(np.searchsorted(positions, used), added)])
    return next((rows for rows in candidates if _starts_with_first_fit(old, rows, num_old)), None)


def _starts_with_first_fit(old: Predictor, examples: Examples, num_old: int) -> bool:
    """Whether the first `num_old` rows are those of the first fit, with the same labels."""
    if len(examples) < num_old:
        return False
    first = examples[np.arange(num_old)]
    if _has_new_classes(old.task, first):
        return False
    rows = old.schema.encode(first.inputs, Missing())
    return old.record.digest == old.schema.digest(rows, old.task.encode(first))
