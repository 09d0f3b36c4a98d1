"""The first stage of a fit: settles which rows take part, and which of them belong together."""

from dataclasses import replace

import numpy as np

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.labels import drop_unlabelled, merge_spellings
from pyro_vbc.data.raters import collect_answers
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.settings.config import Config


def screen(examples: Examples, config: Config) -> Examples:
    """The rows that have a label and a weight, with the stated column types and with duplicates linked.

    Several raters' answers for one item become one row.
    Every split, of the test rows too, is made of screened rows.
    """
    examples = drop_unlabelled(examples)
    examples = replace(examples, extras=examples.extras | {"labelled_position": np.arange(len(examples))})
    examples = _drop_zero_weight(examples)
    examples = apply_column_overrides(examples, config)
    examples = merge_spellings(examples)
    examples = collect_answers(examples)
    return group_duplicates(examples)


def _drop_zero_weight(examples: Examples) -> Examples:
    """A row of weight 0 is as if it were not there."""
    weights = examples.extras.get("weight")
    return examples if weights is None or weights.all() else examples[np.flatnonzero(weights)]
