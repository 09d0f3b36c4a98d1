"""What the drift check compares a new batch with, taken from the conformal rows."""

import torch
from torch import Tensor

from pyro_vbc.config import Config
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task


class Shares(Step):
    name = "shares"

    counts: Tensor
    """[1, C], how often each class is predicted. It is empty in runs of format 1."""
    doubts: Tensor
    errors: Tensor
    """[n] each, for one row of each group: the share of wrong labels that was expected, and the true one."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("counts", torch.zeros(0, 0))
        self.register_buffer("doubts", torch.zeros(0))
        self.register_buffer("errors", torch.zeros(0))

    def keeps(self, conformal: Prediction) -> dict[str, Tensor]:
        task, decisions = conformal.task, conformal.decisions
        rows = slice(None) if conformal.leads is None else conformal.leads
        return {
            "counts": task.indicators(decisions).float().sum(0, keepdim=True),
            "doubts": conformal.doubt[rows],
            "errors": task.error(decisions, conformal.labels)[rows],
        }

    def conform(self, task: Task, config: Config) -> None:
        self.counts = self.counts.sum(0, keepdim=True)
