"""Conformal prediction sets."""

import torch
from torch import Tensor

from pyro_vbc.analysis.conformal import probability_floor
from pyro_vbc.config import Config
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction


class Sets(Step):
    name, outputs = "sets", ("sets",)

    conformity: Tensor
    """[n], each conformal row's."""
    labels: Tensor
    """[n] or [n, C], theirs, with -1 for unknown. It is empty in a run that was trained in format 1."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("conformity", torch.zeros(0))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int16))

    def conform(self, conformal: list[Prediction], config: Config) -> None:
        if conformal:
            self.conformity = torch.cat([fold.task.conformity(fold.probs, fold.labels) for fold in conformal])
            self.labels = torch.cat([fold.labels.nan_to_num(-1).short() for fold in conformal])
        if len(conformal) > 1:
            # These are single members' folds. A mixture is less sure than a member of its surest rows, as
            # one doubter drags the mean down, so a floor near 1 would leave too many of its sets empty.
            self.conformity.clamp_(max=0.5)

    def floor(self, coverage: float) -> float:
        """The probability from which a class is in the set."""
        return probability_floor(self.conformity.cpu().numpy(), coverage)

    def forward(self, prediction: Prediction) -> tuple[Tensor, ...]:
        return (prediction.probs >= self.floor(prediction.coverage),)
