"""A new guide or prior on a trained encoder, fitted on features that are computed once."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import TRAIN_ONLY, Examples
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.labels import drop_unlabelled, lacks_label, merge_spellings
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.splits import Split, split_rows
from pyro_vbc.data.tables.cells import distinct_texts
from pyro_vbc.errors import DataWarning, InputError, listing, warn
from pyro_vbc.fit import defaults
from pyro_vbc.fit.calibrate import calibrate
from pyro_vbc.fit.fit import fit, train
from pyro_vbc.fit.prepare import folds_can_conform, start
from pyro_vbc.fit.screen import take_train_only_column
from pyro_vbc.fit.stem_output import has_frozen_backbone
from pyro_vbc.inference.encoder import Encoder, Layers, adapter
from pyro_vbc.inference.ensemble import Members, member, stack_members
from pyro_vbc.predictor.build import around_encoder
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks import task_of
from pyro_vbc.tasks.base import Task
from pyro_vbc.training.loop import Callback
from pyro_vbc.utils.devices import seeded
from pyro_vbc.utils.threads import threads_for_fitting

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
    "aim_head": True,
    "augment": "none",
    "shift": 0,
    "mixup": 0.0,
    "augmix": 0.0,
    "keep_best": False,
    "patience": 1.0,
    "compile": False,
    "bfloat16": False,
}
_DIGESTED_VALUES = 50_000_000


@dataclass
class FeatureCache:
    """The kept encoder's output for the last rows that were swapped on. Swapped copies share it."""

    key: str = ""
    values: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FeatureCache, ()  # it stays out of pickles and deep copies


class _OnCache(Encoder):
    """Stands in for the kept encoder, and reads its output from cached rows.

    A cached row holds, in order: every member's features [k], every member's features without dates if the
    encoder reads dates, and the low-level features.
    """

    def __init__(self, plan: Plan, reads_dates: bool) -> None:
        body = Layers.of(
            own=_MemberFeatures(plan),
            adapter=stack_members(lambda: adapter(plan.adapted, plan.dim), plan.members),
        )
        super().__init__(nn.Identity(), body, plan.members)
        self.width = plan.members * plan.adapted
        self.low_level_start = 2 * self.width if reads_dates else self.width

    @property
    def reads_dates(self) -> bool:
        return self.low_level_start > self.width

    def without_dates(self, prepared: Tensor) -> Tensor:
        undated = prepared[:, self.width : self.low_level_start]
        return torch.cat([undated, prepared[:, self.width :]], 1)

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        return self(prepared), prepared[:, self.low_level_start :]

    def member(self, index: int) -> Encoder:
        single: Any = copy.deepcopy(self)
        single.members = 1
        single.body.own.index = index
        single.body.adapter = member(single.body.adapter, index)
        return single


