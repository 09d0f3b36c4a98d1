"""How often each class is predicted among familiar rows, for the drift check."""

import torch
from torch import Tensor

from pyro_vbc.config import Config
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task


class Shares(Step):
    name = "shares"

    counts: Tensor
    """[1, C], over the conformal rows. Runs of formats 1 and 2 have [0, 0]."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("counts", torch.zeros(0, 0))

    def keeps(self, conformal: Prediction) -> dict[str, Tensor]:
        return {"counts": conformal.task.indicators(conformal.decisions).float().sum(0, keepdim=True)}

    def conform(self, task: Task, config: Config) -> None:
        self.counts = self.counts.sum(0, keepdim=True)
