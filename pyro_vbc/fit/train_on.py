"""Trains a fitted network on from its weights, when more labels of its classes have come."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import Split
from pyro_vbc.data.targets import Beliefs
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.features.names import named_rows
from pyro_vbc.features.neighbours import neighbour_graph, neighbour_view
from pyro_vbc.fit.beliefs import evened, neighbour_weight, smoothed
from pyro_vbc.fit.fit import fitting
from pyro_vbc.fit.pool import plan_of_round
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.training.train import train
from pyro_vbc.utils.devices import derived_seed
from pyro_vbc.utils.tensor_files import copied_state

_STEPS = 70
_RECIPE: dict[str, Any] = {
    "optimizer": "adamw",
    "learning_rate": 0.002,
    "weight_decay": 2.0,
    "batch_size": 256,
}
"""Chosen on other rows of CLINC150 than those that the study of `Triage` reports."""


def training_rows(predictor: Predictor, rows: Rows, y: Tensor) -> TrainingSet:
    """These rows and the classes' names. None is held out."""
    everything = np.arange(len(rows))
    data = TrainingSet(rows, y, Split(everything, chosen=everything), everything)
    names = named_rows(predictor.featurizer, predictor.config, predictor.task.classes)
    return data.with_rows_for_all(names.rows, names.classes, predictor.plan.members) if names else data


def train_on(predictor: Predictor, data: TrainingSet, progress: bool) -> None:
    """Changes the predictor in place. Its calibration no longer holds afterwards."""
    steps_an_epoch = max(1, len(data.epoch_rows(predictor.plan.members)[0]) // _RECIPE["batch_size"])
    plan = replace(plan_of_round(predictor, data), **_RECIPE, epochs=max(1, round(_STEPS / steps_an_epoch)))
    seed = derived_seed(predictor.config.seed, len(data), 2)
    with fitting(predictor.config):
        train(predictor, data, plan, seed, progress=progress)


def pool_probs(predictor: Predictor, data: TrainingSet, progress: bool) -> np.ndarray:
    """[pool, C], after one round of EM on the pool, and smoothed over the rows' neighbours.

    The predictor gets its weights back. A network that went on from these would be sure of its own mistakes,
    and they would never be asked about.
    """
    assert data.pool is not None
    supervised = copied_state(predictor.network)
    graph = neighbour_graph(neighbour_view(predictor.featurizer, data.rows, data.pool))
    weight = neighbour_weight(2 * len(data) / len(predictor.task.classes))
    rows, known = Rows.joined([data.rows, data.pool]), (np.arange(len(data)), data.y.numpy())

    def smoothed_probs(power: float) -> np.ndarray:
        (probs,) = predictor.outputs(rows, lambda batch: [batch.probs_at_means], ood=False)
        return smoothed(graph, probs, weight, known, power)[len(data) :]

    beliefs = Beliefs.of(torch.from_numpy(evened(smoothed_probs(power=2))))
    try:
        train_on(predictor, data.with_pool_believed([beliefs] * predictor.plan.members), progress)
        return smoothed_probs(power=1.5)  # this much sharpening makes up for the smoothing
    finally:
        predictor.network.load_state_dict(supervised)
