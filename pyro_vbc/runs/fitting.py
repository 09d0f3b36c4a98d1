"""From examples to a fitted run. The estimator and the command line both call `fit`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.schema import Schema
from pyro_vbc.errors import TrainingDiverged
from pyro_vbc.runs.calibrating import Trial, calibrate, validation_scores
from pyro_vbc.runs.parts import Parts
from pyro_vbc.runs.predictor import NotFinite
from pyro_vbc.runs.run import Run
from pyro_vbc.runs.setup import Setup, set_up
from pyro_vbc.runs.targets import saved_class_weight
from pyro_vbc.training import distributed, loop
from pyro_vbc.training.batches import Batches
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.compiling import compiled
from pyro_vbc.training.devices import pick_device, seeded
from pyro_vbc.training.objectives import make_elbo
from pyro_vbc.training.svi import Loss, SVIStep


def fit(
    examples: Examples,
    config: Config,
    parts: Parts | None = None,
    checkpoint: Path | None = None,
    log: Callable[[str], None] | None = None,
    before_training: Callable[[Schema], None] | None = None,
) -> Run | None:
    """The fitted run; under torchrun, None on every rank but the first."""
    device = pick_device(config.device)
    with seeded(config.seed, device), torch.enable_grad():
        setup = set_up(examples, config, parts or Parts(), device, progress=log is not None)
        if before_training:
            before_training(setup.schema)
        if log:
            log("\n".join(setup.summary()))
        history = train(setup, checkpoint, progress=log is not None)
        return None if distributed.rank() else finish(setup, history)


def learner(setup: Setup, trial: Trial) -> loop.Learner:
    network, recipe, config = trial.network, setup.recipe, setup.config
    # Folds take as many steps as the model itself, so that they overfit at the same pace.
    steps = max(1, len(setup.split.train) // recipe.batch_size)
    stem = nn.Identity() if setup.prepared else network.encoder.stem
    batches = Batches(setup.rows, setup.y, trial.train, steps, recipe, stem, setup.noise.device)
    body = network.encoder.body.train()
    optimizer = recipe.make_optimizer(network, body[0] if recipe.backbone_rate != 1 else None)  # type: ignore[index]
    elbo = make_elbo(config.objective, recipe.num_particles, network.max_plate_nesting)
    encode = compiled(body, next(batches(0))[0], recipe.bfloat16) if recipe.compile else body
    loss = Loss(network, elbo, encode, recipe.bfloat16)
    return loop.Learner(network, optimizer, SVIStep(loss, optimizer), batches)


def train(setup: Setup, path: Path | None, progress: bool) -> loop.History:
    """Trains the setup's networks in place. A checkpoint at `path` is continued."""
    identity = asdict(setup.config) | {"class_weight": repr(setup.parts.class_weight), "data": setup.digest}
    del identity["device"]
    checkpoint = Checkpoint(path, identity) if path else None

    def validate() -> dict[str, float]:
        try:
            return validation_scores(setup.trials, setup.rows, setup.y, setup.noise, setup.prepared)
        except NotFinite:
            return {"val_nll": np.nan}

    learners = [learner(setup, trial) for trial in setup.trials]
    try:
        return loop.train(learners, setup.recipe, validate, setup.config.seed, checkpoint, progress)
    except TrainingDiverged as error:
        if checkpoint and checkpoint.path.exists():
            raise TrainingDiverged(f"{error}; the last good checkpoint is {checkpoint.path}") from None
        raise


def finish(setup: Setup, history: loop.History) -> Run:
    state, rule = calibrate(
        setup.trials, setup.split.conformal, setup.rows, setup.y, setup.noise, setup.prepared, setup.config
    )
    training = {
        "recipe": asdict(setup.recipe),
        "rows": {name: len(getattr(setup.split, name)) for name in ("train", "val", "conformal")},
        "folds": len(setup.split.folds),
        "kept_epoch": loop.best_epoch(history) if setup.recipe.keep_best else len(history),
        "threshold": asdict(rule) if rule else None,
        "class_weight": saved_class_weight(setup.parts.class_weight, setup.schema.labels),
        "digest": setup.digest,
        "history": history,
    }
    return Run(setup.config, setup.blueprint, setup.schema, state, setup.preprocessing, training)
