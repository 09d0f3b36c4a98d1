"""Learns from unlabelled rows by variational EM, in which their class is a latent.

Each member infers its own q(y), from its own network and from the labels that it trains on. So no held-out
label reaches a member through the neighbour graph, or through another member's predictions.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import NO_FOLD
from pyro_vbc.errors import warn
from pyro_vbc.fit.folds import Labelled, folds_of, validation_scores
from pyro_vbc.fit.infer_labels import inferred_shares, neighbour_graph, prior_shares, smoothed, with_shares
from pyro_vbc.fit.pool import Pool
from pyro_vbc.fit.stem_output import neighbour_view
from pyro_vbc.inference import beliefs
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.record import PoolRecord
from pyro_vbc.training import distributed, loop
from pyro_vbc.training.batches import batches
from pyro_vbc.training.optimizers import make_optimizer
from pyro_vbc.training.svi import SVIStep
from pyro_vbc.utils.devices import derived_seed
from pyro_vbc.utils.tensor_files import copied_state

ROUNDS = 3
_STEPS = 100
"""The fewest SVI steps in a round."""
_BATCH_ROWS = 128
_LABELLED_SHARE = 0.2
"""The labelled rows are repeated until they are at least this share of an epoch."""


def learn_from_pool(predictor: Predictor, rows: Rows, y: Tensor, pool: Pool, progress: bool = False) -> None:
    """Trains the network further, in place. It gets its old weights back if validation finds no gain."""
    network = predictor.network
    folds = folds_of(predictor)
    validate = partial(
        validation_scores, predictor, folds, Labelled(rows, y, predictor.sample_weight, predictor.answers)
    )
    supervised = copied_state(network)
    before = validate()
    all_rows = Rows.joined([rows, pool.rows])
    graph = neighbour_graph(neighbour_view(predictor, rows, pool.rows))
    for number in range(ROUNDS):
        pool_beliefs, shares = _e_step(predictor, all_rows, y, graph)
        labels = torch.cat([beliefs.from_labels(y, len(shares)), *pool_beliefs])
        _m_step(predictor, all_rows, labels, len(y), derived_seed(predictor.config.seed, number, 1), progress)
    # The network's base rates are now those of all rows that it has trained on.
    frequencies = network.likelihood.frequencies
    frequencies.lerp_(frequencies.new_tensor(shares), len(pool.rows) / len(all_rows))
    after = validate()
    helped = (
        not after or after["val_nll"] < before["val_nll"] or after["val_accuracy"] > before["val_accuracy"]
    )
    accuracies = (before.get("val_accuracy"), after.get("val_accuracy"))
    record = PoolRecord(pool.total, distributed.from_first_rank(helped), *accuracies)
    predictor.record = replace(predictor.record, pool=record)
    if not record.helped:
        network.load_state_dict(supervised)
        warn(record.describe())


def _smoothed_by_member(
    predictor: Predictor, all_rows: Rows, y: Tensor, graph: sparse.csr_array
) -> list[np.ndarray]:
    """Each member's probabilities for the pool, whose rows follow the labelled ones."""
    by_member = []
    for index in range(predictor.plan.members):
        train = predictor.split.of_member(index).train
        probs = _probs_at_mean(predictor, index, all_rows)
        by_member.append(smoothed(graph, probs, train, y.numpy()[train])[len(y) :])
    return by_member


def _e_step(
    predictor: Predictor, all_rows: Rows, y: Tensor, graph: sparse.csr_array
) -> tuple[list[Tensor], np.ndarray]:
    """Each member's q(y) for the pool, and the pool's class shares [C]."""
    by_member = _smoothed_by_member(predictor, all_rows, y, graph)
    split = predictor.split
    # A row without a fold was chosen, and says nothing of how common its class is.
    drawn = split.train if split.fold is None else split.train[split.fold != NO_FOLD]
    prior = prior_shares(np.bincount(y[drawn], minlength=len(predictor.task.classes)))
    shares = inferred_shares(np.stack([probs.mean(0) for probs in by_member]), prior)
    rescaled = map(with_shares, by_member, shares)
    return [beliefs.from_probs(torch.from_numpy(probs)) for probs in rescaled], shares.mean(0)


@torch.no_grad()
def _probs_at_mean(predictor: Predictor, index: int, rows: Rows) -> np.ndarray:
    """[N, C], one member's probabilities at the mean of z, which take a single draw's time."""
    engine = predictor.member(index) if predictor.plan.members > 1 else predictor
    likelihood = predictor.network.likelihood
    return engine.outputs(rows, lambda batch: [likelihood.logits(batch.embedding).softmax(-1)], ood=False)[0]


def _m_step(
    predictor: Predictor, all_rows: Rows, labels: Tensor, num_labelled: int, seed: int, progress: bool
) -> None:
    """SVI on all rows. `labels` holds those of the labelled rows, and then each member's q(y)."""
    network, members = predictor.network, predictor.plan.members
    pool = np.arange(num_labelled, len(all_rows))
    indices = []
    for index in range(members):
        train = predictor.split.of_member(index).train
        repeats = max(1, round(_LABELLED_SHARE * len(pool) / len(train)))
        indices.append(np.concatenate([np.tile(train, repeats), pool + index * len(pool)]))
    # The pool stands in the rows once for each member, as it does in the labels.
    rows = all_rows.subset(np.concatenate([np.arange(num_labelled), np.tile(pool, members)]))
    weights = predictor.sample_weight.cpu().numpy()
    if len(weights):
        weights = np.append(weights, np.ones(len(rows) - num_labelled))

    epoch_rows = min(map(len, indices))
    batch_size = max(predictor.plan.batch_size, min(_BATCH_ROWS, epoch_rows // _STEPS))
    steps = max(1, epoch_rows // batch_size)
    plan = replace(
        predictor.plan,
        epochs=max(1, round(_STEPS / steps)),
        lr_drops=(),
        keep_best=False,
        patience=1.0,
    )
    elbo = make_elbo(predictor.config.objective, 1, network.max_plate_nesting, vectorize=False)
    step = SVIStep(network, elbo, make_optimizer(plan, network), bfloat16=plan.bfloat16, unknowns=False)
    epoch = partial(
        batches, rows, labels, indices, steps, plan, network.encoder.stem, predictor.device, weights
    )
    loop.train(step, epoch, steps, plan, dict, seed, progress=progress)
