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
from pyro_vbc.predictor.prediction import Prediction, through_predictive
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import concat_chunks, derived_seed, seeded


@dataclass(frozen=True)
class Draws:
    """Posterior-predictive draws, as `VBClassifier.sample` returns them.

    Each of the S draws takes an embedding z from q(z|x), and then a label from p(y|x,z).
    The shapes below are for N rows, C classes and k latent dimensions.

    Attributes
    ----------
    z : ndarray of shape (S, N, k)
        The drawn embeddings.
    probs : ndarray of shape (S, N, C)
        The class probabilities given each embedding. Columns follow `classes_`. For label sets, the
        probabilities of a later layer of the chain are also conditioned on the labels drawn before it.
    y : ndarray of shape (S, N) or (S, N, C)
        The drawn labels: positions in `classes_`, or booleans of shape (S, N, C) for label sets.
    """

    z: np.ndarray
    probs: np.ndarray
    y: np.ndarray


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
    """The draws as ArviZ reads them. With `by_member`, each member is a chain of `num_draws` draws.

    `ids` label the rows, which are otherwise numbered from 0.
    """
    z, probs, labels, *log_likelihood = _sampled(predictor, rows, y, num_draws, seed, by_member)
    observed = () if y is None else (y.numpy(), log_likelihood[0], ids)
    chains = predictor.plan.members if by_member else 1
    return to_arviz(z, probs, labels, predictor.task.names, *observed, chains=chains)  # type: ignore[misc]


@torch.no_grad()
def _sampled(
    predictor: Predictor, rows: Rows, y: Tensor | None, num_draws: int, seed: int, by_member: bool = False
) -> list[np.ndarray]:
    """The fields of `Draws` and, with labels, log p(y|z) [S, N]. Every row has its own noise."""
    network = predictor.network
    likelihood = network.likelihood
    members = predictor.plan.members
    total_draws = num_draws * members if by_member else num_draws

    def chunks() -> Iterator[Prediction]:
        for _, batch in predictor.predictions(rows, y=y):
            yield from batch.chunks(total_draws)

    def parts() -> Iterator[list[Tensor]]:
        start = 0
        for chunk in chunks():
            with seeded(derived_seed(seed, start, 0), predictor.device):
                if by_member or members == 1:
                    z = chunk.q.sample(torch.Size([num_draws])).transpose(0, 1).flatten(0, 1)
                else:
                    z = MemberMixture(chunk.q).sample((num_draws,))
            logits, sites = through_predictive(network, z, derived_seed(seed, start, 1))
            fields = [z, predictor.task.link(logits), likelihood.sampled_labels(sites)]
            if y is not None:  # Predictive's own traces hold a log_prob of 0
                logits = likelihood.logits(z, chunk.labels) / likelihood.temperature
                fields.append(likelihood.log_prob(logits, chunk.labels))
            yield fields
            start += len(chunk)

    return [whole.numpy() for whole in concat_chunks(parts(), len(rows), axis=1)]
