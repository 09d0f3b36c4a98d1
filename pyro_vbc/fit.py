"""From examples to a fitted classifier: prepare, train, calibrate. A swap reuses the last two."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibrating import calibrate, validation_scores, validators_of
from pyro_vbc.classifier import Classifier, NotFinite
from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.units import independent_rows
from pyro_vbc.devices import pick_device, seeded
from pyro_vbc.errors import TrainingDiverged, listing
from pyro_vbc.evaluation.fresh import fresh_rows, without_test_rows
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
    calibration: Examples | None = None,
    callbacks: Sequence[loop.Callback] = (),
    test: Examples | None = None,
) -> Classifier | None:
    """The fitted classifier; under torchrun, None on every rank but the first.

    `calibration` are labelled rows that serve as the conformal rows and as nothing else.
    `test` are rows that were held out of the examples, and so must not calibrate either.
    """
    with seeded(config.seed, pick_device(config.device)), torch.enable_grad():
        classifier, rows, y = prepare(examples, config, log is not None, own_conformal=calibration is None)
        conformal = None
        if calibration is not None:
            calibration = fresh_rows([classifier], calibration)
            if test is not None:
                calibration = without_test_rows(classifier.schema, calibration, test)
            held = classifier.schema.encode(calibration.inputs, check_first=True)
            conformal = (
                held,
                classifier.task.encode(calibration),
                independent_rows(calibration, "group" in examples.extras),
            )
            classifier.record["rows"]["conformal"] = len(calibration)
        if before_training:
            before_training(classifier)
        if log:
            log("\n".join(_summary(classifier)))
        train(classifier, rows, y, checkpoint, log is not None, callbacks)
        return None if distributed.rank() else calibrate(classifier, rows, y, conformal)


def _summary(classifier: Classifier) -> list[str]:
    plan, task = classifier.plan, classifier.task
    used = {plan.augment: plan.augment != "none", "AugMix": plan.augmix, "mixup": plan.mixup}
    augment = "".join(f", {name}" for name, is_on in used.items() if is_on)
    return [
        *classifier.schema.summary(),
        f"{len(task.classes):,} {task.noun}: {listing(task.names, 5)}",
        f"rows: {classifier.describe_rows()}",
        f"{classifier.describe_model()}; {plan.epochs} epochs of {plan.optimizer}{augment} "
        f"on {classifier.device}",
    ]


def training_step(classifier: Classifier, rows: Rows, y: Tensor) -> tuple[SVIStep, loop.Batches, int]:
    """The step, the batches for it, and their number in an epoch."""
    network, plan = classifier.network, classifier.plan
    indices = [classifier.fold(index)["train"] for index in range(plan.members)]
    steps = max(1, min(map(len, indices)) // plan.batch_size)
    stem, weights = network.encoder.stem, classifier.sample_weight.cpu().numpy()
    epoch = partial(batches, rows, y, indices, steps, plan, stem, classifier.device, weights)
    body = network.encoder.body.train()
    elbo = make_elbo(classifier.config.objective, plan.num_particles, network.max_plate_nesting)
    optimizer = make_optimizer(plan, network)
    fast = compiled(body, next(epoch(0, 0))[0], plan.bfloat16) if plan.compile else None
    return SVIStep(network, elbo, optimizer, fast, plan.bfloat16, bool(y.isnan().any())), epoch, steps


def train(
    classifier: Classifier,
    rows: Rows,
    y: Tensor,
    path: Path | None = None,
    progress: bool = False,
    callbacks: Sequence[loop.Callback] = (),
) -> None:
    """Trains the network in place. A checkpoint at `path` is continued."""
    config, plan, record = classifier.config, classifier.plan, classifier.record
    identity = config.to_json() | {"class_weight": repr(config.class_weight), "data": record["digest"]}
    drawn = (*classifier.split.values(), classifier.sample_weight.cpu().numpy())
    identity["split"] = zlib.crc32(b"".join(part.tobytes() for part in drawn))
    del identity["device"]
    checkpoint = Checkpoint(path, identity) if path else None
    validators = validators_of(classifier)

    def validate() -> dict[str, float]:
        try:
            return validation_scores(validators, rows, y)
        except NotFinite:
            return {"val_nll": np.nan}

    try:
        history = loop.train(
            *training_step(classifier, rows, y), plan, validate, config.seed, checkpoint, progress, callbacks
        )
    except TrainingDiverged as error:
        if checkpoint and checkpoint.path.exists():
            raise TrainingDiverged(f"{error}; the last good checkpoint is {checkpoint.path}") from None
        raise
    record |= {"history": history, "kept_epoch": loop.kept_epoch(history, plan)}
