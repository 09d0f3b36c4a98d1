"""Settles everything before the first step: the split, the schema, the networks and the recipe."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from pyro_vbc import registry
from pyro_vbc.config import CUSTOM, Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import LabelSchema, labelled_only
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema, holds_images
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.encoders import backbones
from pyro_vbc.encoders.headless import Headless, find_head
from pyro_vbc.encoders.stems import is_mostly_zero
from pyro_vbc.errors import InputError, listing
from pyro_vbc.interfaces import Prior
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.runs import defaults
from pyro_vbc.runs.blueprint import (
    Blueprint,
    build_network,
    build_preprocessing,
    build_stem,
    outside_module,
    standardizes,
)
from pyro_vbc.runs.calibrating import Trial, spaced
from pyro_vbc.runs.parts import Parts
from pyro_vbc.runs.predictor import chunk_rows, shared_noise
from pyro_vbc.runs.targets import chain_layers, class_weights
from pyro_vbc.training.devices import to_device
from pyro_vbc.training.recipe import Recipe
from pyro_vbc.training.split import Split, split_rows

_SAMPLE_VALUES = 20_000_000
"""Size of the sample of training rows from which the normalisation and the defaults are taken."""
_KEPT_VALUES = 1 << 26
"""A dense table's stem output is computed once if it has no more values than this."""


@dataclass(frozen=True)
class Setup:
    """Everything that is settled before the first step."""

    config: Config
    parts: Parts
    schema: Schema
    preprocessing: dict[str, Any] | None
    blueprint: Blueprint
    recipe: Recipe
    split: Split
    trials: list[Trial]
    rows: Rows
    prepared: bool
    """The rows have been through the stem."""
    y: Tensor
    noise: Tensor
    digest: str

    def summary(self) -> list[str]:
        split, recipe, labels = self.split, self.recipe, self.schema.labels
        judged = (
            f"{len(split.folds)}-fold cross-validation" if split.folds else f"{len(split.val):,} validation"
        )
        augment = "" if recipe.augment == "none" else f", {recipe.augment}"
        return [
            *self.schema.inputs.summary(),
            f"{len(labels.classes):,} {'labels' if labels.multilabel else 'classes'}: "
            + listing(labels.names, 5),
            f"rows: {len(split.train):,} training, {judged}, {len(split.conformal):,} conformal",
            f"{self.config.guide} guide, {self.config.prior} prior, {self.blueprint.encoder} encoder, "
            f"k = {self.blueprint.dim}; {recipe.epochs} epochs of "
            f"{recipe.optimizer}{augment} on {self.noise.device}",
        ]


