"""Trains a network by SVI. A fit, a swap and each round on a pool all train here."""

import math
from collections.abc import Sequence
from functools import partial

from pyro.infer import ELBO

from pyro_vbc.calibration.held_out import validation_rows
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import InputError, TrainingDiverged
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.predictor.engine import Engine, NotFinite
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import loop
from pyro_vbc.training.batches import batches
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.compiling import compiled
from pyro_vbc.training.optimizers import make_optimizer
from pyro_vbc.training.svi import SVIStep
from pyro_vbc.training.validation import validation_scores


def train(
    engine: Engine,
    data: TrainingSet,
    plan: Plan,
    seed: int,
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
    callbacks: Sequence[loop.Callback] = (),
) -> loop.History:
    """Trains the engine's network by the plan's recipe, from the weights that it has now."""
    held_out = validation_rows(engine, data)

    def validate() -> dict[str, float]:
        try:
            return validation_scores(engine, held_out)
        except NotFinite:
            return {"val_nll": math.nan}

    try:
        step = training_step(engine, data, plan)
        work = work_per_step(engine, data)
        return loop.train(*step, plan, validate, seed, checkpoint, progress, callbacks, work)
    except TrainingDiverged as error:
        if checkpoint and checkpoint.path.exists():
            raise TrainingDiverged(f"{error}; the last good checkpoint is {checkpoint.path}") from None
        raise


def work_per_step(engine: Engine, data: TrainingSet) -> int:
    """Roughly how many multiply-adds a step takes."""
    return engine.plan.batch_size * engine.work_per_row(data.rows.take(slice(0, 1)), data.rows.prepared)


def training_step(engine: Engine, data: TrainingSet, plan: Plan) -> tuple[SVIStep, loop.Batches, int]:
    """The SVI step, a function that gives an epoch's batches, and the number of steps in an epoch."""
    network = engine.network
    steps = max(1, min(map(len, data.epoch_rows(plan.members))) // plan.batch_size)
    epoch_batches = partial(batches, data, steps, plan, network.encoder.stem, engine.device)
    body = network.encoder.body.train()
    elbo = _elbo(engine, plan.num_particles)
    optimizer = make_optimizer(plan, network)
    compiled_body = None
    if plan.compile:
        example = next(epoch_batches(0, 0))[0]
        compiled_body = compiled(body, example, plan.bfloat16)
    return SVIStep(network, elbo, optimizer, compiled_body, plan.bfloat16), epoch_batches, steps


def _elbo(engine: Engine, num_particles: int) -> ELBO:
    network, objective = engine.network, engine.config.objective
    if not (network.prior.latent_shapes or network.likelihood.latent_shapes):
        return make_elbo(objective, num_particles, network.max_plate_nesting)
    if objective == "paper":
        raise InputError("the objective 'paper' has no term for global latents: use the objective 'elbo'")
    # One particle after the other, so that a part's `latents` need not broadcast over them.
    return make_elbo(objective, num_particles, network.max_plate_nesting, vectorize=False)
