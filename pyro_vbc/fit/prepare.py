"""Settles everything before the first step: the task, the split, the featurizer, the plan and the network."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples, holds_images
from pyro_vbc.data.labels import warn_of_doubtful_classes
from pyro_vbc.data.raters import items_of_rows
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.splits import Split, split_rows
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.encoders.spec import DatasetStats, resolve_defaults
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.choose import fit_inputs, likely_encoder
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.features.names import NamedRows, named_rows
from pyro_vbc.fit import defaults
from pyro_vbc.fit.leaks import warn_of_leaks
from pyro_vbc.fit.raters import encode_answers, raters_of
from pyro_vbc.inference.base import Prior
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import registry
from pyro_vbc.plugins.checks import check_guide_suits_prior
from pyro_vbc.plugins.custom import likelihood_class
from pyro_vbc.predictor.build import build_network
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.record import RowCounts, TrainingRecord
from pyro_vbc.predictor.row_summary import RowSummary
from pyro_vbc.priors._directions import spread_directions
from pyro_vbc.settings.classes import has_attributes
from pyro_vbc.settings.config import PARTS, Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks import task_of
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.devices import pick_device

_RANDOM_HEAD_LENGTH = 0.5
"""About the length of a random head's rows. A convolutional network learns worse behind longer ones."""


@dataclass(frozen=True)
class Prepared:
    """An untrained network, and all that training and calibration need."""

    engine: Engine
    featurizer: Featurizer
    data: TrainingSet
    summary: RowSummary
    record: TrainingRecord
    """As far as it is known before training."""
    items: np.ndarray
    """As in `TrainingLabels`."""
    names: NamedRows | None = None

    @property
    def task(self) -> Task:
        return self.engine.task


ChooseSplit = Callable[[Examples, Task, Config, int], Split]
"""The screened examples, their task, the config and the number of members -> the role of each row."""


def split_examples(examples: Examples, task: Task, config: Config, members: int) -> Split:
    """Chooses the role of each screened row."""
    # The members share the likelihood. One of the user's own may learn each fold's rows from the others.
    folds_can_conform = task.folds_can_conform and isinstance(config.likelihood, str)
    strata = task.strata(task.encode(examples)).numpy()
    sizes = (config.val_size, config.conformal_size)
    split = split_rows(strata, *sizes, members > 1, config.seed, examples.metadata, folds_can_conform)
    source = examples.positions if len(examples) < examples.total else None
    return replace(split, source=source, weightless=examples.weightless)


def prepare(
    examples: Examples, config: Config, choose_split: ChooseSplit = split_examples, progress: bool = False
) -> Prepared:
    """Encodes screened examples, and builds an untrained network. Draws from torch's global generator."""
    for part in PARTS:
        if isinstance(getattr(config, part), str):
            registry.find(part, getattr(config, part))
    task = task_of(examples)
    y = task.encode(examples)
    config = with_label_order(config, examples)
    ranks = task.ranks(config)
    raters = raters_of(examples, task, likelihood_class(config).has_label_noise())
    config = _with_described_prior(with_default_backbones(config, examples.inputs))
    warn_of_doubtful_classes(task.names, examples.name)
    split = choose_split(examples, task, config, likely_members(examples, config))

    inputs = fit_inputs(examples, config, split.train, len(task.classes))
    featurizer, schema = inputs.featurizer, inputs.featurizer.schema
    stats = defaults.with_labels(inputs.stats, task, inputs.rows.subset(inputs.sampled), y[inputs.sampled])
    plan = defaults.make_plan(config, inputs.spec, task, stats)
    layers = task.layers(config, y[split.train])
    plan = replace(plan, layers=layers, ranks=ranks, raters=raters)
    plan = replace(plan, head=inputs.backbone.head, frozen_in_bfloat16=inputs.backbone.bfloat16)

    network = build_network(config, plan, task, inputs.spec, featurizer.stem, inputs.backbone.module)
    data = training_set(examples, inputs.for_training(progress), task, plan, split)
    data = replace(data, rows_as_new=_as_if_new(schema, data.rows))
    names = named_rows(featurizer, config, task.classes)
    engine = started(config, plan, task, network, data, names)

    summary = RowSummary(schema)
    summary.remember(data, examples.metadata)
    summary.describe_columns(data, split.train, task.strata(y), stats.mostly_zero)
    record = replace(
        first_record(engine, examples, data, summary), leaks=warn_of_leaks(schema, data, inputs.sampled)
    )
    return Prepared(engine, featurizer, data, summary, record, items_of_rows(examples), names)


def with_label_order(config: Config, examples: Examples) -> Config:
    """A likelihood that needs an order takes that of the labels' type, unless the user has given one."""
    if examples.label_order and not config.order and likelihood_class(config).ordered:
        return replace(config, order=examples.label_order)
    return config


def _with_described_prior(config: Config) -> Config:
    """The default prior would ignore the classes' attribute vectors."""
    if has_attributes(config.classes or {}) and config.prior == Config.prior:
        return replace(config, prior="described")
    return config


