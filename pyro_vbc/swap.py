"""A new guide or prior on a trained encoder, fitted on features that are computed once."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc import planning
from pyro_vbc.building import around_encoder
from pyro_vbc.calibrating import calibrate
from pyro_vbc.classifier import Classifier
from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import labelled_only
from pyro_vbc.data.rows import Rows, spaced
from pyro_vbc.data.units import with_units
from pyro_vbc.devices import seeded
from pyro_vbc.encoders.base import Encoder, Layers, adapter
from pyro_vbc.errors import DataWarning, InputError, listing, warn
from pyro_vbc.fit import train
from pyro_vbc.members import Members, joined, member
from pyro_vbc.plan import Plan
from pyro_vbc.preparing import start
from pyro_vbc.store import format1
from pyro_vbc.tasks.base import Task
from pyro_vbc.training.loop import Callback
from pyro_vbc.training.split import hold_out, split_rows

SWAPPABLE = (
    *("guide", "prior", "kl_weight", "prior_scale", "learn_scale", "objective", "num_particles", "num_draws"),
    *("epochs", "batch_size", "learning_rate", "weight_decay", "calibrate", "false_alarm_rate", "threshold"),
    "callbacks",
)
"""The settings that have no bearing on the encoder or on the split."""
_RECIPE: dict[str, Any] = {
    **{"optimizer": "adamw", "learning_rate": 5e-3, "weight_decay": 0.01, "lr_drops": (), "aim_head": True},
    **{"augment": "none", "shift": 0, "mixup": 0.0, "augmix": 0.0, "keep_best": False, "patience": 1.0},
    **{"compile": False, "bfloat16": False},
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
    """Stands in for the kept encoder.

    A row is every member's features [k], then their undated features if it reads dates, and then the
    low-level features.
    """

    def __init__(self, plan: Plan, reads_dates: bool) -> None:
        body = Layers.of(
            own=_OwnFeatures(plan), adapter=joined(lambda: adapter(plan.adapted, plan.dim), plan.members)
        )
        super().__init__(nn.Identity(), body, plan.members)
        self.width = plan.members * plan.adapted
        self.early_start = 2 * self.width if reads_dates else self.width

    @property
    def reads_dates(self) -> bool:
        return self.early_start > self.width

    def without_dates(self, prepared: Tensor) -> Tensor:
        undated = prepared[:, self.width : self.early_start]
        return torch.cat([undated, prepared[:, self.width :]], 1)

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        return self(prepared), prepared[:, self.early_start :]

    def member(self, index: int) -> Encoder:
        own: Any = copy.deepcopy(self)
        own.members, own.body.own.index, own.body.adapter = 1, index, member(own.body.adapter, index)
        return own


class _OwnFeatures(nn.Module):
    """Cached rows [M, B, columns] -> [M, B, k], or [B, columns] -> [B, k] for the member `index`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.members, self.dim, self.index = plan.members, plan.adapted, 0

    def forward(self, rows: Tensor) -> Tensor:
        every = rows[..., : self.members * self.dim].unflatten(-1, (self.members, self.dim))
        return every[:, self.index] if rows.ndim == 2 else every.diagonal(0, 0, 2).movedim(-1, 0)


def check_changes(changes: dict[str, object]) -> None:
    if wrong := [name for name in changes if name not in SWAPPABLE]:
        raise InputError(
            f"swap keeps the encoder and the split, so it cannot change {listing(wrong)}: "
            f"choose from {listing(SWAPPABLE, len(SWAPPABLE))}, or fit anew"
        )


