"""Screens rows from outside a fit, so that only those that may measure or calibrate the model remain."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.groups import group_duplicates, random_row_per_unit
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.raters import collect_answers
from pyro_vbc.data.readers.metadata import take_train_only_column
from pyro_vbc.data.schema import Missing, Schema
from pyro_vbc.data.selection import mark_random_sample
from pyro_vbc.data.splits import Split
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import DataWarning, InputError, warn
from pyro_vbc.predictor.record import TrainingRecord
from pyro_vbc.predictor.row_summary import RowSummary
from pyro_vbc.tasks.base import Task

LEAST_ROWS = 30
"""If rows are left out and fewer than this remain, what remains is no fair sample."""


class Fit(Protocol):
    """A predictor, or a fit that is prepared and not yet trained."""

    @property
    def task(self) -> Task: ...
    @property
    def summary(self) -> RowSummary: ...
    @property
    def record(self) -> TrainingRecord: ...


def fresh_rows(fits: Sequence[Fit], examples: Examples) -> Examples:
    """The labelled random rows that none of the fits has seen, with one row for each item."""
    examples = drop_unlabelled(take_train_only_column(examples))
    examples = _random_rows(collect_items(fits[0].summary.schema, examples))
    is_old = np.any([_was_fitted_on(fit, examples) for fit in fits], 0)
    return _without(examples, is_old, "rows that the model was trained on")


def collect_items(schema: Schema, examples: Examples) -> Examples:
    """Merges the answers of each item, whatever further columns the rows have than the training rows had."""
    if not isinstance(schema, TableSchema) or not isinstance(examples.inputs, Table) or not schema.named:
        return collect_answers(examples)
    # A group tells items with equal inputs apart. Without one, only an ID column can.
    columns = schema.columns if examples.metadata.group is None else schema.used
    return collect_answers(examples, [column.name for column in columns])


def without_test_rows(schema: Schema, calibration: Examples, test: Examples) -> Examples:
    """Drops the run's test rows from the calibration rows.

    If the two shared rows, the guarantees would seem to hold on the test rows whether or not they do.
    """
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        metadata = group_duplicates(test, min_units=1).metadata
    rows = schema.encode(test.inputs, Missing())
    tested = schema.remembered_hashes(rows, metadata, rows.hashes())
    is_tested = schema.recognises(schema.encode(calibration.inputs, Missing()), tested)
    return _without(calibration, is_tested, "among the test rows")


def conformal_set(examples: Examples, schema: Schema, task: Task, had_groups: bool) -> TrainingSet:
    """Encodes fresh rows, which are all conformal rows. `had_groups` says whether training had groups."""
    if had_groups and examples.metadata.group is None:
        warn(
            f"the training rows came in groups and {examples.name} names none: "
            "the error bound takes its rows to be independent"
        )
    rows = schema.encode(examples.inputs, check_first=True)
    rows = replace(rows, subgroups=schema.subgroups_of(rows))
    units = group_duplicates(examples, min_units=1).metadata.units(len(rows))
    representatives = random_row_per_unit(units, np.random.default_rng(0))
    split = Split(conformal=np.arange(len(rows)), representatives=representatives)
    return TrainingSet(rows, task.encode(examples), split, units)


def _random_rows(examples: Examples) -> Examples:
    random_rows = mark_random_sample(examples).metadata.random_rows(len(examples))
    if len(random_rows) == len(examples):
        return examples
    counted = f"{len(examples) - len(random_rows):,} of the {len(examples):,} rows of {examples.name}"
    if not len(random_rows):
        raise InputError(f"{counted} are marked train_only: give rows that were drawn at random")
    warn(f"{counted} are marked train_only, and are left out")
    return examples[random_rows]


def _without(examples: Examples, is_used: np.ndarray, description: str) -> Examples:
    """Drops the examples that `is_used` [N] marks, and warns. Raises if too few would remain."""
    used = int(is_used.sum())
    total = len(examples)
    if not used:
        return examples
    counted = f"{used:,} of the {total:,} rows of {examples.name} are {description}"
    if total - used < min(LEAST_ROWS, total / 2):
        raise InputError(f"{counted}, and too few others remain: give rows that the run has never seen")
    warn(f"{counted}, and are left out")
    return examples[np.flatnonzero(~is_used)]


def _was_fitted_on(fit: Fit, examples: Examples) -> np.ndarray:
    """[N] booleans that mark the examples that were among the fit's rows."""
    schema, hashes = fit.summary.schema, fit.summary.hashes
    rows = schema.encode(examples.inputs, Missing())
    if len(hashes):
        return schema.recognises(rows, hashes.cpu().numpy())
    # Without hashes, only the whole training set in its own order can be recognised.
    is_same_set = schema.digest(rows, fit.task.encode(examples)) == fit.record.digest
    return np.full(len(rows), is_same_set)
