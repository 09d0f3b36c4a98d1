"""What pretrained image backbones share: defaults for fine-tuning, and their own preprocessing."""

from typing import Any

import torch
from torch import nn

from pyro_vbc.data.images.decode import Framing
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.spec import ByRows, Defaults, EncoderSpec
from pyro_vbc.encoders.stems import ImageStem


class Pretrained(EncoderSpec):
    """A subclass says how its backbone wants its images, in the result of `backbone_settings`.

    "resize": the length to which an image's shorter side is scaled.
    "crop": the side of the square that the backbone takes.
    "crop_mode": "center", "squash" or "border", as in timm.
    "mode": the interpolation.
    "mean" and "std": each channel's normalisation, for pixels from 0 to 1.
    """

    pretrained = True
    largest_latent = 0
    defaults: Defaults = (
        ({}, {"epochs": ByRows(2e4, -1, 3, 15), "batch_size": ByRows(1 / 16, 1, 16, 32), "augment": "auto"}),
        ({}, {"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.05, "backbone_rate": 0.1}),
    )

    def backbone_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def image_size(self) -> tuple[int, float]:
        settings = self.backbone_settings()
        return settings["crop"], min(1.0, settings["crop"] / settings["resize"])

    def framing(self) -> Framing:
        settings = self.backbone_settings()
        border_colour = tuple(round(255 * value) for value in settings["mean"])
        return settings["crop_mode"], settings["mode"], border_colour

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        assert backbone_settings is not None and isinstance(schema, ImageSchema)
        crop = backbone_settings["crop"]
        if schema.shape[:2] == (crop, crop):
            resize = None
        elif schema.keep == 1:
            resize = max(backbone_settings["resize"], crop)
        else:  # the schema has cropped the centre already
            resize = crop
        mode = "bilinear" if backbone_settings["mode"] == "bilinear" else "bicubic"
        mean, std = backbone_settings["mean"], backbone_settings["std"]
        stem = ImageStem((len(mean), crop, crop), standardize=False, resize=resize, mode=mode)
        stem.mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        stem.std.copy_(torch.tensor(std).view(-1, 1, 1))
        return stem
