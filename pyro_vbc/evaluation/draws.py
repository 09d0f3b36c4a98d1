"""Draws through `pyro.infer.Predictive`, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.evaluation.inference_data import to_arviz
from pyro_vbc.inference.distributions import MemberMixture
from pyro_vbc.predictor.prediction import through_predictive
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import derived_seed, gathered, seeded


@dataclass(frozen=True)
class Draws:
    """S posterior-predictive draws for each of N rows."""

    z: np.ndarray
    """[S, N, k] embeddings."""
    probs: np.ndarray
    """[S, N, C] probabilities under each z. A later layer's are given the labels drawn before it."""
    y: np.ndarray
    """[S, N] positions in `classes_`, or [S, N, C] booleans for label sets."""


def sample(predictor: Predictor, rows: Rows, num_draws: int, seed: int) -> Draws:
    return Draws(*_sampled(predictor, rows, None, num_draws, seed))


def inference_data(
    predictor: Predictor,
    rows: Rows,
    y: Tensor | None,
    num_draws: int,
    seed: int,
    ids: np.ndarray | None = None,
    by_member: bool = False,
) -> Any:
    """`ids` label the rows, which are otherwise numbered from 0."""
    z, probs, labels, *log_likelihood = _sampled(predictor, rows, y, num_draws, seed, by_member)
    observed = () if y is None else (y.numpy(), log_likelihood[0], ids)
    chains = predictor.plan.members if by_member else 1
    return to_arviz(z, probs, labels, predictor.task.names, *observed, chains=chains)  # type: ignore[misc]


@torch.no_grad()
def _sampled(
    predictor: Predictor, rows: Rows, y: Tensor | None, num_draws: int, seed: int, by_member: bool = False
) -> list[np.ndarray]:
    """The fields of `Draws` and, with labels, log p(y|z) [S, N]. Every row has its own noise."""
    network, likelihood, members = predictor.network, predictor.network.likelihood, predictor.plan.members

    def parts() -> Iterator[list[Tensor]]:
        start, size = 0, num_draws * (members if by_member else 1)
        for chunk in (chunk for _, own in predictor.predictions(rows, y=y) for chunk in own.chunks(size)):
            with seeded(derived_seed(seed, start, 0), predictor.device):
                if by_member or members == 1:
                    z = chunk.q.sample(torch.Size([num_draws])).transpose(0, 1).flatten(0, 1)
                else:
                    z = MemberMixture(chunk.q).sample((num_draws,))
            logits, sites = through_predictive(network, z, derived_seed(seed, start, 1))
            found = [z, predictor.task.link(logits), likelihood.sampled_labels(sites)]
            if y is not None:  # Predictive's own traces hold a log_prob of 0
                logits = likelihood.logits(z, chunk.labels) / likelihood.temperature
                found.append(likelihood.log_prob(logits, chunk.labels))
            yield found
            start += len(chunk)

    return [whole.numpy() for whole in gathered(parts(), len(rows), axis=1)]
