"""The bound on the error among automated rows. It is calibrated on the rows that pass the other gates."""

import torch
from torch import Tensor

from pyro_vbc.predictor.labelled import LabelledPrediction
from pyro_vbc.predictor.policy import ACCEPTED, NO_RIVAL, Evidence, Policy
from pyro_vbc.predictor.posthoc.base import Step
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

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("expected_losses", "losses", "ood_scores"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("rivals", torch.zeros(0, 0, dtype=torch.int16))
        self.register_buffer("rival_probs", torch.zeros(0, 0))
        self.register_buffer("subgroups", torch.zeros(0, dtype=torch.int16))

    def scores_to_keep(self, conformal: LabelledPrediction) -> dict[str, Tensor]:
        task, probs, decisions = conformal.task, conformal.probs, conformal.decisions
        evidence = Evidence.of(task, probs, decisions, conformal.ood_score, conformal.subgroups)
        # Rows that no threshold could let through are mostly right, and would hide the others' errors.
        without_thresholds = Policy(probs.new_tensor(torch.inf), probs.new_full((1, probs.shape[1]), 2.0))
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
        return {name: values[is_counted] for name, values in kept.items()}

    def levels(self, unbounded: Policy, task: Task, max_error: float) -> Tensor:
        """The `levels` that give a policy on the CPU this error bound. Each subgroup has its own."""
        ceiling = max(MOST_EXPECTED_LOSS, max_error)
        expected_losses, losses = self.expected_losses.cpu(), self.losses.cpu()
        may_be_accepted = self.passing_rows(unbounded) & (expected_losses < ceiling)
        levels = torch.full_like(unbounded.levels, -torch.inf)
        for subgroup in range(len(levels) - 1):
            rows = may_be_accepted & (self.subgroups.cpu() == subgroup)
            level = highest_level(
                expected_losses[rows].numpy(), losses[rows].numpy(), max_error, binary=task.is_multiclass
            )
            levels[subgroup] = min(level, ceiling)
        return levels

    def passing_rows(self, unbounded: Policy) -> Tensor:
        """[n] booleans that mark the rows that a policy without an error bound accepts."""
        evidence = Evidence(
            self.ood_scores.cpu(),
            self.subgroups.long().cpu(),
            self.expected_losses.cpu(),
            self.rivals.long().cpu(),
            self.rival_probs.cpu(),
        )
        passes = unbounded(_as_new_rows(evidence, unbounded)) == ACCEPTED
        if 0 < evidence.rivals.shape[1] < unbounded.floors.shape[1]:
            # A class that was not kept may be in the set. Such a row counts only if it harms the bound.
            is_unsure = evidence.rival_probs[:, -1] > unbounded.floors.amin(1)[evidence.subgroup]
            passes &= ~is_unsure | (self.losses.cpu() > 0)
        return passes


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
