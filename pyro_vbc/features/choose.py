"""Chooses the encoder that suits some inputs, and fits its featurizer to them."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc import encoders
from pyro_vbc.data.examples import Examples, Inputs, holds_images
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema, with_subgroups
from pyro_vbc.encoders.headless import Headless, find_head
from pyro_vbc.encoders.spec import Backbone, DatasetStats, EncoderSpec
from pyro_vbc.encoders.stems import is_mostly_zero
from pyro_vbc.errors import InputError, listing
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.settings.config import Config
from pyro_vbc.utils.devices import has_bfloat16, pick_device

_KEPT_VALUES = 1 << 26
"""A dense table's stem output is computed once if it has no more values than this."""
_BFLOAT16_WEIGHTS = 1 << 22
"""A frozen backbone with fewer weights stays in float32."""


class FittedInputs(NamedTuple):
    """A featurizer, and what fitting it found out."""

    featurizer: Featurizer
    spec: EncoderSpec
    backbone: Backbone
    stats: DatasetStats
    rows: Rows
    """All rows, as the schema encodes them."""
    sampled: np.ndarray
    """The positions of the training rows from which the normalisation and the statistics were taken."""
    keeps_features: bool
    """Whether to run the stem on all rows once, in place of on each batch."""

    def for_training(self, progress: bool) -> Rows:
        """The rows as training reads them. This also fits the scaling of any backbone's features."""
        if not self.keeps_features:
            return self.rows
        return self.featurizer.features(self.rows, progress, fit_scaling_to=self.sampled)


def likely_encoder(config: Config, inputs: Inputs) -> EncoderSpec:
    """The encoder, judged by the kind of input alone. It says how to fit the schema, which may change it."""
    has_images = holds_images(inputs)
    stats = DatasetStats(images=has_images, text=not has_images)
    return encoders.choose(_encoder_setting(config), config.freeze, stats)


def fit_inputs(examples: Examples, config: Config, train: np.ndarray, num_classes: int = 0) -> FittedInputs:
    """Fits a featurizer to the examples at the positions `train`. They need no labels.

    With `num_classes`, the last layer of a frozen classifier of the user's own is found and left out.
    """
    schema = _fit_schema(examples, train, config, likely_encoder(config, examples.inputs))
    rows = schema.encode(examples.inputs, check_first=True)
    sampled = np.sort(np.random.default_rng(config.seed).permutation(train)[: rows.sample_size])
    sample = rows.take(sampled)
    stats = _describe(config, schema, sample, len(train))
    spec = encoders.choose(_encoder_setting(config), config.freeze, stats)
    if isinstance(schema, TableSchema) and max(schema.layout.category_sizes, default=0) > spec.max_levels:
        # This encoder keeps fewer categories than the likely one.
        schema = _fit_schema(examples, train, config, spec)
        rows = schema.encode(examples.inputs)
        sample = rows.take(sampled)

    sample = schema.averaged(sample, examples.metadata.units(len(rows))[sampled])
    preprocessing = spec.preprocessing(schema, spec.backbone_settings(), config.standardize)
    preprocessing.fit(sample)  # type: ignore[operator]
    example = preprocessing(sample[:4])
    backbone = _backbone(config, spec, schema, example, num_classes)
    device = pick_device(config.device)
    stem = spec.stem(preprocessing, backbone).to(device).eval()

    is_dense_table = not stats.images and not stats.mostly_zero
    keeps_features = spec.costly_stem or (is_dense_table and len(rows) * example.shape[1] <= _KEPT_VALUES)
    featurizer = Featurizer(schema, stem, device)
    stats = replace(stats, width=backbone.width)
    return FittedInputs(featurizer, spec, backbone, stats, rows, sampled, keeps_features)


def _fit_schema(examples: Examples, train: np.ndarray, config: Config, spec: EncoderSpec) -> Schema:
    training = examples if len(train) == len(examples) else examples[train]
    if holds_images(examples.inputs):
        image_schema = ImageSchema.fit(training.inputs, config.image_size, *spec.image_size(), spec.framing())
        return with_subgroups(image_schema, examples.inputs, config.subgroups)
    may_shift = config.standardize and not config.freeze
    schema = TableSchema.fit(
        training.inputs, spec.max_levels, may_shift, spec.read_text, training.labels, training.metadata.unit
    )
    return with_subgroups(schema, examples.inputs, config.subgroups)


def _describe(config: Config, schema: Schema, sample: Tensor, rows: int) -> DatasetStats:
    """The statistics of so many training rows that a sample of their inputs shows."""
    stats = DatasetStats(rows=rows, raw=not config.standardize)
    if isinstance(schema, TableSchema):
        has_only_numbers = not schema.layout.category_sizes and not schema.texts
        mostly_zero = has_only_numbers and is_mostly_zero(sample)
        return replace(stats, text=bool(schema.texts), columns=len(schema.fields), mostly_zero=mostly_zero)
    return replace(
        stats,
        images=True,
        channels=sample.shape[1],
        side=min(sample.shape[2:]),
        pixels=sample.dtype == torch.uint8 or bool(sample.min() >= 0 and sample.max() <= 1),
    )


def _backbone(
    config: Config, spec: EncoderSpec, schema: Schema, example: Tensor, num_classes: int
) -> Backbone:
    """Loads the encoder's backbone, and measures it on an `example` batch of preprocessed rows."""
    module = spec.backbone(download=True)
    head = ""
    if module is not None and config.freeze and not isinstance(config.encoder, str):
        _check_columns_unchanged(schema)
        head = find_head(module, example, num_classes)
    reads_text = isinstance(schema, TableSchema) and schema.texts
    width = spec.width if module is None or reads_text else _width(module, head, example)
    backbone = Backbone(module, spec.backbone_settings(), head, width)
    return backbone._replace(bfloat16=spec.costly_stem and _suits_bfloat16(backbone, config))


def _suits_bfloat16(backbone: Backbone, config: Config) -> bool:
    """By default the user's own module keeps its arithmetic, and so does a model too small to gain."""
    if (
        backbone.module is None
        or config.precision == "float32"
        or not has_bfloat16(pick_device(config.device))
    ):
        return False
    is_large = sum(weight.numel() for weight in backbone.module.parameters()) >= _BFLOAT16_WEIGHTS
    return config.precision == "bfloat16" or (backbone.settings is not None and is_large)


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
