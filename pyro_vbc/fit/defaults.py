"""Makes the plan: the encoder's and the task's defaults for this data, overruled by the config."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.encoders.spec import (
    UNBOUNDED,
    Condition,
    DatasetStats,
    EncoderSpec,
    condition_holds,
    resolve_defaults,
)
from pyro_vbc.errors import InputError
from pyro_vbc.plugins.custom import build_part
from pyro_vbc.settings.classes import has_attributes
from pyro_vbc.settings.config import PARTS, Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task
from pyro_vbc.training.augment import mirror_is_harmless
from pyro_vbc.utils.devices import has_bfloat16, pick_device, seeded

RECIPE = ("epochs", "batch_size", "learning_rate", "weight_decay")
_MOST_VALUES = 1 << 25
"""By default, neither the members' guides nor a batch's logits hold more values than this."""
_MOST_LOGITS = 1 << 16
"""By default, all members together give a row at most this many logits. Four members are always allowed."""
_MIXING = {"mixup": 0.5, "augmix": 1.0}
"""The shares of images that are mixed. Chosen on validation rows, clean and under the spare corruptions."""
BALANCING = 0.15
"""Chosen on validation rows. For longer, it would make a rare class as common as its noisy labels are."""
_MIXABLE: Condition = {"pixels": True, "multiclass": True, "side": (16, UNBOUNDED)}
_PLAN_FIELDS = {field.name for field in fields(Plan)}


def with_labels(stats: DatasetStats, task: Task, sample: Rows, y: Tensor) -> DatasetStats:
    """The statistics of the inputs, with what a `sample` of the training rows and its labels add."""
    are_glyphs = all(isinstance(name, str) and len(name) == 1 for name in task.classes)
    may_mirror = stats.channels == 3 and not are_glyphs
    may_mirror = may_mirror and mirror_is_harmless(sample.take(slice(None)), task.indicators(y))
    return replace(stats, classes=len(task.classes), multiclass=task.is_multiclass, may_mirror=may_mirror)


def make_plan(config: Config, spec: EncoderSpec, task: Task, stats: DatasetStats) -> Plan:
    """Settles every setting that the config leaves open."""
    settings = resolve_defaults(spec.defaults, stats)
    settings |= _optimizer(config, settings)
    settings["rates"] = settings.get("rates", {}) | task.rates(settings["learning_rate"])
    settings |= _latent(config, spec, task, stats.width, settings.get("dim"))
    settings |= _members_and_batch_size(config, settings, len(task.classes))
    settings |= given(config, *RECIPE, "dropout", "input_dropout")
    if config.objective == "paper":  # the paper's guide starts at the prior's σ, and has no rate of its own
        settings |= {"first_sigma": 1.0, "moments_rate": 1.0}
    if config.epochs is not None:
        settings["patience"] = 1.0  # epochs that were asked for are all run
    plan = Plan(
        **{name: value for name, value in settings.items() if name in _PLAN_FIELDS},
        architecture={name: value for name, value in settings.items() if name not in _PLAN_FIELDS},
        encoder=spec.setting if isinstance(spec.setting, str) else config.name_of("encoder"),
        preprocessing=spec.backbone_settings(),
        frozen=config.freeze,
        lr_drops=config.lr_drops,
        balancing=BALANCING,
    )
    rows_seen = plan.epochs * stats.rows
    device = pick_device(config.device)
    bfloat16 = has_bfloat16(device) and (device.type == "cuda" or rows_seen >= spec.bfloat16_from)
    return replace(
        plan,
        **objective(config, task, plan.dim, plan.architecture),
        **_augmentation(config, spec, plan, stats),
        compile=rows_seen >= spec.compile_from if config.compile == "auto" else config.compile == "on",
        bfloat16=bfloat16 if config.precision == "auto" else config.precision == "bfloat16",
    )


def _optimizer(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that change if the user asks for another optimizer than the encoder's default."""
    if config.optimizer in ("auto", settings["optimizer"]):
        return {}
    if config.optimizer == "sgd":
        rate, decay = 0.05, 5e-4
    elif config.optimizer == "adamw" and settings["optimizer"] == "muon":
        # A Muon recipe already trains its other parameters with AdamW.
        rate, decay = settings["learning_rate"] / 2, settings["weight_decay"]
    else:
        rate, decay = 2e-3, 0.05
    return {"optimizer": config.optimizer, "learning_rate": rate, "weight_decay": decay}


