"""The bound on the error among automated rows. It is calibrated on the rows that pass the other gates."""

import zlib

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.policy import ACCEPTED, NO_RIVAL, Evidence, Policy
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.top_classes import RIVALS, TopClasses
from pyro_vbc.settings.config import Config
from pyro_vbc.stats import rounding
from pyro_vbc.stats.risk_control import highest_level
from pyro_vbc.tasks.base import Task

MOST_EXPECTED_LOSS = 0.5
"""However many easy rows make room for it, a row that is more likely wrong than right is not accepted."""


class Accept(Step):
    """Its buffers describe n conformal rows.

    They pass the gates that have no threshold. Only one row of each unit counts.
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
    """[n], each row's subgroup."""
    answers: Tensor
    labels: Tensor
    """[n] each: the likeliest class and the true class. Label sets have none, nor do some earlier runs."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("expected_losses", "losses", "ood_scores"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("rivals", torch.zeros(0, 0, dtype=torch.int16))
        self.register_buffer("rival_probs", torch.zeros(0, 0))
        for name in ("subgroups", "answers", "labels"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int16))

    def scores_to_keep(self, conformal: LabelledPrediction) -> dict[str, Tensor]:
        task, probs, decisions = conformal.task, conformal.probs, conformal.decisions
        evidence = Evidence.of(task, probs, decisions, conformal.ood_score, conformal.subgroups)
        # Rows that no threshold could let through are mostly right, and would hide the others' errors.
        unreachable = probs.new_full((1, probs.shape[1]), 2.0)
        without_thresholds = Policy(probs.new_tensor(torch.inf), unreachable, unreachable)
        as_one_subgroup = evidence._replace(
            subgroup=torch.zeros_like(evidence.subgroup), cell_fault=conformal.cell_faults
        )
        is_counted = (without_thresholds(as_one_subgroup) == ACCEPTED) & conformal.is_representative
        rival_probs, rivals = evidence.rival_probs.topk(min(RIVALS, probs.shape[1]))
        kept = {
            "expected_losses": evidence.expected_loss,
            "losses": task.bounded_loss(decisions, conformal.labels),
            "ood_scores": evidence.ood_score,
            "rivals": rivals.short(),
            "rival_probs": rival_probs,
            "subgroups": conformal.subgroups,
        }
        if task.is_multiclass:
            kept |= {"answers": decisions.short(), "labels": conformal.labels.short()}
        return {name: values[is_counted] for name, values in kept.items()}

    @property
    def knows_classes(self) -> bool:
        return bool(len(self.labels))

    def top_classes(self, num_classes: int) -> TopClasses:
        """The rows' likeliest classes. Only for a step that `knows_classes`."""
        rivals = slice(num_classes - 1)  # with few classes, the answer itself is listed last
        classes = torch.cat([self.answers[:, None], self.rivals[:, rivals]], 1)
        probs = torch.cat([1 - self.expected_losses[:, None].double(), self.rival_probs[:, rivals]], 1)
        return TopClasses(classes.long().cpu().numpy(), probs.cpu().numpy(), num_classes)

    def levels(
        self, policy: Policy, task: Task, max_error: float, growth: np.ndarray | None = None
    ) -> Tensor:
        """The `levels` that bring the rows that a policy on the CPU accepts within this error bound.

        Each subgroup has its own. With `growth` [C], the bound is for a batch in which each class has grown
        by that factor, and the levels are for the expected errors in such a batch.
        """
        ceiling = max(MOST_EXPECTED_LOSS, max_error)
        expected_losses = self.expected_losses_under(growth)
        losses, subgroups = self.losses.cpu().numpy(), self.subgroups.cpu().numpy()
        weights = None
        if growth is not None:
            # Any row of the class that has grown most may be a mistake, so it is one whole row of evidence.
            weights = growth[self.labels.cpu().numpy()] / growth.max()
        may_be_accepted = self.passing_rows(policy).numpy() & (expected_losses < ceiling)
        levels = torch.full_like(policy.levels, -torch.inf)
        for subgroup in range(len(levels) - 1):
            rows = may_be_accepted & (subgroups == subgroup)
            row_weights = None if weights is None else weights[rows]
            level = highest_level(
                expected_losses[rows], losses[rows], max_error, task.is_multiclass, row_weights, self._lot()
            )
            levels[subgroup] = min(level, ceiling)
        return levels

    def _lot(self) -> float:
        """A random number from 0 to 1 that stays with the calibration, and that no label has a say in."""
        return zlib.crc32(self.expected_losses[:1000].cpu().numpy().tobytes()) / 2**32

    def expected_losses_under(self, growth: np.ndarray | None) -> np.ndarray:
        """[n], as they would be if each class had grown by its factor [C]."""
        if growth is None:
            return self.expected_losses.cpu().numpy()
        return self.top_classes(len(growth)).expected_error(growth)

    def passing_rows(self, policy: Policy) -> Tensor:
        """[n] booleans that mark the rows that a policy accepts.

        Where the saved figures leave that in doubt, a row counts only if it harms the bound.
        """
        is_wrong = self.losses.cpu() > 0
        evidence = Evidence(
            self.ood_scores.cpu(),
            self.subgroups.long().cpu(),
            self.expected_losses.cpu(),
            self.rivals.long().cpu(),
            self.rival_probs.cpu(),
        )
        if policy.costs is not None:
            least, most = self._savings(policy.costs.numpy())
            evidence = evidence._replace(is_cheapest=(least > 0) | ((most >= 0) & is_wrong))
        passes = policy(_as_new_rows(evidence, policy)) == ACCEPTED
        if 0 < evidence.rivals.shape[1] < policy.floors.shape[1]:
            # A class that was not kept may be in the set.
            is_unsure = evidence.rival_probs[:, -1] > policy.rival_floors.amin(1)[evidence.subgroup]
            passes &= ~is_unsure | is_wrong
        return passes

    def _savings(self, costs: np.ndarray) -> tuple[Tensor, Tensor]:
        """[n] each, as `TopClasses.savings`. If the answers are unknown, each may be any class."""
        if self.knows_classes:
            least, most = self.top_classes(len(costs)).savings(costs)
            return torch.from_numpy(least), torch.from_numpy(most)
        regrets = (costs - costs.diagonal()[:, None])[~np.eye(len(costs), dtype=bool)]
        errors = self.expected_losses.cpu().double()
        return (1 - errors) * regrets.min() - errors * np.ptp(costs), torch.full_like(errors, torch.inf)


def _as_new_rows(evidence: Evidence, policy: Policy) -> Evidence:
    """The conformal rows' evidence, without the rivals that are in a set only because they set its floor.

    Each floor is just below the probability of one conformal row, and would be higher without that row.
    If the row has repeats, the floor would stay where it is.
    """
    is_near_floor = evidence.rival_probs <= policy.floors_of_rivals(evidence) * (1 + 2 * rounding.PROBABILITY)
    is_familiar = evidence.ood_score <= policy.ood_threshold
    sets_floor = policy.rivals_in_set(evidence) & is_near_floor & is_familiar[:, None]
    floor_of_rival = evidence.subgroup[:, None] * policy.floors.shape[1] + evidence.rivals
    rows_at_floor = torch.bincount(floor_of_rival[sets_floor], minlength=policy.floors.numel())
    is_alone = rows_at_floor[floor_of_rival] == 1
    return evidence._replace(rival_probs=evidence.rival_probs.masked_fill(sets_floor & is_alone, NO_RIVAL))
