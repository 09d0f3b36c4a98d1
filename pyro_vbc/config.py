"""The settings of a fit. The estimator's arguments and the command line's flags both come from here.

This module must not import torch: `pyro-vbc --help` reads it.
"""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from pyro_vbc.errors import InputError, listing

CUSTOM = "custom:"
"""Marks, in a saved config, a part that was the user's own object."""


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """What the estimator and the command line share. None and "auto" mean: choose by the data."""

    epochs: int | None = None
    """Passes over the training rows."""
    kl_weight: float | None = None
    """Weight of the KL term. The paper's is 1; the default is 1/k, or half that for label sets."""
    prior_scale: float | None = None
    """Length s of the class means. The default is 6, or 12 for label sets."""
    learn_scale: bool = False
    """Learn s, as the paper does. It tends to collapse, which harms calibration."""
    objective: Literal["elbo", "paper"] = "elbo"
    """elbo: Trace_ELBO. paper: log of the mean probability, with the analytic KL."""
    num_particles: int | None = None
    """Draws L of z for each training row. The default is 10, or 2 for label sets."""
    num_draws: int = 128
    """Draws S of z behind each prediction."""
    latent_dim: int | None = None
    """Dimensions k of z."""

    freeze: bool = False
    """Keep a pretrained encoder fixed, and train a small network on its features."""
    image_size: int | None = None
    """Scale and crop images to this side."""
    standardize: bool = True
    """Centre and scale the inputs by the training rows."""
    dropout: float | None = None
    """Dropout rate in the MLP and the small CNN."""
    input_dropout: float | None = None
    """Dropout rate on the MLP's inputs."""

    batch_size: int | None = None
    """Rows in a step, over all ranks together."""
    optimizer: Literal["auto", "adamw", "sgd"] = "auto"
    """sgd has momentum 0.9."""
    learning_rate: float | None = None
    """The peak learning rate."""
    weight_decay: float | None = None
    """Weight decay."""
    lr_drops: tuple[float, ...] = ()
    """Shares of the run at which the rate falls tenfold. Without any: warm-up, then linear decay."""
    augment: Literal["auto", "none", "crop", "flip", "crop-flip", "resized-crop"] = "auto"
    """Augmentation of training images."""

    calibrate: bool = True
    """Fit a temperature on the validation rows."""
    val_size: float | None = None
    """Validation rows, as a share below 1 or a count. Small tables are cross-validated instead."""
    conformal_size: float | None = None
    """Rows set aside for prediction sets and the OOD flag, as a share below 1 or a count."""
    false_alarm_rate: float = 0.05
    """Share of familiar inputs that the OOD flag may mark."""

    label_layers: int = 2
    """Multi-label: layers in the chain. 1 gives independent labels."""
    chain: Literal["sampled", "soft"] = "sampled"
    """Multi-label: whether a layer reads the earlier layers' labels or their probabilities."""
    threshold: Literal["auto", "regressed", "global", "per-label"] = "auto"
    """Multi-label: how probabilities become decisions. auto chooses on validation rows."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile the encoder. auto does so where the run is long enough to repay it."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the encoder in training. auto takes bfloat16 where the hardware is faster with it."""


@dataclass(kw_only=True, repr=False)
class Config(Options):
    """The settings as a saved run holds them: every part by its name."""

    guide: str = "lvvc"
    """q(z|x): lvvc, fvvc, distance, lowrank, or a .py file of your own."""
    prior: str = "orthogonal"
    """p(z|y): orthogonal, free, simplex, mixture, or a .py file of your own."""
    encoder: str = "auto"
    """auto, mlp, cnn, resnet20, resnet56, resnet110, resnet34 or timm:NAME."""
    partition: str = "learnt"
    """Multi-label: learnt, random, or a text file with one label a line and a blank line between layers."""
    seed: int = 0
    """Seeds the split, the initial weights and the noise."""


# name: (type, least value, whether that value itself is allowed, bound that must not be reached)
_RANGES: dict[str, tuple[type, float, bool, float]] = {
    "epochs": (Integral, 1, True, math.inf),
    "kl_weight": (Real, 0, True, math.inf),
    "prior_scale": (Real, 0, False, math.inf),
    "num_particles": (Integral, 1, True, math.inf),
    "num_draws": (Integral, 1, True, math.inf),
    "latent_dim": (Integral, 1, True, math.inf),
    "image_size": (Integral, 4, True, 2049),
    "dropout": (Real, 0, True, 1),
    "input_dropout": (Real, 0, True, 1),
    "batch_size": (Integral, 2, True, math.inf),
    "learning_rate": (Real, 0, False, math.inf),
    "weight_decay": (Real, 0, True, math.inf),
    "val_size": (Real, 0, True, math.inf),
    "conformal_size": (Real, 0, True, math.inf),
    "false_alarm_rate": (Real, 0, False, 1),
    "label_layers": (Integral, 1, True, math.inf),
    "seed": (Integral, 0, True, 2**32),
}


def checked_config(settings: dict[str, Any]) -> Config:
    """A Config of plain Python values, or an error that names the first bad one."""
    plain = {}
    for field in fields(Config):
        name, value = field.name, settings.get(field.name, field.default)
        if name in _RANGES and not (value is None and field.default is None):
            value = _checked_number(name, value)
        elif get_origin(field.type) is Literal and value not in get_args(field.type):
            raise InputError(f"{name} must be one of {listing(get_args(field.type))}, not {value!r}")
        elif field.type is bool:
            if value not in (True, False):
                raise InputError(f"{name} must be True or False, not {value!r}")
            value = bool(value)
        elif field.type is str:
            value = str(value)
        plain[name] = value
    plain["lr_drops"] = tuple(float(share) for share in plain["lr_drops"])
    if not all(0 < share < 1 for share in plain["lr_drops"]):
        raise InputError(f"lr_drops are shares of the run between 0 and 1, not {plain['lr_drops']}")
    return Config(**plain)


def _checked_number(name: str, value: Any) -> int | float:
    kind, low, closed, high = _RANGES[name]
    number: Any = value
    if (
        isinstance(value, bool)
        or not isinstance(value, kind)
        or not (low <= number < high)
        or (number == low and not closed)
    ):
        wanted = (
            f"{'a whole number' if kind is Integral else 'a number'} {'from' if closed else 'above'} {low}"
        )
        raise InputError(
            f"{name} must be {wanted}{f' and below {high}' if high < math.inf else ''}, not {value!r}"
        )
    return int(number) if kind is Integral else float(number)
