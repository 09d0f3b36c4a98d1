"""The base class of the post-hoc steps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.tasks.base import Task


class Step(SizedByData):
    """A part that is fitted after the weights. Its buffers are saved, and may change size in the fit.

    Held-out rows come as one labelled `Prediction` for each fold, by a network that did not train on them.
    """

    name: str
    tasks: tuple[str, ...] = ("multiclass", "multilabel")
    joins_folds = False
    """Whether an ensemble uses `take_from_folds` in place of observing all training rows itself."""

    def __init__(self, config: Config) -> None:
        super().__init__()

    def observe(self, train: Prediction, config: Config) -> None:
        """Learns from training rows. Each fold has its own copy of the step, which sees that fold's."""

    def take_from_folds(self, folds: list[Any]) -> None:
        """Takes over what the folds' copies of this step have observed. Each member has one, in order."""
        raise NotImplementedError

    def fit(self, validation: Sequence[Prediction], config: Config) -> dict[str, Any] | None:
        """Learns or chooses on validation rows. It may return fields for the run's training record."""

    def scores_to_keep(self, conformal: LabelledPrediction) -> dict[str, Tensor]:
        """Per-row scores for a batch of conformal rows. Each ends up in the buffer of its name."""
        return {}

    def take_scores(self, scores: dict[str, Tensor]) -> None:
        """Stores what `scores_to_keep` gave for all conformal rows."""
        for name, values in scores.items():
            self.register_buffer(name, values)

    def conformalize(self, task: Task, config: Config) -> None:
        """Sets the step's thresholds from the stored conformal scores. Its guarantee rests on these."""

    def with_copies(self, folds: Sequence[Prediction]) -> set[Any]:
        """This step and the folds' copies of it, which must all learn what `fit` has chosen."""
        return {self, *(fold.steps[self.name] for fold in folds)}
