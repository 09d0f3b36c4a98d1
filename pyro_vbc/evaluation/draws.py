"""Draws through `pyro.infer.Predictive`, a chunk of rows at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis.inference_data import to_arviz
from pyro_vbc.classifier import Classifier
from pyro_vbc.data.rows import Rows
from pyro_vbc.devices import derived_seed, seeded
from pyro_vbc.distributions import MemberMixture
from pyro_vbc.model import PYRO_LOCK
from pyro_vbc.prediction import through_predictive


@dataclass(frozen=True)
class Draws:
    """S posterior-predictive draws for each of N rows."""

    z: np.ndarray
    """[S, N, k] embeddings."""
    probs: np.ndarray
    """[S, N, C] probabilities under each z. A later layer's are given the labels drawn before it."""
    y: np.ndarray
    """[S, N] positions in `classes_`, or [S, N, C] booleans for label sets."""


def sample(classifier: Classifier, rows: Rows, num_draws: int, seed: int) -> Draws:
    return Draws(*_sampled(classifier, rows, None, num_draws, seed))


def inference_data(
    classifier: Classifier,
    rows: Rows,
    y: Tensor | None,
    num_draws: int,
    seed: int,
    ids: np.ndarray | None = None,
    by_member: bool = False,
) -> Any:
    """`ids` label the rows, which are otherwise numbered from 0."""
    z, probs, labels, *log_likelihood = _sampled(classifier, rows, y, num_draws, seed, by_member)
    observed = () if y is None else (y.numpy(), log_likelihood[0], ids)
    return to_arviz(
        z, probs, labels, classifier.task.names, *observed, chains=classifier.plan.members if by_member else 1
    )  # type: ignore[misc]


@torch.no_grad()
def _sampled(
    classifier: Classifier, rows: Rows, y: Tensor | None, num_draws: int, seed: int, by_member: bool = False
) -> list[np.ndarray]:
    """The fields of `Draws` and, with labels, log p(y|z) [S, N]. Every row has its own noise."""
    found: list[np.ndarray] = []
    likelihood, start = classifier.network.likelihood, 0
    for _, prediction in classifier.predictions(rows, y=y):
        members = len(prediction.features)
        for chunk in prediction.chunks(num_draws * (members if by_member else 1)):
            with PYRO_LOCK, seeded(derived_seed(seed, start, 0), classifier.device):
                if by_member or members == 1:
                    z = chunk.q.sample(torch.Size([num_draws])).transpose(0, 1).flatten(0, 1)
                else:
                    z = MemberMixture(chunk.q).sample((num_draws,))
            logits, sites = through_predictive(classifier.network, z, derived_seed(seed, start, 1))
            parts = [z, classifier.task.link(logits), likelihood.sampled_labels(sites)]
            if y is not None:  # Predictive's own traces hold a log_prob of 0
                parts.append(
                    likelihood.log_prob(
                        likelihood.logits(z, chunk.labels) / likelihood.temperature, chunk.labels
                    )
                )
            arrays = [part.cpu().numpy() for part in parts]
            found = found or [np.empty((len(z), len(rows), *a.shape[2:]), a.dtype) for a in arrays]
            for whole, array in zip(found, arrays, strict=True):
                whole[:, start : start + len(chunk)] = array
            start += len(chunk)
    return found
