"""Settings that refer to labels: class weights and the chain's partition."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.config import CUSTOM, Config
from pyro_vbc.data.delimited import open_text
from pyro_vbc.data.labels import LabelSchema
from pyro_vbc.errors import InputError, listing
from pyro_vbc.likelihoods.partition import layers_from, markov_blanket_order


def class_weights(setting: dict[Any, float] | str | None, labels: LabelSchema, y: Tensor) -> Tensor | None:
    """[C]. For label sets, a label's weight applies where it is on."""
    if setting is None:
        return None
    counts = (y.nansum(0) if labels.multilabel else torch.bincount(y, minlength=len(labels.classes))).clamp(
        min=1
    )
    if setting == "balanced":
        weights = (y == 0).sum(0).clamp(min=1) / counts if labels.multilabel else 1 / counts
    elif isinstance(setting, dict) and all(0 <= weight < np.inf for weight in setting.values()):
        weights = torch.ones(len(counts))
        for label, weight in setting.items():
            weights[labels.index(label)] = max(float(weight), 1e-12)
    else:
        raise InputError(
            f"class_weight must be 'balanced' or a dict of weights that are not negative, not {setting!r}"
        )
    # A mean of 1 over the rows leaves the balance with the KL term as it was.
    return weights if labels.multilabel else weights / weights[y].mean()


def saved_class_weight(
    setting: dict[Any, float] | str | None, labels: LabelSchema
) -> list[float] | str | None:
    """JSON would turn a dict's keys into text, so the weights are saved in the order of the classes."""
    if not isinstance(setting, dict):
        return setting
    given = {labels.index(label): float(weight) for label, weight in setting.items()}
    return [given.get(i, 1.0) for i in range(len(labels.classes))]


def chain_layers(
    config: Config, given: list[list[Any]] | None, labels: LabelSchema, y: Tensor
) -> list[list[int]]:
    count = len(labels.classes)
    if config.partition in ("learnt", "random"):
        if config.partition == "learnt" and config.label_layers > 1:
            return layers_from(markov_blanket_order(y.numpy()), config.label_layers)
        return layers_from(np.random.default_rng(config.seed).permutation(count), config.label_layers)
    named = given if config.partition.startswith(CUSTOM) else _read_partition(Path(config.partition))
    if not named or not all(isinstance(layer, list | tuple | np.ndarray | range) for layer in named):
        raise InputError("partition must be 'learnt', 'random' or a list of layers, each a list of labels")
    layers = [[labels.index(label) for label in layer] for layer in named if len(layer)]
    times = Counter(label for layer in layers for label in layer)
    if wrong := [name for i, name in enumerate(labels.names) if times[i] != 1]:
        raise InputError(f"the partition must name each label once, and does not for {listing(wrong)}")
    # A file with no blank line is an order, to be cut into equal layers.
    return (
        layers_from(np.array(layers[0]), config.label_layers)
        if given is None and len(layers) == 1
        else layers
    )


def _read_partition(path: Path) -> list[list[Any]]:
    if not path.is_file():
        raise InputError(f"partition must be learnt, random or a file of labels, and {path} is no file")
    layers: list[list[Any]] = [[]]
    with open_text(path) as file:
        for line in file:
            if line.strip():
                layers[-1].append(line.strip())
            else:
                layers.append([])
    return layers
