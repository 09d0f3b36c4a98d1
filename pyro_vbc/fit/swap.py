"""A new guide or prior on a trained encoder. It runs a fit's last stages, with that encoder as the stem."""

import copy
from dataclasses import replace
from typing import Any

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.raters import items_of_rows
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.fit import defaults
from pyro_vbc.fit.fit import Monitor, calibrated, fit, fitting, trained
from pyro_vbc.fit.kept_encoder import AdapterOnly, FeatureCache, KeptEncoder
from pyro_vbc.fit.prepare import Prepared, first_record, split_examples, started, training_set
from pyro_vbc.fit.raters import raters_of
from pyro_vbc.fit.swap_rows import SplitOf, SwapRows, match_rows
from pyro_vbc.plugins.custom import likelihood_class
from pyro_vbc.predictor.build import around_encoder
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.record import TrainingRecord
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan

SWAPPABLE = (
    *("guide", "prior", "kl_weight", "prior_scale", "learn_scale", "objective", "num_particles", "num_draws"),
    *("epochs", "batch_size", "learning_rate", "weight_decay", "calibrate", "false_alarm_rate", "threshold"),
    *("likelihood", "order", "callbacks"),
)
"""The settings that have no bearing on the encoder or on the split."""
_RECIPE: dict[str, Any] = {
    "optimizer": "adamw",
    "learning_rate": 5e-3,
    "weight_decay": 0.01,
    "lr_drops": (),
    "balancing": defaults.BALANCING,
    "aim_head": True,
    "first_sigma": 1.0,
    "moments_rate": 1.0,
    "augment": "none",
    "shift": 0,
    "mixup": 0.0,
    "augmix": 0.0,
    "keep_best": False,
    "patience": 1.0,
    "compile": False,
    "bfloat16": False,
}


def check_changes(changes: dict[str, object]) -> None:
    wrong = [name for name in changes if name not in SWAPPABLE]
    if wrong:
        raise InputError(
            f"swap keeps the encoder and the split, so it cannot change {listing(wrong)}: "
            f"choose from {listing(SWAPPABLE, len(SWAPPABLE))}, or fit anew"
        )


def swap(
    old: Predictor,
    examples: Examples,
    config: Config,
    changed: set[str],
    cache: FeatureCache,
    split_of: SplitOf,
    monitor: Monitor,
) -> Predictor:
    """A new predictor on the old one's encoder. The old one is left as it was.

    `config` is the old predictor's, apart from the settings in `changed`.
    """
    rows = match_rows(old, examples, split_of)
    # New classes and the classes' names must reach the layers behind a backbone.
    if (rows.task is not old.task or config.classes) and old.featurizer.has_backbone:
        return _fit_on_same_backbone(old, rows, config, monitor)
    _warn_of_lost_promises(old, found_rows=rows.split is not None)
    kept = KeptEncoder(old)
    with fitting(config):
        new = calibrated(trained(_prepare(old, kept, rows, config, changed, cache), monitor))
    assert isinstance(new.network.encoder, AdapterOnly)
    new.network.encoder = kept.with_adapter(new.network.encoder)
    if rows.split is not None:
        return new
    # The record still describes the first fit's rows. The new rows may include that fit's test rows.
    return Predictor(new, new.summary, old.labels, replace(old.split, test=None), new.record)


def _prepare(
    old: Predictor, kept: KeptEncoder, rows: SwapRows, config: Config, changed: set[str], cache: FeatureCache
) -> Prepared:
    examples, task = rows.examples, rows.task
    # With the first fit's own split, no row that trained the encoder validates the result.
    split = rows.split or split_examples(examples, task, config, old.plan.members)
    plan = _plan(old.plan, rows, config, changed, len(split.train))
    featurizer = Featurizer(old.schema, kept, old.device)
    data = training_set(examples, cache.features(featurizer, rows.encoded), task, plan, split)
    engine = started(config, plan, task, around_encoder(AdapterOnly(kept, plan), config, plan, task), data)

    # What the kept encoder knows of its training rows holds for the new classifier too.
    summary = copy.deepcopy(old.summary)
    summary.remember(data, examples.metadata)
    summary.describe_columns(data, split.train, task.strata(data.y))
    record = _inherited(first_record(engine, examples, data, summary), old.record, rows)
    return Prepared(engine, featurizer, data, summary, record, items_of_rows(examples))


def _fit_on_same_backbone(old: Predictor, rows: SwapRows, config: Config, monitor: Monitor) -> Predictor:
    """Trains all but the frozen backbone again. That is quick, since its features are in the cache."""
    backbone = {name: getattr(old.config, name) for name in ("encoder", "freeze", "text_encoder")}
    config = replace(config, members=old.plan.members, **backbone)
    split = rows.split
    return fit(rows.examples, config, monitor, choose_split=(lambda *_: split) if split else split_examples)


def _latent_size(config: Config, old_size: int, width: int) -> int:
    """The size of z. The adapter can widen the encoder's features for a guide or prior of a larger size."""
    sizes = defaults.asked_dims(config) or {old_size}
    if len(sizes) > 1 or min(sizes) < width:
        raise InputError(
            f"the kept encoder gives {width} features, and the parts have the sizes {sorted(sizes)}"
        )
    return sizes.pop()


def _warn_of_lost_promises(old: Predictor, found_rows: bool) -> None:
    if not found_rows:
        warn(
            "these are not the rows of the first fit, in their order: if the encoder was trained on any of "
            "them, the temperature, the prediction sets and the OOD flag will be too optimistic"
        )
    had_outside_rows = old.split.is_known and len(old.split.conformal) != old.record.rows.conformal
    if (found_rows and had_outside_rows) or old.record.recalibrated:
        warn("the run was calibrated on other rows, and a swap does not keep that: recalibrate the result")


def _inherited(new: TrainingRecord, old: TrainingRecord, rows: SwapRows) -> TrainingRecord:
    """The record describes the first fit's rows, together with any that were added to them."""
    record = replace(new, grouped=old.grouped or new.grouped, leaks=old.leaks, pool=old.pool)
    if rows.split is None:
        return replace(record, digest=old.digest, source_rows=old.source_rows)
    if rows.has_added_rows:
        return record
    return replace(record, origin=old.origin, source_rows=old.source_rows or len(rows.examples))


def _plan(old: Plan, rows: SwapRows, config: Config, changed: set[str], num_rows: int) -> Plan:
    """Plans some 600 steps, which linear layers on trained features need whatever the number of rows."""
    task = rows.task
    width = old.adapted or old.dim
    dim = _latent_size(config, old.dim, width)
    batch_size = max(16, min(256, round(num_rows / 16)))
    epochs = max(2, min(40, round(600 * batch_size / num_rows)))
    rates = task.rates(_RECIPE["learning_rate"])
    recipe: dict[str, Any] = _RECIPE | {"epochs": epochs, "batch_size": batch_size, "rates": rates}
    recipe |= defaults.given(config, *changed.intersection(defaults.RECIPE))
    return replace(
        old,
        adapted=width,
        dim=dim,
        ranks=task.ranks(config),
        raters=raters_of(rows.examples, task, likelihood_class(config).has_label_noise()),
        **recipe,
        **defaults.objective(config, task, dim, old.architecture),
    )