class _MemberFeatures(nn.Module):
    """Cached rows [M, B, columns] -> [M, B, k], or [B, columns] -> [B, k] for the member `index`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.members = plan.members
        self.dim = plan.adapted
        self.index = 0

    def forward(self, rows: Tensor) -> Tensor:
        by_member = rows[..., : self.members * self.dim].unflatten(-1, (self.members, self.dim))
        if rows.ndim == 2:
            return by_member[:, self.index]
        # Each member takes its own features from its own batch.
        return by_member.diagonal(0, 0, 2).movedim(-1, 0)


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
    split_of: Callable[[Predictor, Tensor], Split],
    callbacks: Sequence[Callback] = (),
) -> Predictor:
    """A new predictor on the old one's encoder. The old one is left as it was.

    `config` is the old predictor's, apart from the settings in `changed`.
    `split_of` gives the split of a predictor's own rows, from their labels.
    """
    if len(old.items):
        raise InputError("a run does not keep its raters' answers, so it cannot be swapped: fit anew")
    task = _task_with_new_classes(old.task, examples)
    if task is not old.task and has_frozen_backbone(old):
        # The backbone is all that is costly, and its features are in the cache.
        kept_settings = {name: getattr(old.config, name) for name in ("encoder", "freeze", "text_encoder")}
        return fit(examples, replace(config, **kept_settings), callbacks=callbacks)
    examples = _rows_of_the_fit(old, take_train_only_column(examples), has_grown=task is not old.task)
    rows = old.schema.encode(examples.inputs)
    y = task.encode(examples)
    width = old.plan.adapted or old.plan.dim
    dim = _latent_size(config, old.plan.dim, width)
    same_rows = task is old.task and old.record.digest == old.schema.digest(rows, y)
    # With the first fit's own split, no row that trained the encoder validates the result.
    split = split_of(old, y) if same_rows else _extended_split(old, task, examples, rows)
    _warn_of_lost_promises(old, split is not None)
    has_own_split = split is not None
    has_grown = has_own_split and not same_rows
    split = split or _new_split(old, task, examples)
    kept, bodies = _without_adapter(old)
    plan = _plan(replace(old.plan, adapted=width, dim=dim), task, config, changed, len(split.train))
    with seeded(config.seed, old.device), torch.enable_grad(), threads_for_fitting():
        stand_in = _OnCache(plan, kept.network.encoder.reads_dates)
        new = Predictor(config, plan, old.schema, task, around_encoder(stand_in, config, plan, task))
        _inherit_rows(new, old, examples, rows, split.train, same_rows)
        if has_grown and len(old.sample_weight):
            new.sample_weight = nn.functional.pad(
                old.sample_weight, (0, len(y) - len(old.sample_weight)), value=1
            )
        start(new, split, y)
        new.record = replace(
            new.record,
            digest=old.schema.digest(rows, y) if has_own_split else old.record.digest,
            grouped=old.record.grouped,
            leaks=old.record.leaks,
            source_rows=examples.total
            if has_grown
            else old.record.source_rows or (len(y) if same_rows else 0),
            origin=old.record.origin if same_rows else None,
        )
        cached = replace(_features(kept, rows, cache), source=rows)
        train(new, cached, y, callbacks=callbacks)
        calibrate(new, cached, y, as_rows=lambda changed_rows: _features(kept, changed_rows, FeatureCache()))
    trained_adapter: Any = new.network.encoder.body.adapter
    for index, body in enumerate(bodies):
        body.adapter = trained_adapter if len(bodies) == 1 else member(trained_adapter, index)
    new.network.encoder = kept.network.encoder.eval()
    if not has_own_split:
        # The digest is still that of the first fit, and the new rows may include that fit's test rows.
        new.split = replace(old.split, test=None)
        new.label_quality = old.label_quality
        new.inferred_labels = old.inferred_labels
        new.sample_weight = old.sample_weight
    return new


def _task_with_new_classes(task: Task, examples: Examples) -> Task:
    """The task of the examples if they have classes that `task` lacks, and otherwise `task` itself."""
    if not task.is_multiclass or examples.labels is None or examples.labels.ndim != 1:
        return task
    labelled = examples[np.flatnonzero(~lacks_label(examples))]
    texts = distinct_texts(pd.Series(labelled.labels))[1]
    return task_of(merge_spellings(labelled)) if any(task.find(text) is None for text in texts) else task


def _rows_of_the_fit(old: Predictor, examples: Examples, has_grown: bool) -> Examples:
    """The labelled rows, without those that the first fit dropped."""
    num_old = old.record.source_rows
    has_old_rows = len(examples) >= num_old if has_grown else len(examples) == num_old
    if old.split.source is not None and old.split.test is None and has_old_rows:
        examples = examples[np.append(old.split.source, np.arange(num_old, len(examples)))]
    return merge_spellings(drop_unlabelled(examples)) if has_grown else drop_unlabelled(examples)


def _extended_split(old: Predictor, task: Task, examples: Examples, rows: Rows) -> Split | None:
    """The first fit's split, with one of the rows that follow its own. None if its rows do not come first."""
    split = old.split
    num_old = len(split.train) + len(split.validation) + len(split.conformal)
    if not split.is_known or len(rows) <= num_old:
        return None
    first = np.arange(num_old)
    if _task_with_new_classes(old.task, examples[first]) is not old.task:
        return None
    if old.record.digest != old.schema.digest(rows.subset(first), old.task.encode(examples[first])):
        return None
    # The new rows are held out as often as the old ones were.
    added = examples[np.arange(num_old, len(rows))]
    has_folds = split.fold is not None
    shares = (None if has_folds else len(split.validation) / num_old, len(split.conformal) / num_old)
    extras = group_duplicates(added).extras
    is_copy = np.isin(rows.hashes()[num_old:], rows.subset(first).hashes())
    extras = extras | {TRAIN_ONLY: is_copy | extras.get(TRAIN_ONLY, False)}
    new = split_rows(task.strata(task.encode(added)).numpy(), *shares, has_folds, old.config.seed, extras)
    source = examples.positions if len(rows) < examples.total else None
    return replace(split.followed_by(new.dealt_to(old.plan.members), len(added)), source=source)