def set_up(
    examples: Examples, config: Config, parts: Parts, device: torch.device, progress: bool = False
) -> Setup:
    for kind in ("guide", "prior"):
        if not getattr(config, kind).startswith(CUSTOM):
            registry.find(kind, getattr(config, kind))
    examples = labelled_only(examples)
    labels, images = LabelSchema.fit(examples), holds_images(examples.inputs)
    defaults.check_encoder(config, images)
    y = labels.encode(examples)
    split = split_rows(
        y.numpy(), config.val_size, config.conformal_size, is_cheap(config, images), config.seed
    )
    preprocessing = (
        backbones.preprocessing(config.encoder) if config.encoder.startswith(backbones.PREFIX) else None
    )
    schema = Schema(defaults.fit_input_schema(examples.inputs[split.train], config, preprocessing), labels)
    rows = schema.encode(examples.inputs, check_first=True)

    most = max(64, min(100_000, _SAMPLE_VALUES // rows.take(slice(0, 1)).numel()))
    sampled = np.sort(np.random.default_rng(config.seed).permutation(split.train)[:most])
    sample = rows.take(sampled)
    first = build_preprocessing(schema, config, preprocessing)
    if standardizes(config) and not preprocessing:
        first.fit(sample)
    outside = outside_module(config.encoder, parts, pretrained=True)
    seen = first(sample[: 4 if images else max(64, min(4096, _SAMPLE_VALUES // getattr(first, "width", 1)))])
    head = ""
    if outside is not None and config.freeze and config.encoder.startswith(CUSTOM):
        _check_own_columns(schema)
        head = find_head(outside, seen[:4], len(labels.classes))
        outside = Headless(outside, head) if head else outside
    blueprint = defaults.choose_blueprint(
        config, schema, parts, seen, len(split.train), _width(outside, seen)
    )
    blueprint = replace(blueprint, head=head)
    if labels.multilabel:
        blueprint = replace(blueprint, layers=chain_layers(config, parts.partition, labels, y[split.train]))
    recipe = defaults.choose_recipe(config, blueprint, schema, sample, y[sampled], len(split.train))

    digest = digest_of(rows, y)
    stem = build_stem(blueprint, first, outside).to(device).eval()
    small = not images and len(rows) * seen.shape[1] <= _KEPT_VALUES
    prepared = blueprint.frozen or (small and not is_mostly_zero(seen))
    if prepared:
        rows = _through_stem(stem, rows, sampled, device, progress and blueprint.frozen)
    trials = []
    folds = [(np.setdiff1d(split.train, fold), fold) for fold in split.folds]
    for train_rows, val_rows in [(split.train, split.val), *folds]:
        network = build_network(blueprint, config, schema, parts, stem, outside)
        network.likelihood.start_from(
            y[train_rows], class_weights(parts.class_weight, labels, y[split.train])
        )
        if (blueprint.frozen or blueprint.encoder == "mlp") and not labels.multilabel:
            aim_head(network)
        if parts.adapt:
            parts.adapt(network, len(train_rows))
        trials.append(Trial(network.to(device), train_rows, val_rows))
    noise = shared_noise(config.num_draws, blueprint.dim).to(device)
    return Setup(
        config,
        parts,
        schema,
        preprocessing,
        blueprint,
        recipe,
        split,
        trials,
        rows,
        prepared,
        y,
        noise,
        digest,
    )


def _check_own_columns(schema: Schema) -> None:
    """A trained network needs X's columns as they are, and the schema drops, expands and flags some."""
    columns = schema.inputs.columns if isinstance(schema.inputs, TableSchema) else []
    if changed := [column.name for column in columns if column.kind != "number" or column.has_gaps]:
        raise InputError(
            f"the columns {listing(changed)} would not reach your frozen network as they are: "
            "pass the array of numbers that it expects, with no empty cell"
        )


def is_cheap(config: Config, images: bool) -> bool:
    """Whether the model can afford cross-validation."""
    return config.freeze or not images


def digest_of(rows: Rows, y: Tensor, most_values: int = _SAMPLE_VALUES) -> str:
    """Of all labels, and of evenly spaced rows."""
    chosen = spaced(np.arange(len(rows)), max(64, most_values // rows.take(slice(0, 1)).numel()))
    digest = hashlib.sha256(y.numpy().tobytes() + str(len(rows)).encode())
    for batch in rows.subset(chosen).batches(1024):
        digest.update(batch.contiguous().numpy().tobytes())
    return digest.hexdigest()


@torch.no_grad()
def aim_head(network: VariationalClassifier) -> None:
    """Start the head at the prior's directions, so that both terms of the loss pull z the same way.

    An MLP's features start far smaller than the noise, and a random head would waste its few steps.
    """
    if isinstance(network.prior, Prior):
        network.likelihood.get_parameter("head.weight").copy_(network.prior.directions())


@torch.no_grad()
def _width(outside: nn.Module | None, seen: Tensor) -> int:
    if outside is None:
        return 0
    was_training = outside.training
    try:
        features = outside.eval()(seen[:4])
    except RuntimeError as error:
        raise InputError(
            f"the encoder failed on a batch of the shape {tuple(seen[:4].shape)}: {error}"
        ) from error
    outside.train(was_training)
    if not isinstance(features, Tensor) or features.ndim != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"the encoder must return features [rows, width], not {found}")
    return features.shape[1]


@torch.no_grad()
def _through_stem(
    stem: nn.Module, rows: Rows, sampled: np.ndarray, device: torch.device, progress: bool
) -> Rows:
    """The stem never changes, so it runs once. A frozen backbone's features are standardised here."""
    head, last = (stem[:-1], stem[-1]) if isinstance(stem, nn.Sequential) else (stem, None)
    step = chunk_rows(rows, stem, device)
    batches = tqdm(
        rows.batches(step), "frozen features", -(-len(rows) // step), disable=not progress, mininterval=2
    )
    values = torch.cat([head(to_device(batch, device)).cpu() for batch in batches])
    if last is not None:
        last.cpu().fit(values[spaced(sampled, 20_000)])  # type: ignore[operator]
        values = last(values)
        last.to(device)
    return Rows.of(values.numpy())
