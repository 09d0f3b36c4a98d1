"""Turns a row for each rater's answer into a row for each item, with its answers and their majority."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.examples import DatasetItems, Examples, ImageFiles, Table
from pyro_vbc.data.groups import row_hashes
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.errors import InputError


def collect_answers(examples: Examples) -> Examples:
    """Merges the rows of each item, if the examples have raters. An item's label is its commonest answer.

    The extra "answers" [N] then holds, for each item, a list of (rater, label, position) for its rows.
    """
    if "rater" not in examples.extras:
        return examples
    labels = np.asarray(examples.labels)
    if labels.ndim == 2:
        raise InputError(f"raters need one class for each answer, and {examples.name} has sets of labels")
    items = _items(examples)
    first_rows = np.unique(items, return_index=True)[1]
    answers = pd.Series([[] for _ in first_rows], dtype=object).to_numpy()
    for item, *answer in zip(items, examples.extras["rater"], labels, examples.positions, strict=True):
        answers[item].append(tuple(answer))
    merged = examples[first_rows]
    extras = {name: values for name, values in merged.extras.items() if name != "rater"}
    return replace(merged, labels=labels[_majority_rows(items, labels)], extras=extras | {"answers": answers})


def _items(examples: Examples) -> np.ndarray:
    """[N], each row's item, numbered in the order of their first rows.

    The rows of an item have the same inputs, ID columns included, and the same group. No rater answers twice.
    """
    inputs = examples.inputs
    keys: list[Any]
    if isinstance(inputs, Table):
        keys = [distinct_texts(cells)[0] for _, cells in inputs.frame.items()]
    elif isinstance(inputs, ImageFiles):
        keys = [[getattr(path, "data", path) for path in inputs.paths]]
    elif isinstance(inputs, DatasetItems):
        keys = [[hash(inputs.input(i).tobytes()) for i in range(len(inputs))]]
    else:
        keys = [row_hashes(inputs)]
    if "group" in examples.extras:
        keys.append(examples.extras["group"])
    same_inputs = pd.factorize(pd.Series(zip(*keys, strict=True)))[0]
    rows = pd.DataFrame({"inputs": same_inputs, "rater": pd.factorize(examples.extras["rater"])[0]})
    rows["repeat"] = rows.groupby(["inputs", "rater"]).cumcount()
    return rows.groupby(["inputs", "repeat"], sort=False).ngroup().to_numpy()


def _majority_rows(items: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each item, a row that gives its commonest answer. Chance breaks a tie."""
    rows = pd.DataFrame({"item": items, "label": pd.factorize(labels)[0]})
    rows["votes"] = rows.groupby(["item", "label"])["item"].transform("size")
    return rows.sample(frac=1, random_state=0).groupby("item")["votes"].idxmax().to_numpy()


def packed(y: Tensor, answers: Tensor) -> Tensor:
    """Labels [N] and their answers [N, A, 2] as one tensor [N, 1 + A, 2], from which batches are taken."""
    return torch.cat([y[:, None, None].expand(-1, 1, 2), answers], 1)


def unpacked(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `packed`, for any leading axes."""
    return labels[..., 0, 0], labels[..., 1:, :]
