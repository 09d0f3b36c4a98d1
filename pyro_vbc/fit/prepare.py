"""Settles everything before the first step: the task, the split, the schema, the plan and the network."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc import encoders
from pyro_vbc.data.examples import Examples, holds_images
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.labels import warn_of_doubtful_classes
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.splits import Split, split_rows
from pyro_vbc.data.tables.schema import TableSchema, with_subgroups
from pyro_vbc.encoders.headless import Headless, find_head
from pyro_vbc.encoders.spec import DatasetStats, EncoderSpec, resolve_defaults
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.fit import defaults
from pyro_vbc.fit.default_backbones import with_backbone, with_sentence_model
from pyro_vbc.fit.label_noise import encode_answers, items_of_rows, raters_of
from pyro_vbc.fit.leaks import leak_warning, leaking_columns
from pyro_vbc.fit.stem_output import through_stem
from pyro_vbc.inference.base import Prior
from pyro_vbc.plugins import registry
from pyro_vbc.plugins.custom import likelihood_class
from pyro_vbc.predictor.build import build_network
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.record import RowCounts, TrainingRecord
from pyro_vbc.priors._directions import spread_directions
from pyro_vbc.settings.config import PARTS, Config
from pyro_vbc.tasks import task_of
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import pick_device

_SAMPLE_VALUES = 20_000_000
"""The size of the sample of training rows from which the normalisation and the defaults are taken."""
_KEPT_VALUES = 1 << 26
"""A dense table's stem output is computed once if it has no more values than this."""


class Prepared(NamedTuple):
    """An untrained predictor, with all encoded rows and their labels."""

    predictor: Predictor
    rows: Rows
    y: Tensor


class _Inputs(NamedTuple):
    """How the inputs are read, and which encoder reads them."""

    spec: EncoderSpec
    schema: Schema
    rows: Rows
    sampled: np.ndarray
    """The positions of some training rows, from which the normalisation and the defaults are taken."""
    sample: Tensor
    """Those rows, with their rare numbers averaged."""
    stats: DatasetStats


def prepare(
    examples: Examples,
    config: Config,
    progress: bool = False,
    set_aside_conformal: bool = True,
    split: Split | None = None,
) -> Prepared:
    """Builds an untrained predictor, and encodes the screened examples. Draws from torch's global generator.

    Without `set_aside_conformal`, the conformal rows come from other data and none is set aside here.
    With a `split`, the rows keep the roles that it gives them.
    """
    for part in PARTS:
        if isinstance(getattr(config, part), str):
            registry.find(part, getattr(config, part))
    task = task_of(examples)
    y = task.encode(examples)
    has_label_noise = likelihood_class(config).has_label_noise()
    of_labels = {"ranks": task.ranks(config), "raters": raters_of(examples, task, has_label_noise)}
    device = pick_device(config.device)
    config = with_backbone(config, examples.inputs)
    config = with_sentence_model(config, examples.inputs, len(y) / len(task.classes))

    # The choice of encoder depends on the schema, and the schema on the encoder.
    # So the encoder is first guessed from the kind of input alone.
    has_images = holds_images(examples.inputs)
    guessed_spec = encoders.choose(
        _encoder_setting(config), config.freeze, DatasetStats(images=has_images, text=not has_images)
    )
    warn_of_doubtful_classes(task.names, examples.name)
    split = split or _split(examples, config, guessed_spec, task, y, set_aside_conformal)
    inputs = _read_inputs(examples, config, guessed_spec, task, y, split.train)
    predictor, input_width = _build(config, task, inputs, y[split.train], device, of_labels)
    start(predictor, split, y)
    _describe_rows(predictor, examples, inputs, y)

    spec, rows = inputs.spec, inputs.rows
    is_small_table = (
        not has_images and not inputs.stats.mostly_zero and len(rows) * input_width <= _KEPT_VALUES
    )
    if spec.costly_stem or is_small_table:
        rows = through_stem(predictor, rows, progress and spec.costly_stem, fit_scaling_to=inputs.sampled)
    return Prepared(predictor, rows, y)


def _split(
    examples: Examples, config: Config, spec: EncoderSpec, task: Task, y: Tensor, set_aside_conformal: bool
) -> Split:
    stats = DatasetStats(images=holds_images(examples.inputs), rows=len(y))
    members = config.members or resolve_defaults(spec.defaults, stats).get("members", 1)
    split = split_rows(
        task.strata(y).numpy(),
        config.val_size,
        config.conformal_size if set_aside_conformal else 0,
        members > 1,
        config.seed,
        examples.extras,
        folds_can_conform(task, config),
    )
    source = examples.positions if len(y) < examples.total else None
    return replace(split, source=source, weightless=examples.weightless)