def _latent_size(config: Config, old_size: int, width: int) -> int:
    """The size of z. The adapter can widen the encoder's features for a guide or prior of a larger size."""
    sizes = defaults.asked_dims(config) or {old_size}
    if len(sizes) > 1 or min(sizes) < width:
        raise InputError(
            f"the kept encoder gives {width} features, and the parts have the sizes {sorted(sizes)}"
        )
    return sizes.pop()


def _warn_of_lost_promises(old: Predictor, same_rows: bool) -> None:
    if not same_rows:
        warn(
            "these are not the rows of the first fit, in their order: if the encoder was trained on any of "
            "them, the temperature, the prediction sets and the OOD flag will be too optimistic"
        )
    had_outside_rows = old.split.is_known and len(old.split.conformal) != old.record.rows.conformal
    if (same_rows and had_outside_rows) or old.record.recalibrated:
        warn("the run was calibrated on other rows, and a swap does not keep that: recalibrate the result")


def _inherit_rows(
    new: Predictor, old: Predictor, examples: Examples, rows: Rows, train: np.ndarray, same_rows: bool
) -> None:
    """What the kept encoder knows of its training rows holds for the new classifier too."""
    if new.profile.names:
        new.profile.fit(rows.take(subsample_evenly(train, 10_000)))
    if same_rows:
        new.sample_weight = old.sample_weight
    new.row_hashes = old.row_hashes
    if not same_rows or not len(old.row_hashes):
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the split counts the copies
            new.remember_rows(rows, group_duplicates(examples).extras["common"])
    new.background = copy.deepcopy(old.background)
    new.cell_limits = copy.deepcopy(old.cell_limits)
    if not new.cell_limits.is_fitted:
        new.cell_limits.fit(rows.subset(train))


def _plan(plan: Plan, task: Task, config: Config, changed: set[str], rows: int) -> Plan:
    """Plans some 600 steps, which linear layers on trained features need whatever the number of rows."""
    batch_size = max(16, min(256, round(rows / 16)))
    epochs = max(2, min(40, round(600 * batch_size / rows)))
    rates = task.rates(_RECIPE["learning_rate"])
    recipe: dict[str, Any] = _RECIPE | {"epochs": epochs, "batch_size": batch_size, "rates": rates}
    recipe |= defaults.given(config, *changed.intersection(defaults.RECIPE))
    return replace(
        plan,
        ranks=task.ranks(config),
        **recipe,
        **defaults.objective(config, task, plan.dim, plan.architecture),
    )


def _new_split(old: Predictor, task: Task, examples: Examples) -> Split:
    config = old.config
    return split_rows(
        task.strata(task.encode(examples)).numpy(),
        config.val_size,
        config.conformal_size,
        old.plan.members > 1,
        config.seed,
        group_duplicates(examples).extras,
        folds_can_conform(task, config),
    )


def _without_adapter(old: Predictor) -> tuple[Predictor, list[Any]]:
    """A copy of the predictor without the adapter of any earlier swap, and its members' encoder bodies."""
    kept = copy.deepcopy(old)
    body = kept.network.encoder.body
    bodies = list(body) if isinstance(body, Members) else [body]
    if old.plan.adapted:
        for member_body in bodies:
            del member_body.adapter
    return kept, bodies


def _features(kept: Predictor, rows: Rows, cache: FeatureCache) -> Rows:
    """The kept encoder's output for `rows`, laid out as `_OnCache` reads it."""
    key = rows.digest(torch.zeros(0), _DIGESTED_VALUES)
    if cache.values is None or cache.key != key:
        values = []
        for _, batch in kept.predictions(rows):
            undated = () if batch.undated_features is None else batch.undated_features
            values.append(torch.cat([*batch.features, *undated, batch.low_level_features], 1).cpu())
        cache.values = torch.cat(values)
        cache.key = key
    return Rows.of(cache.values.numpy())
