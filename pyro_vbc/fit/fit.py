"""From examples to a fitted classifier: screen, prepare, train, learn from any pool, and calibrate."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pyro_vbc.calibration.calibrate import Calibration, calibrate
from pyro_vbc.calibration.fresh_rows import conformal_set, fresh_rows, without_test_rows
from pyro_vbc.calibration.held_out import Roles, roles_in_fit
from pyro_vbc.calibration.selected_rows import warn_if_block_selected, warn_if_selected
from pyro_vbc.calibration.true_classes import infer_true_classes
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.splits import Split
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import DataWarning, listing
from pyro_vbc.fit.absent_classes import absent_classes_left_out
from pyro_vbc.fit.from_names import starts_from_names, with_stand_in_labels, without_stand_ins
from pyro_vbc.fit.label_noise import train_and_check_noise
from pyro_vbc.fit.pool import learn_from_pool, with_pool
from pyro_vbc.fit.prepare import ChooseSplit, Prepared, prepare, split_examples
from pyro_vbc.fit.screen import screen
from pyro_vbc.predictor.predictor import Predictor, TrainingLabels
from pyro_vbc.predictor.shortfall import lacking_at_usual_bounds, shortfall_note
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task
from pyro_vbc.training import loop
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.train import train, work_per_step
from pyro_vbc.utils.devices import pick_device, seeded
from pyro_vbc.utils.threads import threads_for_fitting


@dataclass(frozen=True)
class Monitor:
    """How a fit shows and saves its progress. None of this changes its result."""

    log: Callable[[str], None] | None = None
    """Takes lines for the user. With it, there is a progress bar too."""
    callbacks: Sequence[loop.Callback] = ()
    checkpoint: Path | None = None
    resumes: bool = True
    """Whether to continue from a checkpoint that is there already."""

    @property
    def shows_progress(self) -> bool:
        return self.log is not None


QUIET = Monitor()


def fit(
    examples: Examples,
    config: Config,
    monitor: Monitor = QUIET,
    calibration: Examples | None = None,
    test: Examples | None = None,
    choose_split: ChooseSplit = split_examples,
) -> Predictor:
    """Fits a classifier to the examples.

    `calibration` rows take the place of the conformal rows.
    `test` rows are only checked, and kept out of the pool and of the calibration rows.
    """
    if starts_from_names(examples, config):
        stand_ins = with_stand_in_labels(examples, config, monitor.shows_progress)
        if monitor.log:
            monitor.log("no labels: the rows that are most typical of each name stand in as training rows")
        return without_stand_ins(fit(stand_ins, config, monitor, calibration, test))
    examples = screen(examples, config)
    if calibration is not None:
        choose_split = _split_without_conformal_rows
    with fitting(config):
        prepared = prepare(examples, config, choose_split, monitor.shows_progress)
    # A fault in the calibration rows or the test rows must show before training.
    outside = None if calibration is None else _outside_rows(prepared, calibration, test)
    held_out = [] if test is None else [_test_rows(prepared, test)]
    if outside is not None:
        held_out.append(outside.rows)
        counts = replace(prepared.record.rows, conformal=len(outside))
        prepared = replace(prepared, record=replace(prepared.record, rows=counts))
    prepared = with_pool(prepared, examples.pools, held_out, monitor.shows_progress)
    with fitting(config):
        predictor = calibrated(trained(prepared, monitor), outside)
    if monitor.log and (note := shortfall_note(lacking_at_usual_bounds(predictor))):
        monitor.log(note)
    return predictor


@contextmanager
def fitting(config: Config) -> Iterator[None]:
    """The config's seed, gradients whatever the caller has set, and threads that do not spin."""
    with seeded(config.seed, pick_device(config.device)), torch.enable_grad(), threads_for_fitting():
        yield


def trained(prepared: Prepared, monitor: Monitor = QUIET) -> Prepared:
    """Trains the network on the labelled rows and then on any pool, and records how that went."""
    engine, data = prepared.engine, prepared.data
    if prepared.names:
        data = data.with_rows_for_all(prepared.names.rows, prepared.names.classes, engine.plan.members)
    log = monitor.log or (lambda line: None)
    log("\n".join(_summary(prepared)))
    checkpoint = None
    if monitor.checkpoint:
        checkpoint = Checkpoint(monitor.checkpoint, _identity(prepared), monitor.resumes)
    progress, callbacks = monitor.shows_progress, monitor.callbacks

    def train_by(plan: Plan, checkpoint: Checkpoint | None) -> loop.History:
        return train(engine, data, plan, engine.config.seed, checkpoint, progress, callbacks)

    with threads_for_fitting(work_per_step(engine, data)), absent_classes_left_out(engine.network, data):
        history = train_and_check_noise(engine, data, train_by, checkpoint)
        pool = (
            None if data.pool is None else learn_from_pool(replace(prepared, data=data), progress, callbacks)
        )
    if pool and pool.helped:
        log(pool.describe())
    kept_epoch = loop.kept_epoch(history, engine.plan)
    record = replace(
        prepared.record, history=history, kept_epoch=kept_epoch, pool=pool or prepared.record.pool
    )
    return replace(prepared, record=record)