def _members_and_batch_size(config: Config, settings: dict[str, Any], classes: int) -> dict[str, int]:
    """The encoder's defaults, cut down to what fits in memory."""
    max_by_guides = max(2, _MOST_VALUES // settings["dim"] ** 2)
    max_by_logits = max(4, _MOST_LOGITS // classes)
    members = config.members or min(settings.get("members", 1), max_by_guides, max_by_logits)
    max_batch_size = max(16, _MOST_VALUES // (members * classes))
    return {"members": members, "batch_size": min(settings["batch_size"], max_batch_size)}


def given(config: Config, *names: str) -> dict[str, Any]:
    """Those of the settings that the user has set."""
    values = {name: getattr(config, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def objective(config: Config, task: Task, dim: int, architecture: dict[str, Any]) -> dict[str, Any]:
    """The task's defaults, overruled by any "objective" of the encoder's, and then by the config."""
    usual = task.defaults | architecture.get("objective", {})
    defaults = {name: usual[name] for name in ("prior_scale", "num_particles")}
    defaults["kl_weight"] = usual["kl_share"] / dim
    if has_attributes(config.classes or {}):
        # Only the KL term pulls z onto its class's attributes, and not merely away from the other classes.
        defaults["kl_weight"] = max(usual["kl_share"], 1) / dim
    return defaults | given(config, *defaults)


def asked_dims(config: Config) -> set[int]:
    """The sizes of z that `latent_dim` and the parts ask for."""
    sizes = (config.latent_dim, *(getattr(getattr(config, part), "dim", None) for part in PARTS))
    return {size for size in sizes if isinstance(size, int)}


def _latent(
    config: Config, spec: EncoderSpec, task: Task, width: int, preferred: int | None
) -> dict[str, Any]:
    """The size of z, and how the encoder's features reach it."""
    asked = asked_dims(config)
    classes = len(task.classes)
    if len(asked) > 1:
        raise InputError(f"latent_dim, the guide and the prior disagree on the size of z: {sorted(asked)}")
    if asked:
        dim = asked.pop()
    elif 0 < width <= spec.largest_latent:
        dim = width
    elif preferred and classes <= preferred:
        dim = preferred
    else:
        dim = _default_dim(classes)
    # Features out of a ReLU cannot reach a mean with negative entries.
    signed = task.defaults["signed"] or dim < classes or _has_signed_means(config.prior, task, dim)
    projected = bool(width) and not config.freeze and (width != dim or (signed and not spec.signed))
    return {"dim": dim, "width": width, "projected": projected, "last_relu": not signed}


def _default_dim(classes: int) -> int:
    if classes <= 64:
        return 64
    if classes <= 512:
        return 256
    if classes <= 10_000:
        return 512
    # The OOD score keeps each member's class means, so z narrows again where those would fill the memory.
    return 256


def _has_signed_means(setting: Any, task: Task, dim: int) -> bool:
    with seeded(0, torch.device("cpu")):
        prior = build_part("prior", setting, task.is_multiclass, len(task.classes), dim, 1.0, False)
        return bool((prior.find_latents().directions() < 0).any())


def _augmentation(config: Config, spec: EncoderSpec, plan: Plan, stats: DatasetStats) -> dict[str, Any]:
    if not stats.images or plan.frozen:
        if config.augment not in ("auto", "none"):
            raise InputError("augment needs images and an encoder that is not frozen: leave it at auto")
        if config.mixup or config.augmix:
            raise InputError("mixup and augmix need images and an encoder that is not frozen: leave them out")
        return {}
    if config.augmix and not stats.pixels:
        raise InputError("augmix changes tones, so it needs pixels and not normalised images: leave it out")
    settings = _crops_and_flips(config, plan, stats)
    if config.augment == "auto" and plan.epochs >= spec.mixing_from and condition_holds(_MIXABLE, stats):
        settings |= _MIXING
    return settings | given(config, *_MIXING)


def _crops_and_flips(config: Config, plan: Plan, stats: DatasetStats) -> dict[str, Any]:
    side = stats.side
    if config.augment != "auto":
        return {"augment": config.augment, "shift": max(1, side // 8)}
    if plan.augment != "auto" or side < 16:
        return {"augment": plan.augment.replace("auto", "none")}
    # A short run cannot use much variety: it underfits already.
    if plan.epochs >= 20 and stats.channels == 3:
        max_shift = side // 8
    elif plan.epochs >= 10:
        max_shift = side // 16
    else:
        max_shift = 0
    changes = ["crop"] if max_shift else []
    if stats.may_mirror:
        changes.append("flip")
    return {"augment": "-".join(changes) or "none", "shift": max_shift}