def swap(
    old: Classifier,
    examples: Examples,
    config: Config,
    changed: set[str],
    cache: FeatureCache,
    callbacks: Sequence[Callback] = (),
) -> Classifier:
    """`config` is the old classifier's apart from the settings in `changed`. That one is left as it was."""
    if "source" in old.split and "test" not in old.split and len(examples) == old.record["source_rows"]:
        examples = examples[old.split["source"]]
    examples, width = labelled_only(examples), old.plan.adapted or old.plan.dim
    rows, y = old.schema.encode(examples.inputs), old.task.encode(examples)
    # The adapter can widen the features for a part that was built with a size of its own.
    sizes = planning.asked_dims(config) or {old.plan.dim}
    if len(sizes) > 1 or min(sizes) < width:
        raise InputError(
            f"the kept encoder gives {width} features, and the parts have the sizes {sorted(sizes)}"
        )
    same_rows = old.record.get("digest") == old.schema.digest(rows, y)
    if not same_rows:
        warn(
            "these are not the rows of the first fit, in their order: if the encoder was trained on any of "
            "them, the temperature, the prediction sets and the OOD flag will be too optimistic"
        )
    outside = same_rows and old.split and len(old.split["conformal"]) != old.record["rows"]["conformal"]
    if outside or "recalibrated" in old.record:
        warn("the run was calibrated on other rows, and a swap does not keep that: recalibrate the result")
    kept, bodies = _without_adapter(old)
    split = _split(old, examples, y, same_rows)
    plan = _plan(
        replace(old.plan, adapted=width, dim=sizes.pop()), old.task, config, changed, len(split["train"])
    )
    with seeded(config.seed, old.device), torch.enable_grad():
        stand_in = _OnCache(plan, kept.network.encoder.reads_dates)
        new = Classifier(config, plan, old.schema, old.task, around_encoder(stand_in, config, plan, old.task))
        if new.profile.names:
            new.profile.fit(rows.take(spaced(split["train"], 10_000)))
        _inherit_rows(new, old, examples, rows, split["train"], same_rows)
        new.sample_weight = old.sample_weight if same_rows else new.sample_weight
        start(new, split, y)
        new.record |= {name: old.record.get(name, "") for name in ("digest", "grouped")}
        new.record["leaks"] = old.record.get("leaks", [])
        new.record["source_rows"] = old.record.get("source_rows") or len(y) * same_rows
        cached = replace(_features(kept, rows, cache), source=rows)
        train(new, cached, y, callbacks=callbacks)
        calibrate(new, cached, y, as_rows=lambda own: _features(kept, own, FeatureCache()))
    trained: Any = new.network.encoder.body.adapter
    for index, body in enumerate(bodies):
        body.adapter = trained if len(bodies) == 1 else member(trained, index)
    new.network.encoder = kept.network.encoder.eval()
    if not same_rows:  # they may include the first fit's test rows, and the digest is still the first fit's
        new.split = {name: part for name, part in old.split.items() if name != "test"}
        new.label_quality, new.sample_weight = old.label_quality, old.sample_weight
    elif "origin" in old.record:
        new.record["origin"] = old.record["origin"]
    return new


def _inherit_rows(
    new: Classifier, old: Classifier, examples: Examples, rows: Rows, train: np.ndarray, same_rows: bool
) -> None:
    """What the kept encoder knows of its training rows holds for the new classifier too."""
    new.row_hashes = old.row_hashes
    if not same_rows or not len(old.row_hashes):
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the split counts the copies
            new.remember_rows(rows, with_units(examples).extras["common"])
    new.cell_limits = copy.deepcopy(old.cell_limits)
    if not new.cell_limits.is_fitted:
        new.cell_limits.fit(rows.subset(train))


def _plan(plan: Plan, task: Task, config: Config, changed: set[str], rows: int) -> Plan:
    """Some 600 steps, which linear layers on trained features need whatever the number of rows."""
    batch = max(16, min(256, round(rows / 16)))
    epochs, rates = max(2, min(40, round(600 * batch / rows))), task.rates(_RECIPE["learning_rate"])
    recipe: dict[str, Any] = _RECIPE | {"epochs": epochs, "batch_size": batch, "rates": rates}
    recipe |= planning.given(config, *changed.intersection(planning.RECIPE))
    return replace(plan, **recipe, **planning.objective(config, task, plan.dim, plan.architecture))


def _split(old: Classifier, examples: Examples, y: Tensor, same_rows: bool) -> dict[str, np.ndarray]:
    """The first fit's own split, so that no row that trained the encoder validates the result."""
    config, strata = old.config, old.task.strata(y).numpy()
    if not same_rows:
        sizes, extras = (config.val_size, config.conformal_size), with_units(examples).extras
        return split_rows(
            strata, *sizes, old.plan.members > 1, config.seed, extras, old.task.folds_can_conform
        )
    split = old.split or format1.split_of(old, y.numpy())
    if old.split or len(split["validation"]) or config.val_size is not None:
        return split
    # Format 1 cross-validated with encoders that are gone, and the kept one saw all but the conformal rows.
    rng = np.random.default_rng(config.seed)
    conformal, validation = hold_out(split["conformal"], strata, len(split["conformal"]) // 2, rng)
    return split | {"validation": validation, "conformal": conformal}


def _without_adapter(old: Classifier) -> tuple[Classifier, list[Any]]:
    """A copy whose encoder is the one to keep, and its members' bodies."""
    kept = copy.deepcopy(old)
    body = kept.network.encoder.body
    bodies = list(body) if isinstance(body, Members) else [body]
    for own in bodies if old.plan.adapted else ():
        del own.adapter
    return kept, bodies


def _features(kept: Classifier, rows: Rows, cache: FeatureCache) -> Rows:
    key = rows.digest(torch.zeros(0), _DIGESTED_VALUES)
    if cache.values is None or cache.key != key:
        values = []
        for _, batch in kept.predictions(rows):
            undated = () if batch.undated_features is None else batch.undated_features
            values.append(torch.cat([*batch.features, *undated, batch.early], 1).cpu())
        cache.key, cache.values = key, torch.cat(values)
    return Rows.of(cache.values.numpy())
