"""Draws through `pyro.infer.Predictive`, a chunk of rows at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import Predictive
from torch import Tensor

from pyro_vbc.analysis.inference_data import to_arviz
from pyro_vbc.data.rows import Rows
from pyro_vbc.model import PYRO_LOCK, Encoded, VariationalClassifier
from pyro_vbc.runs.run import Run
from pyro_vbc.training.devices import derived_seed, seeded


@dataclass(frozen=True)
class Draws:
    """S posterior-predictive draws for each of N rows."""

    z: np.ndarray
    """[S, N, k] embeddings."""
    probs: np.ndarray
    """[S, N, C] probabilities under each z. A later layer's are given the labels drawn before it."""
    y: np.ndarray
    """[S, N] positions in `classes_`, or [S, N, C] booleans for label sets."""


def through_predictive(
    network: VariationalClassifier, features: Tensor, z: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Logits [S, B, C] and sampled labels for draws z [S, B, k].

    `Predictive` is handed z and not the guide, which it would run three times. It is handed no label,
    since it would return that label as its draw.
    """
    shaped = z.unsqueeze(2) if network.likelihood.plate_nesting else z
    with PYRO_LOCK, pyro.validation_enabled(False), seeded(seed, z.device):
        sites = Predictive(network.model, {"z": shaped}, parallel=True)(Encoded(features))
    return sites["logits"].reshape(*z.shape[:2], -1), network.likelihood.sampled_labels(sites)


@torch.no_grad()
def sample(run: Run, rows: Rows, num_draws: int, seed: int) -> Draws:
    """Every row has its own noise."""
    predictor, network = run.predictor, run.network
    shape, classes = (num_draws, len(rows)), network.likelihood.num_classes
    draws = Draws(
        np.empty((*shape, run.blueprint.dim), np.float32),
        np.empty((*shape, classes), np.float32),
        np.empty((*shape, classes), bool) if run.schema.labels.multilabel else np.empty(shape, np.int64),
    )
    for block in predictor.blocks(rows, early=False):
        for chunk in predictor.chunks(len(block.features), num_draws):
            features, start = block.features[chunk], block.rows.start + chunk.start
            with PYRO_LOCK, seeded(derived_seed(seed, start, 0), predictor.device):
                z = network.q(features).sample((num_draws,))
            logits, labels = through_predictive(network, features, z, derived_seed(seed, start, 1))
            for whole, part in (
                (draws.z, z),
                (draws.probs, network.likelihood.link(logits)),
                (draws.y, labels),
            ):
                whole[:, start : start + len(features)] = part.cpu().numpy()
    return draws


@torch.no_grad()
def inference_data(
    run: Run, rows: Rows, y: Tensor | None, num_draws: int, seed: int, ids: np.ndarray | None = None
) -> Any:
    """`ids` label the rows, which are otherwise numbered from 0."""
    draws, names = sample(run, rows, num_draws, seed), run.schema.labels.names
    if y is None:
        return to_arviz(draws.z, draws.probs, draws.y, names)
    # Predictive's own traces hold a log_prob of 0.
    predictor, likelihood = run.predictor, run.network.likelihood
    log_likelihood = np.empty(draws.z.shape[:2], np.float32)
    for chunk in predictor.chunks(len(rows), num_draws):
        z, labels = torch.from_numpy(draws.z[:, chunk]).to(predictor.device), y[chunk].to(predictor.device)
        logits = likelihood.logits(z, labels) / likelihood.temperature
        log_likelihood[:, chunk] = likelihood.log_prob(logits, labels).cpu().numpy()
    return to_arviz(draws.z, draws.probs, draws.y, names, y.numpy(), log_likelihood, ids)
