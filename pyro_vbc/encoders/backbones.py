"""Pretrained backbones from timm."""

import re
from typing import Any

from torch import nn

from pyro_vbc.errors import InputError, import_extra

PREFIX = "timm:"


def _timm(encoder: str) -> tuple[Any, str]:
    timm = import_extra("timm", "timm", f"the encoder {encoder!r}")
    name = encoder.removeprefix(PREFIX)
    # Only names from timm's own list: opening a saved run must not fetch whatever its config points at.
    if not re.fullmatch(r"[\w.\-]+", name) or not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}: see timm.list_pretrained()")
    return timm, name


def preprocessing(encoder: str) -> dict[str, Any]:
    """The backbone's own input size, resizing and normalisation."""
    timm, name = _timm(encoder)
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise InputError(f"timm has no weights {name!r}: see timm.list_pretrained()") from error
    crop = config.input_size[-1]
    return {
        "crop": crop,
        "resize": int(crop / (config.crop_pct or 1)),
        "mode": "bicubic" if config.interpolation == "bicubic" else "bilinear",
        "mean": list(config.mean),
        "std": list(config.std),
    }


def backbone(encoder: str, pretrained: bool) -> nn.Module:
    """The network without its head. A saved run brings its own weights, and needs no download."""
    timm, name = _timm(encoder)
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0)
    except Exception as error:  # the hub's clients raise many kinds
        raise InputError(
            f"could not get the weights of {name!r} ({type(error).__name__}): check the network, "
            "or point HF_HOME at a cache that holds them"
        ) from error
