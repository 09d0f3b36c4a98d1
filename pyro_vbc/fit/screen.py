"""The first stage of a fit: settles which rows take part, and which of them belong together."""

from dataclasses import replace

import numpy as np

from pyro_vbc.data.declared import with_declared_classes
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.labels import merge_spellings, set_unlabelled_aside
from pyro_vbc.data.raters import collect_training_answers
from pyro_vbc.data.readers.metadata import take_train_only_column
from pyro_vbc.data.selection import mark_random_sample
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.settings.config import Config


def screen(examples: Examples, config: Config) -> Examples:
    """The rows that have a label and a weight, with the stated column types and with duplicates linked.

    Rows without a label become a pool.
    Several raters' answers for one item become one row.
    Every split, of the test rows too, is made of screened rows. Screening them again changes nothing.
    """
    if examples.is_screened:
        return apply_column_overrides(examples, config)
    examples = with_declared_classes(examples, config.classes)
    examples = _note_zero_weights(take_train_only_column(examples))
    examples = set_unlabelled_aside(examples)
    examples = examples.with_metadata(labelled_position=np.arange(len(examples)))
    examples = _drop_zero_weights(examples)
    examples = apply_column_overrides(examples, config)
    examples = merge_spellings(examples)
    examples = collect_training_answers(examples)
    return group_duplicates(mark_random_sample(examples))


def _note_zero_weights(examples: Examples) -> Examples:
    """A later swap must leave these rows out too, even those that have got a label by then."""
    weights = examples.metadata.weight
    if weights is None or weights.all():
        return examples
    return replace(examples, weightless=examples.positions[weights == 0])


def _drop_zero_weights(examples: Examples) -> Examples:
    """A row of weight 0 is as if it were not there."""
    weights = examples.metadata.weight
    return examples if weights is None or weights.all() else examples[np.flatnonzero(weights)]
