"""Learns from a pool of unlabelled rows by variational EM, in which their class is a latent.

Each member infers its own q(y), from its own network and from the labels that it trains on. So no held-out
label reaches a member through the neighbour graph, or through another member's predictions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_vbc.calibration.held_out import validation_rows
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.targets import Beliefs
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import warn
from pyro_vbc.features.neighbours import neighbour_graph, neighbour_view
from pyro_vbc.fit.beliefs import inferred_shares, neighbour_weight, prior_shares, smoothed, with_shares
from pyro_vbc.fit.name_beliefs import joined_with_names, lack_labels, name_beliefs
from pyro_vbc.fit.prepare import Prepared
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.record import PoolRecord
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.loop import Callback
from pyro_vbc.training.train import train
from pyro_vbc.training.validation import validation_scores
from pyro_vbc.utils.devices import derived_seed
from pyro_vbc.utils.tensor_files import copied_state

MOST_ROWS = 50_000
"""A larger pool is sampled, since the time to find neighbours grows with the square of the rows."""
ROUNDS = 3
_MORE_ROUNDS = 2
_VERY_FEW_LABELS = 3
"""With fewer labels a class, the network still gains from more rounds."""
_STEPS = 100
"""The fewest SVI steps in a round."""
_BATCH_ROWS = 128


def with_pool(
    prepared: Prepared, pools: Sequence[Examples], held_out: Sequence[Rows], progress: bool
) -> Prepared:
    """Adds the unlabelled rows, apart from those that are also among the labelled or the `held_out` rows.

    A held-out row must be as new to the network as the rows that it will be given later.
    """
    data, featurizer = prepared.data, prepared.featurizer
    if not pools:
        return prepared
    if not prepared.task.is_multiclass:
        warn(f"{sum(map(len, pools)):,} rows have no label and are left out: label sets cannot use them")
        return prepared
    pool = Rows.joined([featurizer.schema.encode(part.inputs, Missing()) for part in pools])
    labelled = np.concatenate([rows.hashes() for rows in (data.encoded_rows, *held_out)])
    sampled = np.sort(np.random.default_rng(prepared.engine.config.seed).permutation(len(pool))[:MOST_ROWS])
    kept = sampled[~np.isin(pool.subset(sampled).hashes(), labelled)]
    if not len(kept):
        return prepared
    size = len(pool) - len(sampled) + len(kept)
    pool = pool.subset(kept)
    data = replace(
        data, pool=featurizer.features(pool, progress) if data.rows.prepared else pool, pool_size=size
    )
    prepared.summary.profile_source(data)
    return replace(prepared, data=data)


def learn_from_pool(prepared: Prepared, progress: bool, callbacks: Sequence[Callback]) -> PoolRecord:
    """Trains the network further. It gets its old weights back if validation finds no gain."""
    engine, data = prepared.engine, prepared.data
    assert data.pool is not None
    network = engine.network
    held_out = validation_rows(engine, data)
    supervised = copied_state(network)
    before = validation_scores(engine, held_out)
    view = neighbour_view(prepared.featurizer, data.rows, data.pool)
    graph = neighbour_graph(view)
    from_names = _said_by_names(prepared, view, graph)
    labels_a_class = len(data) / len(engine.task.classes)
    rounds = ROUNDS + _MORE_ROUNDS if labels_a_class < _VERY_FEW_LABELS else ROUNDS
    for number in range(rounds):
        # A round improves the network about as much as twice the labels would.
        weight = neighbour_weight(labels_a_class * 2**number)
        seed = derived_seed(engine.config.seed, number, 1)
        of_round = [_in_round(callback, number + 1) for callback in callbacks]
        beliefs, shares = _e_step(engine, data, graph, weight, from_names)
        believed = data.with_pool_believed(beliefs)
        train(engine, believed, plan_of_round(engine, believed), seed, progress=progress, callbacks=of_round)
    # The network's base rates are now those of all rows that it has trained on.
    frequencies = network.likelihood.frequencies
    frequencies.lerp_(frequencies.new_tensor(shares), len(data.pool) / (len(data) + len(data.pool)))

    after = validation_scores(engine, held_out)
    helped = (
        not after or after["val_nll"] < before["val_nll"] or after["val_accuracy"] > before["val_accuracy"]
    )
    accuracies = (before.get("val_accuracy"), after.get("val_accuracy"))
    record = PoolRecord(data.pool_size, distributed.from_first_rank(helped), *accuracies)
    if not record.helped:
        network.load_state_dict(supervised)
        warn(record.describe())
    return record


def _said_by_names(prepared: Prepared, view: Tensor, graph: sparse.csr_array) -> np.ndarray | None:
    """[N, C] probabilities for the labelled rows, the names and the pool. None if the names add nothing."""
    names, data = prepared.names, prepared.data
    if names is None or len(names.classes) < len(prepared.task.classes):
        return None
    # Beside a labelled text, a name has taught all that it can as a row.
    if not names.are_captions and not lack_labels(data, len(names.classes)).any():
        return None
    return name_beliefs(view, graph, view[len(data) - len(names.classes) : len(data)])


def _e_step(
    engine: Engine,
    data: TrainingSet,
    graph: sparse.csr_array,
    weight: float,
    from_names: np.ndarray | None,
) -> tuple[list[Beliefs], np.ndarray]:
    """Each member's q(y) for the pool, and the pool's class shares [C]."""
    assert data.pool is not None
    all_rows = Rows.joined([data.rows, data.pool])
    y, members = data.y.numpy(), engine.plan.members
    by_member = [_probs_at_mean(engine, index, all_rows) for index in range(members)]
    if from_names is not None:
        by_member = joined_with_names(by_member, from_names, data)
    by_member = [
        smoothed(graph, probs, weight, (labelled, y[labelled]))[len(data) :]
        for probs, labelled in zip(by_member, data.epoch_rows(members), strict=True)
    ]
    random_rows = data.split.at_random(data.split.train)
    prior = prior_shares(np.bincount(y[random_rows], minlength=len(engine.task.classes)))
    shares = inferred_shares(np.stack([probs.mean(0) for probs in by_member]), prior)
    rescaled = map(with_shares, by_member, shares)
    return [Beliefs.of(torch.from_numpy(probs)) for probs in rescaled], shares.mean(0)


@torch.no_grad()
def _probs_at_mean(engine: Engine, index: int, rows: Rows) -> np.ndarray:
    """[N, C], one member's probabilities at the mean of z, which take a single draw's time."""
    member = engine.member(index) if engine.plan.members > 1 else engine
    return member.outputs(rows, lambda batch: [batch.probs_at_means], ood=False)[0]


def plan_of_round(engine: Engine, believed: TrainingSet) -> Plan:
    """The fit's plan, cut down to about `_STEPS` steps or one epoch."""
    plan = engine.plan
    epoch_rows = min(map(len, believed.epoch_rows(plan.members)))
    batch_size = max(plan.batch_size, min(_BATCH_ROWS, epoch_rows // _STEPS))
    steps = max(1, epoch_rows // batch_size)
    return replace(
        plan,
        epochs=max(1, round(_STEPS / steps)),
        batch_size=batch_size,
        # In the ELBO, more particles only lessen the noise. The paper's objective depends on their number.
        num_particles=plan.num_particles if engine.config.objective == "paper" else 1,
        lr_drops=(),
        balancing=0.0,
        keep_best=False,
        patience=1.0,
        compile=False,
    )


def _in_round(callback: Callback, number: int) -> Callback:
    return lambda epoch: callback(epoch | {"pool_round": number})
