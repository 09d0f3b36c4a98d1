"""Keeps the classes that have no training row out of training, so that their attributes can predict them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.model import VariationalClassifier

_NEVER = -30.0


@contextmanager
def absent_classes_left_out(network: VariationalClassifier, data: TrainingSet) -> Iterator[None]:
    """Every training row would teach that it is not of such a class, and so that no row ever is.

    Afterwards, such a class is as likely beforehand as the average class.
    """
    if not network.prior.places_classes or data.y.ndim > 1:
        yield
        return
    offset = network.likelihood.offset
    counts = torch.bincount(data.y, minlength=len(offset)).to(offset)
    offset[counts == 0] = _NEVER
    yield
    # The head starts at the log of each class's count plus 1.
    offset[counts == 0] = (counts[counts > 0].mean() + 1).log()
