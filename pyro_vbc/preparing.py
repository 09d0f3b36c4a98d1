"""Settles everything before the first step: the task, the split, the schema, the plan and the network."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from pyro_vbc import encoders, planning, registry
from pyro_vbc.analysis.leaks import leak_warning, leaking_columns
from pyro_vbc.building import build_network
from pyro_vbc.classifier import Classifier
from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples, holds_images
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.labels import labelled_only, warn_of_doubtful
from pyro_vbc.data.naming import as_stated
from pyro_vbc.data.rows import Rows, spaced
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.data.units import with_units
from pyro_vbc.devices import pick_device, to_device
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.encoders.headless import Headless, find_head
from pyro_vbc.encoders.kind import settle
from pyro_vbc.encoders.photos import with_backbone
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.interfaces import Prior
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.tasks import task_of
from pyro_vbc.training.split import split_rows

_SAMPLE_VALUES = 20_000_000
"""The size of the sample of training rows from which the normalisation and the defaults are taken."""
_KEPT_VALUES = 1 << 26
"""A dense table's stem output is computed once if it has no more values than this."""


def prepare(
    examples: Examples, config: Config, progress: bool = False, own_conformal: bool = True
) -> tuple[Classifier, Rows, Tensor]:
    """The untrained classifier, the encoded rows, and their labels.

    Without `own_conformal`, the conformal rows come from other data and none is set aside here.
    """
    for part in ("guide", "prior"):
        if isinstance(getattr(config, part), str):
            registry.find(part, getattr(config, part))
    examples = with_units(as_stated(_with_weight(labelled_only(examples)), config))
    task, images = task_of(examples), holds_images(examples.inputs)
    device, y = pick_device(config.device), task.encode(examples)
    config = with_backbone(config, examples.inputs)
    setting, may_shift = _encoder_setting(config), config.standardize and not config.freeze
    kind = encoders.choose(setting, config.freeze, {"images": images, "text": not images})
    warn_of_doubtful(task.names, examples.name)
    members = config.members or settle(kind.defaults, {"images": images, "rows": len(y)}).get("members", 1)
    sizes = config.val_size, config.conformal_size if own_conformal else 0
    strata = task.strata(y).numpy()
    split = split_rows(strata, *sizes, members > 1, config.seed, examples.extras, task.folds_can_conform)
    split |= {"source": examples.positions} if len(y) < examples.total else {}
    train = split["train"]
    inputs = examples.inputs if len(train) == len(y) else examples.inputs[train]
    schema = (
        ImageSchema.fit(inputs, config.image_size, *kind.image_size(), kind.framing())
        if images
        else TableSchema.fit(inputs, kind.max_levels, may_shift, kind.read_text)
    )
    del inputs  # it may be a copy of most of the data
    rows = schema.encode(examples.inputs, check_first=True)

    least = max(4, min(64, _KEPT_VALUES // rows.row_values))
    most = max(least, min(100_000, _SAMPLE_VALUES // rows.row_values))
    sampled = np.sort(np.random.default_rng(config.seed).permutation(train)[:most])
    sample = rows.take(sampled)
    facts = planning.describe(config, schema, task, sample, y[sampled], len(train))
    kind = encoders.choose(setting, config.freeze, facts)  # only now is `auto` settled
    if isinstance(schema, TableSchema) and max(schema.layout[2], default=0) > kind.max_levels:
        schema = TableSchema.fit(examples.inputs[train], kind.max_levels, may_shift, kind.read_text)
        sample = (rows := schema.encode(examples.inputs)).take(sampled)
    preprocessing = kind.preprocessing(schema, kind.own_preprocessing(), config.standardize)
    preprocessing.fit(sample)  # type: ignore[operator]
    backbone, sample_batch, head = kind.backbone(download=True), preprocessing(sample[:4]), ""
    if backbone is not None and config.freeze and not isinstance(config.encoder, str):
        _check_own_columns(schema)
        head = find_head(backbone, sample_batch, len(task.classes))
    facts["width"] = (
        _width(backbone, head, sample_batch) if backbone is not None and not facts.get("text") else kind.width
    )
    plan = replace(
        planning.make_plan(config, kind, task, facts), head=head, layers=task.layers(config, y[train])
    )

    stem = kind.stem(plan, preprocessing, backbone).to(device).eval()
    classifier = Classifier(
        config, plan, schema, task, build_network(config, plan, task, kind, stem, backbone)
    )
    classifier.profile.fit(sample)
    classifier.cell_limits.fit(rows.subset(train), bool(facts.get("mostly_zero")))
    classifier.remember_rows(rows, examples.extras["common"])
    if (weights := examples.extras.get("weight")) is not None and np.ptp(weights):
        classifier.sample_weight = torch.from_numpy(weights / weights.mean()).float()
    start(classifier, split, y)
    classifier.record |= {
        "digest": schema.digest(rows, y),
        "source_rows": examples.total,
        "grouped": "group" in examples.extras,
        "leaks": _leaks(schema, sample, y[sampled], examples.extras["unit"][sampled]),
    }
    small = not images and len(rows) * sample_batch.shape[1] <= _KEPT_VALUES
    if kind.costly_stem or (small and not facts["mostly_zero"]):
        rows = _through_stem(classifier.network.encoder, rows, sampled, device, progress and kind.costly_stem)
    return classifier, rows, y


@torch.no_grad()
def start(classifier: Classifier, split: dict[str, np.ndarray], y: Tensor) -> None:
    """Gives a classifier its rows, starts its likelihood from their labels, and moves it to its device."""
    config, task, network, y = classifier.config, classifier.task, classifier.network, y[split["train"]]
    weights, likelihood = config.class_weight, network.likelihood
    likelihood.start_from(y, None if weights is None else task.class_weights(weights, y))
    members = classifier.plan.members
    if "turn" in split:
        split["fold"] = split.pop("turn") % members
    aimed = classifier.plan.aim_head or "fold" in split
    if aimed and isinstance(likelihood, CategoricalLikelihood) and isinstance(network.prior, Prior):
        # Both terms of the loss then pull z the same way. An MLP's features start far smaller than the
        # noise, and a random head would waste its few steps.
        likelihood.head.weight.copy_(network.prior.directions())
        # A shared head that trained would learn each fold's rows from the other members, and give them away.
        likelihood.head.weight.requires_grad_("fold" not in split)
    if isinstance(weights, dict):  # JSON would turn its keys into text
        by_position = {task.index(label): float(weight) for label, weight in weights.items()}
        weights = [by_position.get(i, 1.0) for i in range(len(task.classes))]
    sizes = {"train": "train", "val": "validation", "conformal": "conformal"}
    classifier.split = split
    classifier.record = {
        "rows": {key: len(split.get(name, ())) for key, name in sizes.items()},
        "folds": members * ("fold" in split),
        "class_weight": weights,
    }
    classifier.to(pick_device(config.device))


def _leaks(schema: Schema, sample: Tensor, y: Tensor, units: np.ndarray) -> list[str]:
    """The columns that alone give the label, of which it warns. One row of each unit is looked at."""
    if not isinstance(schema, TableSchema):
        return []
    rows = np.unique(units, return_index=True)[1]
    leaks = leaking_columns(schema, sample.numpy()[rows], y.numpy()[rows])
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


def _with_weight(examples: Examples) -> Examples:
    """A row of weight 0 is as if it were not there."""
    weights = examples.extras.get("weight")
    return examples if weights is None or weights.all() else examples[np.flatnonzero(weights)]


def _check_own_columns(schema: Schema) -> None:
    """A trained network needs X's columns as they are, and the schema drops, expands and flags some."""
    columns = schema.columns if isinstance(schema, TableSchema) else []
    if changed := [column.name for column in columns if getattr(column, "has_gaps", True)]:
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
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"the encoder must return features [rows, width], not {found}")
    return features.shape[1]


@torch.no_grad()
def _through_stem(
    encoder: Encoder, rows: Rows, sampled: np.ndarray, device: torch.device, progress: bool
) -> Rows:
    """The stem never changes, so it runs once. A frozen backbone's features are standardised here."""
    stem, scaling = encoder.stem, getattr(encoder.stem, "scaling", None)
    first = stem if scaling is None else nn.Sequential(*list(stem.children())[:-1])
    step = encoder.chunk_rows(rows.take(slice(0, 1)).shape[1:], device)
    batches = tqdm(
        rows.batches(step), "frozen features", -(-len(rows) // step), disable=not progress, mininterval=2
    )
    values = torch.cat([first(to_device(batch, device)).cpu() for batch in batches])
    if scaling is not None:
        scaling.cpu().fit(values[spaced(sampled, 20_000)])
        values = scaling(values)
        scaling.to(device)
    return replace(Rows.of(values.numpy(), prepared=True), source=rows)
