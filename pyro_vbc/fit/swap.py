"""A new guide or prior on a trained encoder, fitted on features that are computed once."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.splits import Split, split_rows
from pyro_vbc.errors import DataWarning, InputError, listing, warn
from pyro_vbc.fit import defaults
from pyro_vbc.fit.calibrate import calibrate
from pyro_vbc.fit.fit import fit, train
from pyro_vbc.fit.prepare import folds_can_conform, start
from pyro_vbc.fit.stem_output import has_frozen_backbone
from pyro_vbc.fit.swap_rows import SplitOf, SwapRows, match_rows
from pyro_vbc.inference.encoder import Encoder, Layers, adapter
from pyro_vbc.inference.ensemble import Members, member, stack_members
from pyro_vbc.predictor.build import around_encoder
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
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
    split_of: SplitOf,
    callbacks: Sequence[Callback] = (),
) -> Predictor:
    """A new predictor on the old one's encoder. The old one is left as it was.

    `config` is the old predictor's, apart from the settings in `changed`.
    """
    if len(old.items):
        raise InputError("a run does not keep its raters' answers, so it cannot be swapped: fit anew")
    data = match_rows(old, examples, split_of)
    task, rows, y = data.task, data.rows, data.y
    if task is not old.task and has_frozen_backbone(old):
        return _fit_on_same_backbone(old, data, config, callbacks)
    width = old.plan.adapted or old.plan.dim
    dim = _latent_size(config, old.plan.dim, width)
    _warn_of_lost_promises(old, found_rows=data.split is not None)
    # With the first fit's own split, no row that trained the encoder validates the result.
    split = data.split or _new_split(old, data)
    kept, bodies = _without_adapter(old)
    plan = _plan(replace(old.plan, adapted=width, dim=dim), task, config, changed, len(split.train))
    with seeded(config.seed, old.device), torch.enable_grad(), threads_for_fitting():
        stand_in = _OnCache(plan, kept.network.encoder.reads_dates)
        new = Predictor(config, plan, old.schema, task, around_encoder(stand_in, config, plan, task))
        _inherit_rows(new, old, data, split.train)
        start(new, split, y)
        _inherit_record(new, old, data)
        cached = replace(_features(kept, rows, cache), source=rows)
        train(new, cached, y, callbacks=callbacks)
        calibrate(new, cached, y, as_rows=lambda changed_rows: _features(kept, changed_rows, FeatureCache()))
    trained_adapter: Any = new.network.encoder.body.adapter
    for index, body in enumerate(bodies):
        body.adapter = trained_adapter if len(bodies) == 1 else member(trained_adapter, index)
    new.network.encoder = kept.network.encoder.eval()
    if data.split is None:
        # The digest is still that of the first fit, and the new rows may include that fit's test rows.
        new.split = replace(old.split, test=None)
        new.label_quality = old.label_quality
        new.inferred_labels = old.inferred_labels
        new.sample_weight = old.sample_weight
    return new


def _fit_on_same_backbone(
    old: Predictor, data: SwapRows, config: Config, callbacks: Sequence[Callback]
) -> Predictor:
    """Trains all but the frozen backbone again. That is quick, since its features are in the cache."""
    backbone = {name: getattr(old.config, name) for name in ("encoder", "freeze", "text_encoder")}
    examples = data.examples
    if len(data.weights):
        examples = replace(examples, extras=examples.extras | {"weight": data.weights.cpu().numpy()})
    config = replace(config, members=old.plan.members, **backbone)
    return fit(examples, config, callbacks=callbacks, split=data.split)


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


def _inherit_rows(new: Predictor, old: Predictor, data: SwapRows, train: np.ndarray) -> None:
    """What the kept encoder knows of its training rows holds for the new classifier too."""
    rows = data.rows
    if new.profile.names:
        new.profile.fit(new.schema.averaged(rows.take(subsample_evenly(train, 10_000))))
    new.sample_weight = data.weights
    new.row_hashes = old.row_hashes
    if not data.are_unchanged or not len(old.row_hashes):
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the split counts the copies
            new.remember_rows(rows, group_duplicates(data.examples).extras)
    new.background = copy.deepcopy(old.background)
    new.cell_limits = copy.deepcopy(old.cell_limits)
    if not new.cell_limits.is_fitted:
        new.cell_limits.fit(rows.subset(train))


def _inherit_record(new: Predictor, old: Predictor, data: SwapRows) -> None:
    """The record describes the first fit's rows, together with any that were added to them."""
    kept = ("digest", "source_rows", "grouped", "leaks", "pool")
    fields = {name: getattr(old.record, name) for name in kept}
    if data.has_added_rows:
        fields |= {"digest": old.schema.digest(data.rows, data.y), "source_rows": data.examples.total}
    if data.are_unchanged:
        fields |= {"origin": old.record.origin, "source_rows": old.record.source_rows or len(data.y)}
    new.record = replace(new.record, **fields)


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


def _new_split(old: Predictor, data: SwapRows) -> Split:
    config = old.config
    return split_rows(
        data.task.strata(data.y).numpy(),
        config.val_size,
        config.conformal_size,
        old.plan.members > 1,
        config.seed,
        group_duplicates(data.examples).extras,
        folds_can_conform(data.task, config),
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
