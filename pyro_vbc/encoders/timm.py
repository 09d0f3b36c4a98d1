"""Pretrained backbones from timm."""

import re
from typing import Any

import torch
from torch import nn

from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.kind import ByRows, EncoderKind
from pyro_vbc.encoders.stems import ImageStem
from pyro_vbc.errors import InputError, import_extra


class Timm(EncoderKind):
    names = ("timm:NAME",)
    pretrained, largest_latent = True, 0
    defaults = (
        ({}, {"epochs": ByRows(2e4, -1, 3, 15), "batch_size": ByRows(1 / 16, 1, 16, 32), "augment": "auto"}),
        ({}, {"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.05, "backbone_rate": 0.1}),
    )

    def _model(self) -> tuple[Any, str]:
        timm = import_extra("timm", "timm", f"the encoder {self.setting!r}")
        name = self.setting.removeprefix("timm:")
        # Only names from timm's own list: opening a saved run must not fetch whatever its config points at.
        if not re.fullmatch(r"[\w.\-]+", name) or not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}: see timm.list_pretrained()")
        return timm, name

    def image_size(self) -> tuple[int, float]:
        own = self.own_preprocessing()
        return own["crop"], own["crop"] / own["resize"]

    def own_preprocessing(self) -> dict[str, Any]:
        timm, name = self._model()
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

    def preprocessing(self, schema: Schema, own: dict[str, Any] | None, standardize: bool) -> nn.Module:
        assert own is not None and isinstance(schema, ImageSchema)
        crop = own["crop"]
        resize = None if schema.shape[:2] == (crop, crop) else own["resize"] if schema.keep == 1 else crop
        stem = ImageStem((len(own["mean"]), crop, crop), False, resize, own["mode"])
        stem.mean.copy_(torch.tensor(own["mean"]).view(-1, 1, 1))
        stem.std.copy_(torch.tensor(own["std"]).view(-1, 1, 1))
        return stem

    def backbone(self, download: bool) -> nn.Module:
        timm, name = self._model()
        try:
            network = timm.create_model(name, pretrained=download, num_classes=0)
        except Exception as error:  # the hub's clients raise many kinds
            raise InputError(
                f"could not get the weights of {name!r} ({type(error).__name__}): check the network, "
                "or point HF_HOME at a cache that holds them"
            ) from error
        return network.to(memory_format=torch.channels_last)
