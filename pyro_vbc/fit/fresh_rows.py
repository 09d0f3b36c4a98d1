"""Keeps the rows that a model was trained on out of whatever measures or calibrates it."""

from collections.abc import Sequence

import numpy as np

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.schema import Missing, Schema
from pyro_vbc.errors import InputError, warn
from pyro_vbc.predictor.predictor import Predictor

LEAST_ROWS = 30
"""If rows are left out and fewer than this remain, what remains is no fair sample."""


def fresh_rows(predictors: Sequence[Predictor], examples: Examples) -> Examples:
    """The labelled examples, without those that any of the classifiers was fitted on."""
    examples = drop_unlabelled(examples)
    is_old = np.any([_was_fitted_on(predictor, examples) for predictor in predictors], 0)
    return _without(examples, is_old, "rows that the model was trained on")


def without_test_rows(schema: Schema, calibration: Examples, test: Examples) -> Examples:
    """Drops the run's test rows from the calibration rows.

    If the two shared rows, the guarantees would seem to hold on the test rows whether or not they do.
    """
    tested = schema.remembered_hashes(schema.encode(test.inputs, Missing()), test.extras)
    is_tested = schema.recognises(schema.encode(calibration.inputs, Missing()), tested)
    return _without(calibration, is_tested, "among the test rows")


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


def _was_fitted_on(predictor: Predictor, examples: Examples) -> np.ndarray:
    """[N] booleans that mark the examples that were among the predictor's rows."""
    schema = predictor.schema
    rows = schema.encode(examples.inputs, Missing())
    if len(predictor.row_hashes):
        return schema.recognises(rows, predictor.row_hashes.cpu().numpy())
    # Without hashes, only the whole training set in its own order can be recognised.
    is_same_set = schema.digest(rows, predictor.task.encode(examples)) == predictor.record.digest
    return np.full(len(rows), is_same_set)
