"""The gates that depend on a row's batch: a batch that has changed, and a team's capacity."""

import math
from dataclasses import replace

import numpy as np

from pyro_vbc.predictor.drift_check import Finding
from pyro_vbc.predictor.policy import ACCEPTED, Gate, Policy
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.top_classes import TopClasses
from pyro_vbc.predictor.verdicts import Verdicts

_UNSEEN_PER_CROWDED = 0.1
"""For each row that only its crowding stops, about this many rows of a new kind get through."""


def within_bound(
    predictor: Predictor, policy: Policy, max_error: float, verdicts: Verdicts, finding: Finding
) -> Verdicts:
    """The verdicts without the acceptances that the finding has put in doubt."""
    if not finding.reasons:
        return verdicts
    bound = max_error
    if finding.is_crowded is not None:
        hidden_errors = _UNSEEN_PER_CROWDED * (finding.is_crowded & verdicts.accept).sum()
        verdicts = verdicts.refusing(finding.is_crowded, Gate.UNCROWDED)
        bound -= hidden_errors / max(verdicts.accept.sum(), 1)
    growth = finding.growth
    if bound <= 0 or (finding.shares_moved and growth is None):
        return verdicts.refusing(verdicts.accept, Gate.BOUND_IN_BATCH)

    accept = predictor.steps.accept
    losses = verdicts.expected_loss
    if growth is not None:
        losses = TopClasses.of(verdicts.probs).expected_error(growth)
    if growth is not None or bound < max_error:
        levels = accept.levels(policy, predictor.task, bound, growth).numpy()
        verdicts = verdicts.refusing(losses >= levels[verdicts.subgroups], Gate.BOUND_IN_BATCH)

    # Within each class too, the batch may hold more doubtful rows than the conformal rows did.
    usual_losses = accept.expected_losses.cpu().numpy()[accept.passing_rows(policy).numpy()]
    # A model that expects more errors than it makes is held to what it expected on the conformal rows.
    limit = max(bound, usual_losses.sum() / max(len(usual_losses), 1))
    return verdicts.refusing(_beyond_mean(losses, verdicts, limit), Gate.BOUND_IN_BATCH)


def _beyond_mean(losses: np.ndarray, verdicts: Verdicts, limit: float) -> np.ndarray:
    """[N] booleans: the rows to drop, so that each subgroup's mean loss is within `limit`."""
    is_beyond = np.zeros(len(losses), bool)
    for subgroup in np.unique(verdicts.subgroups[verdicts.accept]):
        rows = verdicts.accept & (verdicts.subgroups == subgroup)
        ordered = np.sort(losses[rows])
        too_high = ordered[ordered.cumsum(dtype=float) > limit * np.arange(1, len(ordered) + 1)]
        is_beyond |= rows & (losses >= too_high.min(initial=np.inf))
    return is_beyond


def within_capacity(verdicts: Verdicts, has_usual_cells: np.ndarray, capacity: float) -> Verdicts:
    """People get this share of the rows, those with the highest expected cost. All others are accepted.

    A row without usual cells has no expected cost to speak of. It goes to people, however many there are.
    """
    room = math.floor(capacity * len(has_usual_cells) + 1e-9)
    costliest_first = np.argsort(-np.where(has_usual_cells, verdicts.expected_cost, np.inf), kind="stable")
    is_costly = np.zeros(len(has_usual_cells), bool)
    is_costly[costliest_first[:room]] = True
    failed_gate = np.where(has_usual_cells, ACCEPTED, verdicts.failed_gate)
    reason = np.where(has_usual_cells, "", verdicts.reason)
    return replace(verdicts, failed_gate=failed_gate, reason=reason).refusing(
        is_costly, Gate.OUTSIDE_CAPACITY
    )
