"""Opens runs of format 6.

They get those gates of automation that their saved state allows. Their other outputs stay as they were.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.predictor.cell_limits import CellLimits, Fault
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store.format7 import starting_tensors

_ADDED_LATER = ("cell_limits.", "background.", "row_hashes", "inferred_labels", "items")


def migrate_json(saved: dict[str, Any], schema: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Spells out the settings that format 6 left unsaid."""
    plan = saved["plan"]
    if plan["encoder"].startswith("hf:"):
        plan = plan | {"preprocessing": plan["preprocessing"] | {"extra_tokens": 0}}
    if plan["encoder"].startswith("text:"):
        settings = dict(plan["preprocessing"])
        pooling = "cls" if settings.pop("first_token") else "mean"
        plan = plan | {"preprocessing": settings | {"pooling": pooling}}
    if plan["encoder"] == "cnn":  # a run from format 1 names no stage for the OOD score, and read stage2
        plan = plan | {"architecture": {"early": ["stage2"]} | plan["architecture"]}
    return saved | {"plan": plan, "config": saved["config"] | {"likelihood": "categorical"}}, schema


def migrate_weights(old: dict[str, Tensor], predictor: Predictor) -> dict[str, Tensor]:
    """The tensors as format 7 has them. Those that cannot be derived keep their starting values."""
    tensors = {
        name: tensor for name, tensor in starting_tensors(predictor).items() if name.startswith(_ADDED_LATER)
    }
    tensors |= old
    if "split.leads" in tensors:
        tensors["split.representatives"] = tensors.pop("split.leads")
    if "split.source" in tensors:  # It is not known which of the rows that were left out had the weight 0.
        left_out = np.setdiff1d(np.arange(predictor.record.source_rows), tensors["split.source"])
        tensors["split.weightless"] = torch.from_numpy(left_out)
    tensors |= _ood_score(tensors["steps.ood.quantiles"], tensors["steps.ood.surprises"])
    tensors.pop("steps.ood.strata", None)
    tensors.pop("steps.accept.levels", None)
    if "steps.accept.errors" in tensors:
        tensors["steps.drift.counts"] = tensors.pop("steps.shares.counts")
        tensors["steps.drift.expected_errors"] = tensors.pop("steps.accept.doubts")
        tensors["steps.drift.errors"] = tensors.pop("steps.accept.errors")
        # For label sets these are shares of wrong labels, which say nothing of the Jaccard index.
        if predictor.task.is_multiclass:
            tensors |= _error_bound(tensors)
    if isinstance(predictor.schema, TableSchema) and len(tensors.get("profile.marks", ())):
        limits = _cell_limits(predictor.schema, tensors["profile.marks"], tensors["profile.shares"])
        tensors |= limits.state_dict(prefix="cell_limits.")
    return tensors


def _ood_score(quantiles: Tensor, surprises: Tensor) -> dict[str, Tensor]:
    """The buffers with which `Detector` gives format 6's score.

    That score was the mean surprise of entropy and direction, plus the surprise of each distance beyond a
    p-value of 0.1. It had no nearest cluster, so that part gets placeholder quantiles and the weight 0.
    """
    weights = torch.tensor([0.5, 0.5, 1.0, 1.0, 0.0])
    uncounted = torch.tensor([0.0, 0.0, math.log(10), math.log(10), 0.0])
    return {
        "steps.ood.quantiles": torch.cat([quantiles, torch.arange(float(len(surprises)))[None]]),
        "steps.ood.surprises": weights[:, None] * (surprises - uncounted[:, None]).relu(),
        "steps.ood.tail_rises": weights * (surprises[-1] - surprises[-4]),
    }


def _error_bound(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The buffers of `Accept`, as far as format 6 saved them.

    It did not save the conformal rows' sets. Where rows came in groups, their OOD scores cannot be matched
    with their errors, and are set to 0.
    """
    errors = tensors["steps.drift.errors"]
    scores = tensors["steps.ood.familiar_scores"]
    return {
        "steps.accept.expected_losses": tensors["steps.drift.expected_errors"],
        "steps.accept.losses": errors,
        "steps.accept.ood_scores": scores if len(scores) == len(errors) else torch.zeros_like(errors),
    }


def _cell_limits(schema: TableSchema, quantiles: Tensor, shares: Tensor) -> CellLimits:
    """Limits from the column profile. Its outer quantiles stand in for each field's training range.

    The profile counts empty cells and new categories together, so a field that had either may hold both.
    """
    limits = CellLimits(schema)
    had_gaps = shares[:, -1].numpy() > 0
    had_gaps |= np.array([getattr(field, "has_gaps", False) for field in schema.fields], bool)
    allowed = np.zeros((len(schema.fields) + len(schema.texts), len(Fault)), bool)
    allowed[: len(had_gaps), Fault.EMPTY] = had_gaps
    allowed[: len(had_gaps), Fault.NEW_CATEGORY] = had_gaps
    allowed[len(had_gaps) :, Fault.EMPTY] = True  # whether a text was ever empty is not known
    limits.set_to(quantiles[:, 0].numpy(), quantiles[:, -1].numpy(), allowed)
    return limits
