"""Opens runs of format 7."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.privacy import is_free_text
from pyro_vbc.data.splits import NO_FOLD
from pyro_vbc.data.tables.columns.category import Category
from pyro_vbc.data.tables.numbers import Notation
from pyro_vbc.predictor.predictor import Predictor

Json = dict[str, Any]

_NEW_NAMES = {
    "profile.": "summary.profile.",
    "cell_limits.": "summary.cell_limits.",
    "background.": "summary.background.",
    "row_hashes": "summary.hashes",
    "sample_weight": "labels.weights",
    "label_quality": "labels.quality",
    "inferred_labels": "labels.true_classes",
    "items": "labels.items",
}


def migrate_json(saved: Json, schema: Json) -> tuple[Json, Json]:
    if "table" not in schema:
        return saved, schema
    table = schema["table"]
    columns = [_column(dict(column), table["decimal"]) for column in table["columns"]]
    return saved, schema | {"table": table | {"columns": columns}}


def _column(column: Json, decimal: str | None) -> Json:
    """Free text among the categories is hashed, and each column of numbers gets the table's decimal mark."""
    if column["kind"] == "category":
        category = Category(column["name"], column["note"], column["levels"])
        return category.with_hashes(list(map(is_free_text, category.levels))).to_json()
    if column["kind"] not in ("number", "quantity", "duration"):
        return column
    # Numbers with a unit had no part in the table's mark.
    mark = decimal or ("" if column["kind"] == "quantity" else ".")
    notation = Notation(mark, "." if mark == "." else None, largest=column.pop("largest", 0.0))
    return column | {"notation": notation}


def migrate_weights(old: dict[str, Tensor], predictor: Predictor) -> dict[str, Tensor]:
    tensors = {_renamed(name, _NEW_NAMES): tensor for name, tensor in old.items()}
    summary = predictor.summary
    tensors |= {f"summary.{name}": getattr(summary, name) for name in ("chosen_hashes", "repeated_hashes")}
    tensors |= _magnitudes(old["profile.marks"], predictor)
    if "split.fold" in old and (old["split.fold"] == NO_FOLD).any():
        tensors["split.chosen"] = old["split.train"][old["split.fold"] == NO_FOLD]
    bound_rows = len(old.get("steps.accept.losses", ()))
    # A run without subgroups now has one, whose code is 0.
    if not len(old.get("steps.accept.subgroups", ())):
        tensors["steps.accept.subgroups"] = torch.zeros(bound_rows, dtype=torch.int16)
    # A run of format 6 has no rivals, even if a later release has saved it again.
    if not len(old.get("steps.accept.rivals", ())):
        tensors["steps.accept.rivals"] = torch.zeros(bound_rows, 0, dtype=torch.int16)
        tensors["steps.accept.rival_probs"] = torch.zeros(bound_rows, 0)
    elif predictor.task.is_multiclass:
        tensors |= _classes_of_bound_rows(tensors, len(predictor.task.classes))
    return tensors


def _classes_of_bound_rows(tensors: dict[str, Tensor], num_classes: int) -> dict[str, Tensor]:
    """Each row's answer and true class, if the saved rivals show the answer, as they do for few classes.

    The sets saved the true classes of all conformal rows. The OOD scores say which rows the bound counted.
    """
    rivals = tensors["steps.accept.rivals"].long()[:, : num_classes - 1]
    all_labels, all_scores = tensors["steps.sets.labels"].tolist(), tensors["steps.ood.familiar_scores"]
    if rivals.shape[1] < num_classes - 1 or len(all_labels) < len(all_scores):
        return {}
    answers = sum(range(num_classes)) - rivals.sum(1)
    counted = (tensors["steps.accept.ood_scores"], answers, tensors["steps.accept.losses"] > 0)
    remaining = zip(all_scores.tolist(), all_labels, strict=False)
    labels = []
    for score, answer, is_wrong in zip(*(values.tolist() for values in counted), strict=True):
        matches = (label for other, label in remaining if other == score and (label != answer) == is_wrong)
        labels.append(next(matches, None))
    if None in labels:
        return {}
    return {"steps.accept.answers": answers.short(), "steps.accept.labels": torch.tensor(labels).short()}


def starting_tensors(predictor: Predictor) -> dict[str, Tensor]:
    """The tensors of a predictor that is built and not yet loaded, under their names in format 7."""
    old_names = {new: old for old, new in _NEW_NAMES.items()}
    return {_renamed(name, old_names): tensor for name, tensor in predictor.state_dict().items()}


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    for prefix, replacement in prefixes.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name


def _magnitudes(profile_marks: Tensor, predictor: Predictor) -> dict[str, Tensor]:
    """The column profile's two lowest quantiles show how small a column's numbers may be."""
    magnitudes = predictor.summary.cell_limits.magnitudes
    quantiles = profile_marks[: len(magnitudes.offsets)]
    if len(quantiles):
        lowest, first_decile = (quantiles[:, :2].T + magnitudes.offsets).double().numpy()
        magnitudes.set_smallest(np.maximum(lowest, 0), first_decile)
    return magnitudes.state_dict(prefix="summary.cell_limits.magnitudes.")