def folds_can_conform(task: Task, config: Config) -> bool:
    """The members share the likelihood. One of the user's own may learn each fold's rows from the others."""
    return task.folds_can_conform and isinstance(config.likelihood, str)


def _read_inputs(
    examples: Examples, config: Config, guessed_spec: EncoderSpec, task: Task, y: Tensor, train: np.ndarray
) -> _Inputs:
    """Fits the schema to the training rows, encodes all rows, and settles the encoder."""
    schema = _fit_schema(examples, train, config, guessed_spec)
    rows = schema.encode(examples.inputs, check_first=True)
    min_rows = max(4, min(64, _KEPT_VALUES // rows.row_values))
    max_rows = max(min_rows, min(100_000, _SAMPLE_VALUES // rows.row_values))
    sampled = np.sort(np.random.default_rng(config.seed).permutation(train)[:max_rows])
    sample = rows.take(sampled)
    stats = defaults.describe(config, schema, task, sample, y[sampled], len(train))
    spec = encoders.choose(_encoder_setting(config), config.freeze, stats)
    if isinstance(schema, TableSchema) and max(schema.layout.category_sizes, default=0) > spec.max_levels:
        # This encoder keeps fewer categories than the one that was guessed.
        schema = _fit_schema(examples, train, config, spec)
        rows = schema.encode(examples.inputs)
        sample = rows.take(sampled)
    return _Inputs(
        spec, schema, rows, sampled, schema.averaged(sample, examples.extras["unit"][sampled]), stats
    )


def _fit_schema(examples: Examples, train: np.ndarray, config: Config, spec: EncoderSpec) -> Schema:
    training = examples if len(train) == len(examples) else examples[train]
    if holds_images(examples.inputs):
        image_schema = ImageSchema.fit(training.inputs, config.image_size, *spec.image_size(), spec.framing())
        return with_subgroups(image_schema, examples.inputs, config.subgroups)
    may_shift = config.standardize and not config.freeze
    schema = TableSchema.fit(
        training.inputs, spec.max_levels, may_shift, spec.read_text, training.labels, training.extras["unit"]
    )
    return with_subgroups(schema, examples.inputs, config.subgroups)


def _build(
    config: Config,
    task: Task,
    inputs: _Inputs,
    y_train: Tensor,
    device: torch.device,
    of_labels: dict[str, Any],
) -> tuple[Predictor, int]:
    """The predictor with new weights, and the width of a row after preprocessing.

    `of_labels` are the fields of the plan that the labels alone decide.
    """
    spec, schema = inputs.spec, inputs.schema
    preprocessing = spec.preprocessing(schema, spec.backbone_settings(), config.standardize)
    preprocessing.fit(inputs.sample)  # type: ignore[operator]
    backbone = spec.backbone(download=True)
    example = preprocessing(inputs.sample[:4])
    head = ""
    width = spec.width
    if backbone is not None and config.freeze and not isinstance(config.encoder, str):
        _check_columns_unchanged(schema)
        head = find_head(backbone, example, len(task.classes))
    if backbone is not None and not inputs.stats.text:
        width = _width(backbone, head, example)
    plan = defaults.make_plan(config, spec, task, replace(inputs.stats, width=width))
    plan = replace(plan, head=head, layers=task.layers(config, y_train), **of_labels)
    stem = spec.stem(plan, preprocessing, backbone).to(device).eval()
    network = build_network(config, plan, task, spec, stem, backbone)
    return Predictor(config, plan, schema, task, network), example.shape[1]


def _describe_rows(predictor: Predictor, examples: Examples, inputs: _Inputs, y: Tensor) -> None:
    """Stores what the drift check, the gates and the leak warning need to know of the rows."""
    schema, rows, sampled = inputs.schema, inputs.rows, inputs.sampled
    predictor.profile.fit(inputs.sample)
    predictor.background.fit(inputs.sample, predictor.task.strata(y[sampled]))
    predictor.cell_limits.fit(rows.subset(predictor.split.train), inputs.stats.mostly_zero)
    predictor.remember_rows(rows, examples.extras)
    predictor.answers = encode_answers(examples, predictor.task, predictor.plan.raters).to(predictor.device)
    if "answers" in examples.extras:
        predictor.items = predictor.items.new_tensor(items_of_rows(examples))
    weights = examples.extras.get("weight")
    if weights is not None and np.ptp(weights):
        predictor.sample_weight = predictor.sample_weight.new_tensor(weights / weights.mean())
    predictor.record = replace(
        predictor.record,
        digest=schema.digest(rows, y),
        source_rows=examples.total,
        grouped="group" in examples.extras,
        leaks=_leaks(schema, rows.subset(sampled), y[sampled], examples.extras["unit"][sampled]),
    )


@torch.no_grad()
def start(predictor: Predictor, split: Split, y: Tensor) -> None:
    """Gives a new predictor its split, starts its likelihood from the labels, and moves it to its device."""
    config, task, network = predictor.config, predictor.task, predictor.network
    split = split.dealt_to(predictor.plan.members)
    has_folds = split.fold is not None
    y = y[split.train]
    weights = config.class_weight
    likelihood = network.likelihood
    likelihood.start_from(y, None if weights is None else task.class_weights(weights, y))
    network.num_rows = len(split.train)
    if predictor.plan.aim_head or has_folds:
        # Both terms of the loss then pull z the same way. An MLP's features start far smaller than the
        # noise, and a random head would waste its few steps.
        for weight in likelihood.aim(_head_directions(network.prior)):
            # A shared head that trained would learn each fold's rows from the other members.
            weight.requires_grad_(not has_folds)
    if isinstance(weights, dict):  # JSON would turn its keys into text
        by_position = {task.index(label): float(weight) for label, weight in weights.items()}
        weights = [by_position.get(i, 1.0) for i in range(len(task.classes))]
    predictor.split = split
    predictor.record = TrainingRecord(
        rows=RowCounts(len(split.train), len(split.validation), len(split.conformal)),
        folds=predictor.plan.members if has_folds else 0,
        class_weight=weights,
    )
    predictor.to(pick_device(config.device))


def _head_directions(prior: Prior) -> Tensor:
    """[C, k] unit vectors for the head: the prior's directions, if those tell the classes apart.

    A prior that learns its directions may start with all of them at 0, or alike.
    """
    directions = prior.directions()
    lengths = directions.norm(dim=1, keepdim=True)
    units = directions if lengths.allclose(torch.ones(())) else directions / lengths
    if lengths.min() > 0 and (units - units.mean(0)).norm(dim=1).mean() > 0.3:
        return units
    return spread_directions(*directions.shape)


def _leaks(schema: Schema, sample: Rows, y: Tensor, group_ids: np.ndarray) -> list[str]:
    """Finds the columns that alone give the label, and warns of them. Only one row of each group counts."""
    if not isinstance(schema, TableSchema):
        return []
    rows = np.unique(group_ids, return_index=True)[1]
    leaks = leaking_columns(schema, sample.take(rows).numpy(), y.numpy()[rows])
    if leaks:
        warn(leak_warning(leaks))
    return leaks


def _encoder_setting(config: Config) -> Any:
    if config.text_encoder is None:
        return config.encoder
    if config.encoder not in ("auto", "text") or config.freeze:
        raise InputError(
            "text_encoder has an encoder of its own, and is always frozen: leave encoder and freeze out"
        )
    return f"text:{config.text_encoder}"


def _check_columns_unchanged(schema: Schema) -> None:
    """Refuses columns that the schema would drop, expand or flag. A trained network needs them unchanged."""
    columns = schema.columns if isinstance(schema, TableSchema) else []
    changed = [column.name for column in columns if getattr(column, "has_gaps", True)]
    if changed:
        raise InputError(
            f"the columns {listing(changed)} would not reach your frozen network as they are: "
            "pass the array of numbers that it expects, with no empty cell"
        )


@torch.no_grad()
def _width(backbone: nn.Module, head: str, sample_batch: Tensor) -> int:
    """The number of features that the backbone gives, or that go into its layer `head`."""
    backbone = Headless(copy.deepcopy(backbone), head) if head else backbone
    was_training = backbone.training
    try:
        features = backbone.eval()(sample_batch)
    except RuntimeError as error:
        raise InputError(
            f"the encoder failed on a batch of the shape {tuple(sample_batch.shape)}: {error}"
        ) from error
    backbone.train(was_training)
    if not isinstance(features, Tensor) or features.ndim != 2:
        returned = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"the encoder must return features [rows, width], not {returned}")
    return features.shape[1]
