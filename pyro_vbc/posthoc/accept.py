"""Which rows can be automated within a bound on their error."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis.risk import highest_level
from pyro_vbc.config import Config
from pyro_vbc.errors import InputError, warn
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task

LEVELS = 100


class Accept(Step):
    name, outputs = "accept", ("accepted",)

    levels: Tensor
    """The percentiles of the validation rows' doubt. Runs of formats 1 and 2 have none."""
    doubts: Tensor
    errors: Tensor
    """[n] each, of the conformal rows. A group's rows are not independent, so only one of them counts."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("levels", "doubts", "errors"):
            self.register_buffer(name, torch.zeros(0))
        self._found: dict[float, float] = {}

    def fit(self, validation: list[Prediction], config: Config) -> None:
        doubts = torch.cat([fold.doubt for fold in validation])
        self.levels = doubts.quantile(torch.arange(1, LEVELS + 1, device=doubts.device) / LEVELS)
        self.levels[-1] = 1.0

    def keeps(self, conformal: Prediction) -> dict[str, Tensor]:
        rows = slice(None) if conformal.leads is None else conformal.leads
        errors = conformal.task.error(conformal.decisions, conformal.labels)
        return {"doubts": conformal.doubt[rows], "errors": errors[rows]}

    def conform(self, task: Task, config: Config) -> None:
        self._found = {}

    def level(self, task: Task, max_error: Any) -> float:
        """The highest doubt that is accepted, or -inf."""
        if not isinstance(max_error, float | np.floating) or not 0 < max_error < 1:
            raise InputError(f"max_error must lie between 0 and 1, such as 0.02, not {max_error!r}")
        if not len(self.levels):
            raise InputError(
                "this run is from before error bounds: renew it on new labelled rows, "
                "with recalibrate or pyro-vbc calibrate"
            )
        if (bound := float(max_error)) not in self._found:
            levels, doubts, errors = (own.cpu().numpy() for own in (self.levels, self.doubts, self.errors))
            self._found[bound] = highest_level(levels, doubts, errors, bound, task.exclusive)
        return self._found[bound]

    def forward(self, prediction: Prediction) -> tuple[Tensor, ...]:
        if (level := self.level(prediction.task, prediction.max_error)) == -math.inf:
            warn(
                f"no row can be accepted: the {len(self.errors):,} conformal rows do not show, at any "
                f"confidence, an error rate within {prediction.max_error:g}; allow more, or label more rows"
            )
        return (prediction.doubt <= level,)
