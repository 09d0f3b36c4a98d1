"""Draws through `pyro.infer.Predictive`, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.evaluation.inference_data import to_arviz
from pyro_vbc.inference.distributions import MemberMixture
from pyro_vbc.inference.latents import Latents
from pyro_vbc.predictor.prediction import Prediction, through_predictive
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.utils.devices import chunk_values, concat_chunks, derived_seed, seeded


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
    latents : dict of ndarray
        For each global latent of the prior and the likelihood, its draws, of the shape (S, ...).
    """

    z: np.ndarray
    probs: np.ndarray
    y: np.ndarray
    latents: dict[str, np.ndarray] = field(default_factory=dict)


def sample(predictor: Predictor, rows: Rows, num_draws: int, seed: int) -> Draws:
    latents = _global_draws(predictor, num_draws, seed)
    z, probs, labels = _sampled(predictor, rows, None, latents, num_draws, seed)
    return Draws(z, probs, labels, _as_arrays(latents))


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
    chains = predictor.plan.members if by_member else 1
    latents = _global_draws(predictor, chains * num_draws, seed)
    z, probs, labels, *log_likelihood = _sampled(predictor, rows, y, latents, num_draws, seed, by_member)
    prior = _from_prior(predictor, len(rows), num_draws, seed)
    return to_arviz(
        {"z": z, "probs": probs, "y": labels} | _as_arrays(latents),
        {"z": prior.z, "probs": prior.probs, "y": prior.y} | prior.latents,
        predictor.task.names,
        y=None if y is None else y.numpy(),
        log_likelihood=log_likelihood[0] if log_likelihood else None,
        ids=ids,
        chains=chains,
    )


def _global_draws(predictor: Predictor, num_draws: int, seed: int, from_prior: bool = False) -> Latents:
    network = predictor.network
    of_prior = network.prior.draw_latents(num_draws, derived_seed(seed, 2), from_prior)
    return of_prior | network.likelihood.draw_latents(num_draws, derived_seed(seed, 3), from_prior)


def _as_arrays(latents: Latents) -> dict[str, np.ndarray]:
    return {name: draws.cpu().numpy() for name, draws in latents.items()}


@torch.no_grad()
def _from_prior(predictor: Predictor, num_rows: int, num_draws: int, seed: int) -> Draws:
    """Draws from the model alone, in which z follows the marginal prior p(z) and no input is read."""
    network = predictor.network
    latents = _global_draws(predictor, num_draws, seed, from_prior=True)
    priors = network.prior.given({name: latents[name] for name in network.prior.latent_shapes}).each_draw()
    marginals = [prior.marginal(network.likelihood.frequencies) for prior in priors]
    chunk_rows = max(1, chunk_values(predictor.device) // (num_draws * len(predictor.task.classes)))

    def parts() -> Iterator[list[Tensor]]:
        for start in range(0, num_rows, chunk_rows):
            shape = (num_draws // len(marginals), min(chunk_rows, num_rows - start))
            with seeded(derived_seed(seed, start, 4), predictor.device):
                z = torch.cat([marginal.sample(shape) for marginal in marginals])
            logits, sites = through_predictive(network, z, derived_seed(seed, start, 5), latents)
            yield [z, predictor.task.link(logits), network.likelihood.sampled_labels(sites)]

    z, probs, labels = (whole.numpy() for whole in concat_chunks(parts(), num_rows, axis=1))
    return Draws(z, probs, labels, _as_arrays(latents))


@torch.no_grad()
def _sampled(
    predictor: Predictor,
    rows: Rows,
    y: Tensor | None,
    latents: Latents,
    num_draws: int,
    seed: int,
    by_member: bool = False,
) -> list[np.ndarray]:
    """z, the probabilities, the drawn labels and, given y, log p(y|z) [S, N]. Each row has its own noise."""
    network = predictor.network
    likelihood = network.likelihood.given({name: latents[name] for name in network.likelihood.latent_shapes})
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
            logits, sites = through_predictive(network, z, derived_seed(seed, start, 1), latents)
            fields = [z, predictor.task.link(logits), likelihood.sampled_labels(sites)]
            if y is not None:  # Predictive's own traces hold a log_prob of 0
                logits = likelihood.logits(z, chunk.labels) / likelihood.temperature
                fields.append(likelihood.log_prob(logits, chunk.labels))
            yield fields
            start += len(chunk)

    return [whole.numpy() for whole in concat_chunks(parts(), len(rows), axis=1)]