def _as_if_new(schema: Schema, rows: Rows) -> Rows | None:
    """`TrainingSet.rows_as_new`. Only a vocabulary of n-grams is fitted so closely that this matters."""
    texts = [text for text in getattr(schema, "texts", ()) if isinstance(text, Ngrams)]
    if not texts:
        return None
    # The texts' slots come last, before the stem and after it.
    starts = -np.cumsum([text.slots for text in texts][::-1])[::-1]

    def fetch(positions: np.ndarray | slice) -> np.ndarray:
        table, *slots = np.split(rows.fetch(positions), starts, 1)
        return np.hstack([table, *map(Ngrams.as_if_new, texts, slots)])

    return replace(rows, fetch=fetch)


def likely_members(examples: Examples, config: Config) -> int:
    """The split comes before the plan, and must know whether there will be an ensemble."""
    stats = DatasetStats(images=holds_images(examples.inputs), rows=len(examples))
    settings = resolve_defaults(likely_encoder(config, examples.inputs).defaults, stats)
    return config.members or settings.get("members", 1)


def training_set(examples: Examples, rows: Rows, task: Task, plan: Plan, split: Split) -> TrainingSet:
    """Joins the examples' encoded `rows` with their labels, their weights and their raters' answers."""
    given = examples.metadata.weight
    weights = None
    if given is not None and np.ptp(given):
        weights = torch.tensor(given / given.mean(), dtype=torch.float32)
    return TrainingSet(
        rows,
        task.encode(examples),
        split.dealt_to(plan.members),
        examples.metadata.units(len(rows)),
        weights=weights,
        answers=encode_answers(examples, task, plan.raters),
    )


@torch.no_grad()
def started(
    config: Config,
    plan: Plan,
    task: Task,
    network: VariationalClassifier,
    data: TrainingSet,
    names: NamedRows | None = None,
) -> Engine:
    """An engine for a new network, on its device, with the likelihood started from the training labels."""
    engine = Engine.untrained(config, plan, task, network)
    has_folds = data.split.fold is not None
    y = data.y[data.split.train]
    weights = config.class_weight
    network.likelihood.start_from(y, None if weights is None else task.class_weights(weights, y))
    network.num_rows = len(y)
    prior = network.prior
    if not isinstance(config.prior, str):
        check_guide_suits_prior(network.member(0).q, prior, task.is_multiclass)
    prior.describe(task.classes, _class_vectors(config, task, names))
    _start_head(network, plan, has_folds)
    for guide in network.q.modules():
        if hasattr(guide, "start_at") and plan.first_sigma != 1:
            guide.start_at(plan.first_sigma)
    return engine.to(pick_device(config.device))


def _start_head(network: VariationalClassifier, plan: Plan, has_folds: bool) -> None:
    """Where it helps, aims the head at the prior's directions, so that both terms pull z the same way."""
    prior = network.prior
    # A shared head that trained would learn each fold's rows from the other members.
    stays_fixed = has_folds or prior.places_classes
    # An MLP's features start far smaller than the noise, and a random head would waste its few steps.
    if plan.aim_head or stays_fixed:
        for weight in network.likelihood.aim(_head_directions(prior)):
            weight.requires_grad_(not stays_fixed)
    elif prior.num_classes > prior.dim:
        network.likelihood.aim(_RANDOM_HEAD_LENGTH * _head_directions(prior))


def _class_vectors(config: Config, task: Task, names: NamedRows | None) -> Tensor | None:
    """[C, n], what the prior is told of the classes."""
    if has_attributes(config.classes or {}):
        return torch.tensor([config.classes[label] for label in task.classes])
    return None if names is None else names.vectors(len(task.classes))


def _head_directions(prior: Prior) -> Tensor:
    """[C, k] unit vectors for the head: the prior's directions, if those tell the classes apart.

    A prior that learns its directions may start with some of them at 0, or alike.
    """
    directions = prior.directions()
    lengths = directions.norm(dim=1, keepdim=True)
    units = directions if lengths.allclose(torch.ones(())) else directions / lengths
    are_spread = lengths.min() > 0 and (units - units.mean(0)).norm(dim=1).mean() > 0.3
    are_learnt = directions.requires_grad or bool(prior.latent_shapes)
    if are_spread and (prior.places_classes or not _has_twins(units, are_learnt)):
        return units
    return spread_directions(*directions.shape)


def _has_twins(units: Tensor, are_learnt: bool) -> bool:
    """Whether two classes share a direction. Near ones count too, unless the prior has fixed them there."""
    if not are_learnt:
        return len(units.unique(dim=0)) < len(units)
    # Each row's largest cosine is with itself.
    return any((block @ units.T).topk(2).values[:, 1].max() > 0.7 for block in units.detach().split(1024))


def first_record(
    engine: Engine, examples: Examples, data: TrainingSet, summary: RowSummary
) -> TrainingRecord:
    """What is known of a fit before it trains."""
    split, task = data.split, engine.task
    weights = engine.config.class_weight
    if isinstance(weights, dict):  # JSON would turn its keys into text
        by_position = {task.index(label): float(weight) for label, weight in weights.items()}
        weights = [by_position.get(i, 1.0) for i in range(len(task.classes))]
    return TrainingRecord(
        rows=RowCounts(len(split.train), len(split.validation), len(split.conformal)),
        folds=0 if split.fold is None else engine.plan.members,
        class_weight=weights,
        digest=summary.schema.digest(data.encoded_rows, data.y),
        source_rows=examples.total,
        grouped=examples.metadata.group is not None,
    )
