"""From examples to a fitted classifier: prepare, train, calibrate. A swap reuses the last two."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibrating import calibrate, validation_scores
from pyro_vbc.classifier import Classifier, NotFinite
from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.devices import pick_device, seeded
from pyro_vbc.errors import TrainingDiverged, listing
from pyro_vbc.objectives import make_elbo
from pyro_vbc.preparing import prepare
from pyro_vbc.training import distributed, loop
from pyro_vbc.training.batches import batches
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.compiling import compiled
from pyro_vbc.training.optimizers import make_optimizer
from pyro_vbc.training.svi import SVIStep


def fit(
    examples: Examples,
    config: Config,
    checkpoint: Path | None = None,
    log: Callable[[str], None] | None = None,
    before_training: Callable[[Classifier], None] | None = None,
) -> Classifier | None:
    """The fitted classifier; under torchrun, None on every rank but the first."""
    with seeded(config.seed, pick_device(config.device)), torch.enable_grad():
        folds, rows, y = prepare(examples, config, progress=log is not None)
        if before_training:
            before_training(folds[0])
        if log:
            log("\n".join(_summary(folds[0])))
        train(folds, rows, y, checkpoint, progress=log is not None)
        return None if distributed.rank() else calibrate(folds, rows, y)


def _summary(classifier: Classifier) -> list[str]:
    plan, task = classifier.plan, classifier.task
    augment = "" if plan.augment == "none" else f", {plan.augment}"
    return [
        *classifier.schema.summary(),
        f"{len(task.classes):,} {task.noun}: {listing(task.names, 5)}",
        f"rows: {classifier.describe_rows()}",
        f"{classifier.describe_model()}; {plan.epochs} epochs of {plan.optimizer}{augment} "
        f"on {classifier.device}",
    ]


def training_step(classifier: Classifier, rows: Rows, y: Tensor, steps: int) -> tuple[SVIStep, loop.Batches]:
    network, plan = classifier.network, classifier.plan
    epoch = partial(
        batches, rows, y, classifier.split["train"], steps, plan, network.encoder.stem, classifier.device
    )
    body = network.encoder.body.train()
    elbo = make_elbo(classifier.config.objective, plan.num_particles, network.max_plate_nesting)
    optimizer = make_optimizer(plan, network)
    fast = compiled(body, next(epoch(0))[0], plan.bfloat16) if plan.compile else None
    return SVIStep(network, elbo, optimizer, fast, plan.bfloat16), epoch


def train(
    folds: list[Classifier], rows: Rows, y: Tensor, path: Path | None = None, progress: bool = False
) -> None:
    """Trains the networks in place. A checkpoint at `path` is continued."""
    classifier = folds[0]
    config, plan, record = classifier.config, classifier.plan, classifier.record
    identity = config.to_json() | {
        "class_weight": repr(config.class_weight),
        "data": record["digest"],
        "format": 2,
    }
    del identity["device"]
    checkpoint = Checkpoint(path, identity) if path else None

    def validate() -> dict[str, float]:
        try:
            return validation_scores(folds, rows, y)
        except NotFinite:
            return {"val_nll": np.nan}

    # Folds take as many steps as the model itself, so that they overfit at the same pace.
    steps = max(1, len(classifier.split["train"]) // plan.batch_size)
    learners, epochs = zip(*(training_step(fold, rows, y, steps) for fold in folds), strict=True)
    try:
        history = loop.train(
            list(learners), list(epochs), steps, plan, validate, config.seed, checkpoint, progress
        )
    except TrainingDiverged as error:
        if checkpoint and checkpoint.path.exists():
            raise TrainingDiverged(f"{error}; the last good checkpoint is {checkpoint.path}") from None
        raise
    record |= {"history": history, "kept_epoch": loop.best_epoch(history) if plan.keep_best else len(history)}
