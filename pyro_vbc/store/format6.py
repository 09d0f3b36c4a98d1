"""Gives runs of format 6 the gates that their stored state allows. Their other outputs stay as they were."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis.cell_limits import CellLimits, Fault
from pyro_vbc.classifier import Classifier
from pyro_vbc.data.table_schema import TableSchema


def migrate_weights(old: dict[str, Tensor], classifier: Classifier) -> dict[str, Tensor]:
    """The tensors under the names that the classifier uses."""
    tensors = dict(old)
    tensors |= _ood_score(tensors["steps.ood.quantiles"], tensors["steps.ood.surprises"])
    tensors.pop("steps.ood.strata", None)
    tensors.pop("steps.accept.levels", None)
    if "steps.accept.errors" in tensors:
        tensors["steps.shares.doubts"] = tensors.pop("steps.accept.doubts")
        tensors["steps.shares.errors"] = tensors.pop("steps.accept.errors")
        # For label sets these are shares of wrong labels, which say nothing of the Jaccard index.
        if classifier.task.exclusive:
            tensors |= _error_bound(tensors)
    if isinstance(classifier.schema, TableSchema) and len(tensors.get("profile.marks", ())):
        limits = _cell_limits(classifier.schema, tensors["profile.marks"], tensors["profile.shares"])
        tensors |= limits.state_dict(prefix="cell_limits.")
    return tensors


def _ood_score(quantiles: Tensor, surprises: Tensor) -> dict[str, Tensor]:
    """The score averaged two parts, added what two others had beyond a p-value of 0.1, and had no fifth."""
    weights = torch.tensor([0.5, 0.5, 1.0, 1.0, 0.0])
    uncounted = torch.tensor([0.0, 0.0, math.log(10), math.log(10), 0.0])
    return {
        "steps.ood.quantiles": torch.cat([quantiles, torch.arange(float(len(surprises)))[None]]),
        "steps.ood.surprises": weights[:, None] * (surprises - uncounted[:, None]).relu(),
        "steps.ood.tail_rises": weights * (surprises[-1] - surprises[-4]),
    }


def _error_bound(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The conformal rows' sets were not saved. Where rows came in groups, neither were their OOD scores."""
    errors, scores = tensors["steps.shares.errors"], tensors["steps.ood.familiar_scores"]
    return {
        "steps.accept.expected_losses": tensors["steps.shares.doubts"],
        "steps.accept.losses": errors,
        "steps.accept.ood_scores": scores if len(scores) == len(errors) else torch.zeros_like(errors),
    }


def _cell_limits(schema: TableSchema, quantiles: Tensor, shares: Tensor) -> CellLimits:
    """From the profile, which has each column's outer quantiles and its share of empty cells or new ones."""
    limits = CellLimits(schema)
    had_gaps = shares[:, -1].numpy() > 0
    had_gaps |= np.array([getattr(field, "has_gaps", False) for field in schema.fields], bool)
    allowed = np.zeros((len(schema.fields) + len(schema.texts), len(Fault)), bool)
    allowed[: len(had_gaps), Fault.EMPTY] = had_gaps
    allowed[: len(had_gaps), Fault.NEW_CATEGORY] = had_gaps
    allowed[len(had_gaps) :, Fault.EMPTY] = True  # whether a text was ever empty is not known
    limits.set_to(quantiles[:, 0].numpy(), quantiles[:, -1].numpy(), allowed)
    return limits