def calibrated(prepared: Prepared, outside: TrainingSet | None = None) -> Predictor:
    """Calibrates the trained network, and joins it with all that the fit has found out."""
    engine, data = prepared.engine, prepared.data
    held_out = roles_in_fit(engine, data, outside)
    with threads_for_fitting(work_per_step(engine, data)):
        calibration = calibrate(engine, held_out, prepared.summary)
    _check_random_sample(calibration, held_out, has_outside_rows=outside is not None)
    labels = TrainingLabels(
        weights=data.weights,
        quality=calibration.label_quality,
        true_classes=infer_true_classes(engine, held_out.validation),
        items=torch.from_numpy(prepared.items),
    )
    record = replace(prepared.record, **calibration.choices)
    return Predictor(calibration.engine, prepared.summary, labels, data.split, record)


def _check_random_sample(calibration: Calibration, held_out: Roles, has_outside_rows: bool) -> None:
    """Warns if the rows that the promises rest on look selected by a model."""
    engine, data = calibration.engine, held_out.validation[0].data
    if not has_outside_rows:
        warn_if_block_selected(calibration.label_quality.cpu().numpy(), engine.task.strata(data.y).numpy())
        return
    usual = [rows.predict_sample().expected_error for rows in held_out.validation if len(rows.sample)]
    if usual:
        outside_errors = engine.steps.drift.expected_errors.cpu().numpy()
        warn_if_selected(outside_errors, torch.cat(usual).cpu().numpy(), "the calibration data")


def _split_without_conformal_rows(examples: Examples, task: Task, config: Config, members: int) -> Split:
    return split_examples(examples, task, replace(config, conformal_size=0), members)


def _outside_rows(prepared: Prepared, calibration: Examples, test: Examples | None) -> TrainingSet:
    schema = prepared.featurizer.schema
    calibration = fresh_rows([prepared], calibration)
    if test is not None:
        calibration = without_test_rows(schema, calibration, test)
    return conformal_set(calibration, schema, prepared.task, prepared.record.grouped)


def _test_rows(prepared: Prepared, test: Examples) -> Rows:
    """Raises whatever measuring these rows would raise. Their warnings come when they are measured."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        if not test.is_screened:  # the split keeps copies of training rows out of the rows that it holds out
            test = fresh_rows([prepared], test)
        prepared.task.encode(test)
        return prepared.featurizer.schema.encode(test.inputs, Missing(), check_first=True)


def _summary(prepared: Prepared) -> list[str]:
    engine, task, plan = prepared.engine, prepared.task, prepared.engine.plan
    used = {plan.augment: plan.augment != "none", "AugMix": plan.augmix, "mixup": plan.mixup}
    augment = "".join(f", {name}" for name, is_on in used.items() if is_on)
    rows = f"rows: {prepared.record.describe_rows()}"
    if prepared.data.pool is not None:
        rows += f", {prepared.data.pool_size:,} unlabelled"
    return [
        *prepared.featurizer.schema.summary(),
        f"{len(task.classes):,} {task.noun}: {listing(task.names, 5)}",
        rows,
        f"{engine.describe_model()}; {plan.epochs} epochs of {plan.optimizer}{augment} on {engine.device}",
    ]


def _identity(prepared: Prepared) -> dict[str, Any]:
    """What a checkpoint must share with this fit in order to continue it. The device may differ."""
    config, data = prepared.engine.config, prepared.data
    identity = config.to_json() | {"class_weight": repr(config.class_weight), "data": prepared.record.digest}
    # Rows of weight 0 take no part in training, and whether a row is chosen shows in its role.
    arrays = list(replace(data.split, weightless=None, chosen=None).arrays().values())
    if data.weights is not None:
        arrays.append(data.weights.numpy())
    identity["split"] = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    # Another release may plan otherwise for the same settings. The fields that are reset follow the device.
    plan = replace(prepared.engine.plan, bfloat16=False, frozen_in_bfloat16=False)
    identity["plan"] = zlib.crc32(repr(plan).encode())
    del identity["device"]
    return identity
