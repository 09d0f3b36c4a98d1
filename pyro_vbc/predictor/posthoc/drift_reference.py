"""What the drift check compares a new batch with, taken from the conformal rows."""

import torch
from torch import Tensor

from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.settings.config import Config
from pyro_vbc.tasks.base import Task


class DriftReference(Step):
    name = "drift"

    counts: Tensor
    """[1, C], how often each class is predicted. It is empty if the run did not save them."""
    expected_errors: Tensor
    errors: Tensor
    """[n] each, for one row of each group: the share of wrong labels that was expected, and the true one."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("counts", torch.zeros(0, 0))
        self.register_buffer("expected_errors", torch.zeros(0))
        self.register_buffer("errors", torch.zeros(0))

    def scores_to_keep(self, conformal: LabelledPrediction) -> dict[str, Tensor]:
        task, decisions = conformal.task, conformal.decisions
        rows = conformal.is_representative
        return {
            "counts": task.indicators(decisions).float().sum(0, keepdim=True),
            "expected_errors": conformal.expected_error[rows],
            "errors": task.error(decisions, conformal.labels)[rows],
        }

    def conformalize(self, task: Task, config: Config) -> None:
        self.counts = self.counts.sum(0, keepdim=True)
