"""Pretrained backbones from timm."""

import re
from types import ModuleType
from typing import Any

import torch
from torch import nn

from pyro_vbc.encoders.images.pretrained import Pretrained
from pyro_vbc.errors import InputError, import_extra


class Timm(Pretrained):
    names = ("timm:NAME",)

    def _timm_and_name(self) -> tuple[ModuleType, str]:
        """The timm package, and the model's name in it."""
        timm = import_extra("timm", "timm", f"the encoder {self.setting!r}")
        name = self.setting.removeprefix("timm:")
        # Only names from timm's own list: opening a saved run must not fetch whatever its config points at.
        if not re.fullmatch(r"[\w.\-]+", name) or not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}: see timm.list_pretrained()")
        return timm, name

    def backbone_settings(self) -> dict[str, Any]:
        timm, name = self._timm_and_name()
        try:
            config = timm.get_pretrained_cfg(name, allow_unregistered=False)
        except RuntimeError as error:
            raise InputError(f"timm has no weights {name!r}: see timm.list_pretrained()") from error
        crop = config.input_size[-1]
        return {
            "crop": crop,
            "resize": int(crop / (config.crop_pct or 1)),
            "crop_mode": config.crop_mode or "center",
            "mode": config.interpolation or "bilinear",
            "mean": list(config.mean),
            "std": list(config.std),
        }

    def backbone(self, download: bool) -> nn.Module:
        timm, name = self._timm_and_name()
        try:
            network = timm.create_model(name, pretrained=download, num_classes=0)
        except Exception as error:  # the hub's clients raise many kinds
            raise InputError(
                f"could not get the weights of {name!r} ({type(error).__name__}): check the network, "
                "or point HF_HOME at a cache that holds them"
            ) from error
        return network.to(memory_format=torch.channels_last)
