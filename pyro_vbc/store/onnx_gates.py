"""The sets and the gates of `decide` as tensor operations, which an ONNX graph can hold."""

import copy

import torch
from torch import Tensor, nn

from pyro_vbc.errors import InputError, warn
from pyro_vbc.predictor.cell_limits import NO_FAULT
from pyro_vbc.predictor.decide import warn_if_nothing_can_be_accepted
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.promises import subgroup_floors, subgroup_levels
from pyro_vbc.stats.conformal import rows_needed


class Gates(nn.Module):
    """Holds the thresholds for one coverage and one error bound as constants.

    Its tables have a row for each subgroup and a last one for an unseen subgroup, or else a single row.
    """

    def __init__(self, predictor: Predictor, coverage: float, max_error: float | None) -> None:
        super().__init__()
        task, steps = predictor.task, predictor.steps
        if len(steps.sets.conformity) < rows_needed(coverage):
            raise InputError(f"the run has too few conformal rows for sets of the coverage {coverage:g}")
        has_subgroups = predictor.schema.subgroups is not None
        floors, caveat = (
            subgroup_floors(predictor, coverage) if has_subgroups else steps.sets.floors(task, coverage)
        )
        if caveat:
            warn(caveat)
        self.floors = torch.tensor(floors, dtype=torch.float32).view(-1, len(task.classes))
        if max_error is not None:
            warn_if_nothing_can_be_accepted(predictor, max_error, coverage)
            if has_subgroups:
                self.levels = torch.tensor(subgroup_levels(predictor, max_error, coverage))
            else:
                self.levels = torch.tensor([steps.accept.level(steps, task, max_error, coverage)])
        self.cell_limits = copy.deepcopy(predictor.cell_limits).cpu()

    def sets(self, prediction: Prediction, subgroup: Tensor | None) -> Tensor:
        """[B, C] booleans."""
        return prediction.steps.sets.of(prediction.probs, self._of_rows(self.floors, subgroup))

    def accept(self, x: Tensor, prediction: Prediction, subgroup: Tensor | None) -> Tensor:
        """[B] booleans, for the encoded rows x."""
        task, probs, decisions = prediction.task, prediction.probs, prediction.decisions
        is_chosen = task.indicators(decisions)
        has_rival = _any(self.sets(prediction, subgroup) & ~is_chosen)
        has_likeliest_label = is_chosen.gather(1, probs.argmax(1, keepdim=True))[:, 0]
        is_confident = task.expected_loss(probs, decisions) < self._of_rows(self.levels, subgroup)
        # A score of NaN must not pass for familiar.
        is_familiar = prediction.ood_score <= prediction.steps.ood.threshold
        is_sound = ~_any(x.flatten(1).isinf())
        if self.cell_limits.is_fitted:
            is_sound = is_sound & (self.cell_limits(x) == NO_FAULT)
        return is_sound & is_familiar & ~has_rival & has_likeliest_label & is_confident

    def _of_rows(self, table: Tensor, subgroup: Tensor | None) -> Tensor:
        """Each row's entry of the table. Any position that is no subgroup's gets the last."""
        if subgroup is None:
            return table
        last = len(table) - 1
        return table[torch.where((subgroup < 0) | (subgroup > last), last, subgroup)]


def _any(flags: Tensor) -> Tensor:
    """[B, n] -> [B] booleans."""
    return flags.sum(1) > 0
