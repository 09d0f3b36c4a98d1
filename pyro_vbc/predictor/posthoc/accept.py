"""The bound on the error among automated rows. It is calibrated on the rows that pass the other gates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.errors import InputError
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.stats import rounding
from pyro_vbc.stats.risk_control import highest_level
from pyro_vbc.tasks.base import Task

RIVALS = 8
"""A conformal row keeps the probabilities of this many classes that were not chosen for it."""
MOST_EXPECTED_LOSS = 0.5
"""However many easy rows make room for it, a row that is more likely wrong than right is not accepted."""


class Accept(Step):
    """Its buffers describe n conformal rows.

    Each is given its likeliest label, and its cells are all usual. Only one row of each group counts.
    """

    name = "accept"

    expected_losses: Tensor
    losses: Tensor
    ood_scores: Tensor
    """[n] each: the loss that the model expected, the true loss, and the OOD score."""
    rivals: Tensor
    rival_probs: Tensor
    """[n, up to RIVALS] each: the likeliest classes that were not chosen, and their probabilities.

    They show whether a row's set holds another class, at any coverage.
    """
    subgroups: Tensor
    """[n], each row's subgroup. It is empty in a run without subgroups."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("expected_losses", "losses", "ood_scores"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("rivals", torch.zeros(0, 0, dtype=torch.int16))
        self.register_buffer("rival_probs", torch.zeros(0, 0))
        self.register_buffer("subgroups", torch.zeros(0, dtype=torch.int16))
        self._levels: dict[tuple[float, float, int | None], float] = {}

    def scores_to_keep(self, conformal: Prediction) -> dict[str, Tensor]:
        task, probs, decisions = conformal.task, conformal.probs, conformal.decisions
        is_chosen = task.indicators(decisions)
        others = probs.masked_fill(is_chosen, -1)
        rival_probs, rivals = others.topk(min(RIVALS, probs.shape[1]))
        kept = {
            "expected_losses": task.expected_loss(probs, decisions),
            "losses": task.bounded_loss(decisions, conformal.labels),
            "ood_scores": conformal.ood_score,
            "rivals": rivals.short(),
            "rival_probs": rival_probs,
        }
        is_counted = _is_counted(conformal)
        return {name: values[is_counted] for name, values in kept.items()}

    def subgroups_to_keep(self, conformal: Prediction, subgroups: Tensor) -> dict[str, Tensor]:
        return {"subgroups": subgroups[_is_counted(conformal)]}

    def conformalize(self, task: Task, config: Config) -> None:
        if not config.subgroups:  # an earlier calibration may have had some
            self.subgroups = self.subgroups[:0]
        self._levels = {}

    def level(
        self, steps: Any, task: Task, max_error: Any, coverage: float, subgroup: int | None = None
    ) -> float:
        """The expected loss below which a row is accepted, or -inf if no row can be.

        `steps` are the predictor's, and supply the OOD threshold and the sets.
        With a `subgroup`, the level is for its rows, and only they calibrate it.
        """
        if not isinstance(max_error, float | np.floating) or not 0 < max_error < 1:
            raise InputError(f"max_error must lie between 0 and 1, such as 0.02, not {max_error!r}")
        bound = float(max_error)
        key = (bound, coverage, subgroup)
        if key not in self._levels:
            ceiling = max(MOST_EXPECTED_LOSS, bound)
            rows = self.passing_rows(steps, task, coverage, subgroup) & (self.expected_losses < ceiling)
            expected = self.expected_losses[rows].cpu().numpy()
            losses = self.losses[rows].cpu().numpy()
            level = highest_level(expected, losses, bound, binary=task.is_multiclass)
            self._levels[key] = min(level, ceiling)
        return self._levels[key]

    def passing_rows(self, steps: Any, task: Task, coverage: float, subgroup: int | None = None) -> Tensor:
        """[n] booleans that mark the rows that are not flagged, and whose set holds no other class."""
        passes = self.ood_scores <= steps.ood.threshold
        if not self.rivals.numel():
            return passes
        if subgroup is None:
            floors = self.rival_probs.new_tensor(steps.sets.floors(task, coverage)[0])
        else:
            floors = self.rival_probs.new_tensor(steps.sets.floors_within(subgroup, task, coverage)[0])
            passes &= self.subgroups == subgroup
        rivals = self.rivals.long()
        is_in_set = self.rival_probs >= floors[rivals]
        # Each floor is just below the probability of one of these rows, and would be higher without that row.
        # To judge that row like a new one, the class counts as outside its set, unless the row has repeats.
        sets_floor = is_in_set & (self.rival_probs <= floors[rivals] * (1 + 2 * rounding.PROBABILITY))
        sets_floor &= passes[:, None]
        is_alone = torch.bincount(rivals[sets_floor], minlength=len(floors)) == 1
        passes &= (~is_in_set | (sets_floor & is_alone[rivals])).all(1)
        if self.rivals.shape[1] < len(task.classes):
            # A class that was not kept may be in the set. Such a row counts only if it harms the bound.
            is_unsure = self.rival_probs[:, -1] > floors.min()
            passes &= ~is_unsure | (self.losses > 0)
        return passes


def _is_counted(conformal: Prediction) -> Tensor:
    """[B] booleans that mark the rows that calibrate the bound."""
    is_chosen = conformal.task.indicators(conformal.decisions)
    # The gate on sets stops a row that is not given its likeliest label, such as one with no label. Such
    # rows are mostly right, and would hide the errors of the rows that can be accepted.
    is_counted = is_chosen.gather(1, conformal.probs.argmax(1, keepdim=True))[:, 0]
    if conformal.is_representative is not None:
        is_counted &= conformal.is_representative
    if conformal.odd_cells is not None:
        is_counted &= ~conformal.odd_cells
    return is_counted
