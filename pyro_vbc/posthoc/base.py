"""What a post-hoc step states: how it is fitted, what it adds to a prediction, and what it saves."""

from typing import Any

from torch import Tensor

from pyro_vbc.config import Config
from pyro_vbc.mahalanobis import SizedByData
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task


class Step(SizedByData):
    """Its buffers are its saved state, and may change size when it is fitted.

    Held-out rows come as one labelled `Prediction` for each fold, by a network that did not train on them.
    """

    name: str
    outputs: tuple[str, ...] = ()
    """The attributes that it adds to a `Prediction`."""
    tasks: tuple[str, ...] = ("multiclass", "multilabel")
    joins_folds = False
    """Whether an ensemble uses `take_from_folds` in place of observing all training rows itself."""

    def __init__(self, config: Config) -> None:
        super().__init__()

    def observe(self, train: Prediction, config: Config) -> None:
        """Learns from training rows. Each fold has its own copy of the step, which sees that fold's."""

    def take_from_folds(self, folds: list[Any]) -> None:
        """Takes over what the folds' copies of it have observed. There is one for each member, in order."""
        raise NotImplementedError

    def fit(self, validation: list[Prediction], config: Config) -> dict[str, Any] | None:
        """Learns or chooses on validation rows. What it returns goes into the run's training record."""

    def keeps(self, conformal: Prediction) -> dict[str, Tensor]:
        """What it needs of a batch of conformal rows. All batches are joined in the buffers so named."""
        return {}

    def conform(self, task: Task, config: Config) -> None:
        """Sets its levels from those buffers, on which its guarantee rests."""

    def with_copies(self, folds: list[Prediction]) -> set[Any]:
        """Itself and the folds' copies of it, which must all learn what `fit` has chosen."""
        return {self, *(fold.steps[self.name] for fold in folds)}

    def forward(self, prediction: Prediction) -> tuple[Tensor, ...]:
        """A tensor [B, ...] for each of its outputs."""
        return ()
