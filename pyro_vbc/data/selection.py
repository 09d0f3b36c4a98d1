"""The one place that decides which rows may calibrate a model, test it or describe the source.

Every promise assumes that those rows are a simple random sample of the source.
Rows that a person or a model chose are harder or easier than new rows, so they only train.
"""

import numpy as np

from pyro_vbc.data.examples import Examples

CHOSEN = 0.0
"""The selection probability of a row that was not drawn at random."""
AT_RANDOM = 1.0
"""The selection probability of rows that all had the same chance. Only ratios of probabilities matter."""


def mark_random_sample(examples: Examples) -> Examples:
    """Sets the examples' `is_random`, if some rows had other chances of being selected than others."""
    metadata = examples.metadata
    if metadata.selection is None or metadata.is_random is not None:
        return examples
    return examples.with_metadata(is_random=random_sample(metadata.selection))


def random_sample(selection: np.ndarray) -> np.ndarray:
    """[N] booleans that mark a simple random sample, among rows drawn with the probabilities `selection`.

    A row that was twice as likely to be drawn as the least likely rows is kept with the probability 1/2.
    Every row of the source then has the same chance to be drawn and kept.
    """
    is_drawn = selection != CHOSEN
    if not is_drawn.any():
        return is_drawn
    lots = np.random.default_rng(0).random(len(selection))
    return is_drawn & (lots * selection < selection[is_drawn].min())
