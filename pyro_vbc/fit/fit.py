"""From examples to a fitted classifier: screen, prepare, train, calibrate. A swap reuses the last two."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pyro.infer import ELBO
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_representatives
from pyro_vbc.data.raters import packed
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import Split
from pyro_vbc.errors import InputError, TrainingDiverged, listing
from pyro_vbc.fit.calibrate import calibrate
from pyro_vbc.fit.conformalize import OutsideRows
from pyro_vbc.fit.folds import Labelled, folds_of, validation_scores
from pyro_vbc.fit.fresh_rows import fresh_rows, without_test_rows
from pyro_vbc.fit.pool import Pool, encode_pool
from pyro_vbc.fit.prepare import Prepared, prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.fit.unlabelled import learn_from_pool
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.predictor.engine import NotFinite
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.training import distributed, loop
from pyro_vbc.training.batches import batches
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.compiling import compiled
from pyro_vbc.training.optimizers import make_optimizer
from pyro_vbc.training.svi import SVIStep
from pyro_vbc.utils.devices import pick_device, seeded
from pyro_vbc.utils.threads import threads_for_fitting

Log = Callable[[str], None]


def fit(
    examples: Examples,
    config: Config,
    log: Log | None = None,
    callbacks: Sequence[loop.Callback] = (),
    split: Split | None = None,
) -> Predictor:
    """Prepares, trains and calibrates a predictor. By default it splits the labelled rows itself."""
    examples = screen(examples, config)
    prepared = begin(examples, config, progress=log is not None, split=split)
    pool = encode_pool(prepared.predictor, examples, prepared.rows, progress=log is not None)
    fitted = finish(prepared, log=log, callbacks=callbacks, pool=pool)
    assert fitted is not None
    return fitted


def begin(
    examples: Examples,
    config: Config,
    progress: bool = False,
    set_aside_conformal: bool = True,
    split: Split | None = None,
) -> Prepared:
    """Runs `prepare` on screened examples, under the config's seed.

    Between `begin` and `finish`, a caller may check more rows against the untrained predictor.
    """
    with seeded(config.seed, pick_device(config.device)), torch.enable_grad(), threads_for_fitting():
        return prepare(examples, config, progress, set_aside_conformal, split)


def outside_rows(predictor: Predictor, calibration: Examples, test: Examples | None = None) -> OutsideRows:
    """Encodes labelled rows that serve as the conformal rows and as nothing else.

    `test` are rows that were held out of the training data, and so must not calibrate either.
    """
    calibration = fresh_rows([predictor], calibration)
    if test is not None:
        calibration = without_test_rows(predictor.schema, calibration, test)
    return OutsideRows(
        predictor.schema.encode(calibration.inputs, check_first=True),
        predictor.task.encode(calibration),
        group_representatives(calibration, predictor.record.grouped),
    )


def finish(
    prepared: Prepared,
    checkpoint: Path | None = None,
    outside: OutsideRows | None = None,
    log: Log | None = None,
    callbacks: Sequence[loop.Callback] = (),
    pool: Pool | None = None,
) -> Predictor | None:
    """Trains and calibrates the prepared predictor. Under torchrun, only the first rank gets it back."""
    predictor, rows, y = prepared
    if outside is not None:
        counts = replace(predictor.record.rows, conformal=len(outside.y))
        predictor.record = replace(predictor.record, rows=counts)
    if log:
        log("\n".join(_summary(predictor, pool)))
    threads = threads_for_fitting(_work_per_step(predictor, rows))
    with seeded(predictor.config.seed, predictor.device), torch.enable_grad(), threads:
        train(predictor, rows, y, checkpoint, log is not None, callbacks)
        if pool:
            learn_from_pool(predictor, rows, y, pool, progress=log is not None)
        if log and predictor.record.pool and predictor.record.pool.helped:
            log(predictor.record.pool.describe())
        return None if distributed.rank() else calibrate(predictor, rows, y, outside)


def _work_per_step(predictor: Predictor, rows: Rows) -> int:
    return predictor.plan.batch_size * predictor.work_per_row(rows.take(slice(0, 1)), rows.prepared)


def _summary(predictor: Predictor, pool: Pool | None) -> list[str]:
    plan, task = predictor.plan, predictor.task
    used = {plan.augment: plan.augment != "none", "AugMix": plan.augmix, "mixup": plan.mixup}
    augment = "".join(f", {name}" for name, is_on in used.items() if is_on)
    return [
        *predictor.schema.summary(),
        f"{len(task.classes):,} {task.noun}: {listing(task.names, 5)}",
        f"rows: {predictor.record.describe_rows()}" + (f", {pool.total:,} unlabelled" if pool else ""),
        f"{predictor.describe_model()}; {plan.epochs} epochs of {plan.optimizer}{augment} "
        f"on {predictor.device}",
    ]


def training_step(predictor: Predictor, rows: Rows, y: Tensor) -> tuple[SVIStep, loop.Batches, int]:
    """The SVI step, a function that gives an epoch's batches, and the number of steps in an epoch."""
    network, plan = predictor.network, predictor.plan
    indices = [predictor.split.of_member(index).train for index in range(plan.members)]
    steps = max(1, min(map(len, indices)) // plan.batch_size)
    weights = predictor.sample_weight.cpu().numpy()
    labels = packed(y, predictor.answers.cpu()) if len(predictor.answers) else y
    epoch_batches = partial(
        batches, rows, labels, indices, steps, plan, network.encoder.stem, predictor.device, weights
    )
    body = network.encoder.body.train()
    elbo = _elbo(predictor)
    optimizer = make_optimizer(plan, network)
    compiled_body = None
    if plan.compile:
        example = next(epoch_batches(0, 0))[0]
        compiled_body = compiled(body, example, plan.bfloat16)
    has_unknown_labels = bool(y.isnan().any())
    step = SVIStep(network, elbo, optimizer, compiled_body, plan.bfloat16, has_unknown_labels)
    return step, epoch_batches, steps


def _elbo(predictor: Predictor) -> ELBO:
    network, objective = predictor.network, predictor.config.objective
    if not (network.prior.latent_shapes or network.likelihood.latent_shapes):
        return make_elbo(objective, predictor.plan.num_particles, network.max_plate_nesting)
    if objective == "paper":
        raise InputError("the objective 'paper' has no term for global latents: use the objective 'elbo'")
    # One particle after the other, so that a part's `latents` need not broadcast over them.
    return make_elbo(objective, predictor.plan.num_particles, network.max_plate_nesting, vectorize=False)


def _identity(predictor: Predictor) -> dict[str, Any]:
    """What a checkpoint must share with this fit in order to continue it. The device may differ."""
    config = predictor.config
    identity = config.to_json() | {"class_weight": repr(config.class_weight), "data": predictor.record.digest}
    split = replace(predictor.split, weightless=None)  # those rows take no part in training
    arrays = (*split.arrays().values(), predictor.sample_weight.cpu().numpy())
    identity["split"] = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    del identity["device"]
    return identity


def train(
    predictor: Predictor,
    rows: Rows,
    y: Tensor,
    path: Path | None = None,
    progress: bool = False,
    callbacks: Sequence[loop.Callback] = (),
) -> None:
    """Trains the network in place. A checkpoint at `path` is continued."""
    config, plan = predictor.config, predictor.plan
    checkpoint = Checkpoint(path, _identity(predictor)) if path else None
    folds = folds_of(predictor)
    data = Labelled(rows, y, predictor.sample_weight, predictor.answers)

    def validate() -> dict[str, float]:
        try:
            return validation_scores(predictor, folds, data)
        except NotFinite:
            return {"val_nll": np.nan}

    try:
        step = training_step(predictor, rows, y)
        work = _work_per_step(predictor, rows)
        history = loop.train(*step, plan, validate, config.seed, checkpoint, progress, callbacks, work)
    except TrainingDiverged as error:
        if checkpoint and checkpoint.path.exists():
            raise TrainingDiverged(f"{error}; the last good checkpoint is {checkpoint.path}") from None
        raise
    predictor.record = replace(predictor.record, history=history, kept_epoch=loop.kept_epoch(history, plan))
