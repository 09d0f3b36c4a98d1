"""Gathers the pieces of a stream into windows that are large enough for the check of a batch."""

from collections.abc import Iterable, Iterator

import numpy as np

from pyro_vbc.data.examples import Examples
from pyro_vbc.predictor.predictor import Predictor

_MOST_ROWS = 25_000
_LEAST_ROWS = 1000
_WINDOW_VALUES = 1 << 22
"""Wide tables and many classes get smaller windows, which hold about this many cells and probabilities."""


def window_rows(predictor: Predictor) -> int:
    values_per_row = len(predictor.task.classes) + len(getattr(predictor.schema, "columns", ()))
    return max(_LEAST_ROWS, min(_MOST_ROWS, _WINDOW_VALUES // values_per_row))


def windows(pieces: Iterable[Examples], size: int) -> Iterator[list[Examples]]:
    """All rows in order, `size` at a time. The last window also takes the remainder, so none is small."""
    held: list[Examples] = []
    for piece in pieces:
        held.append(piece)
        while sum(map(len, held)) >= 2 * size:
            window, held = _cut(held, size)
            yield window
    if held:
        yield held


def _cut(pieces: list[Examples], size: int) -> tuple[list[Examples], list[Examples]]:
    """The first `size` rows, and the others."""
    ends = np.cumsum([len(piece) for piece in pieces])
    last = int(ends.searchsorted(size))
    piece = pieces[last]
    inside, outside = np.split(np.arange(len(piece)), [size - ends[last] + len(piece)])
    remainder = [piece[outside]] if len(outside) else []
    return [*pieces[:last], piece[inside]], [*remainder, *pieces[last + 1 :]]
