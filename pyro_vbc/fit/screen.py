"""The first stage of a fit: settles which rows take part, and which of them belong together."""

from dataclasses import replace

import numpy as np

from pyro_vbc.data.examples import TRAIN_ONLY, Examples, Table
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.labels import merge_spellings, set_unlabelled_aside
from pyro_vbc.data.raters import collect_answers
from pyro_vbc.data.readers.extras import from_column
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.settings.config import Config


def screen(examples: Examples, config: Config) -> Examples:
    """The rows that have a label and a weight, with the stated column types and with duplicates linked.

    Rows without a label become a pool.
    Several raters' answers for one item become one row.
    Every split, of the test rows too, is made of screened rows.
    """
    examples = set_unlabelled_aside(take_train_only_column(examples))
    examples = replace(examples, extras=examples.extras | {"labelled_position": np.arange(len(examples))})
    examples = _drop_zero_weight(examples)
    examples = apply_column_overrides(examples, config)
    examples = merge_spellings(examples)
    examples = collect_answers(examples)
    return group_duplicates(examples)


def _drop_zero_weight(examples: Examples) -> Examples:
    """A row of weight 0 is as if it were not there."""
    weights = examples.extras.get("weight")
    if weights is None or weights.all():
        return examples
    return replace(examples[np.flatnonzero(weights)], weightless=examples.positions[weights == 0])


def take_train_only_column(examples: Examples) -> Examples:
    """The column that `suggest` adds says which rows must not calibrate. It is never an input."""
    table = examples.inputs
    if not isinstance(table, Table) or TRAIN_ONLY not in table.frame:
        return examples
    marks = from_column(TRAIN_ONLY, table, TRAIN_ONLY)
    inputs = replace(table, frame=table.frame.drop(columns=TRAIN_ONLY))
    return replace(examples, inputs=inputs, extras={TRAIN_ONLY: marks} | examples.extras)
