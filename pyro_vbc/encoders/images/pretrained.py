"""What pretrained image backbones share: a recipe for fine-tuning, and preprocessing of their own."""

from typing import Any

import torch
from torch import nn

from pyro_vbc.data.images.decode import Framing
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.spec import ByRows, Defaults, EncoderSpec
from pyro_vbc.encoders.stems import ImageStem


class Pretrained(EncoderSpec):
    """`own_preprocessing` has the sides "resize" and "crop", "crop_mode", "mode", "mean" and "std"."""

    pretrained, largest_latent = True, 0
    defaults: Defaults = (
        ({}, {"epochs": ByRows(2e4, -1, 3, 15), "batch_size": ByRows(1 / 16, 1, 16, 32), "augment": "auto"}),
        ({}, {"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.05, "backbone_rate": 0.1}),
    )

    def own_preprocessing(self) -> dict[str, Any]:
        raise NotImplementedError

    def image_size(self) -> tuple[int, float]:
        own = self.own_preprocessing()
        return own["crop"], min(1.0, own["crop"] / own["resize"])

    def framing(self) -> Framing:
        own = self.own_preprocessing()
        return own["crop_mode"], own["mode"], tuple(round(255 * level) for level in own["mean"])

    def preprocessing(self, schema: Schema, own: dict[str, Any] | None, standardize: bool) -> nn.Module:
        assert own is not None and isinstance(schema, ImageSchema)
        crop = own["crop"]
        resize = None if schema.shape[:2] == (crop, crop) else own["resize"] if schema.keep == 1 else crop
        mode = "bilinear" if own["mode"] == "bilinear" else "bicubic"
        stem = ImageStem((len(own["mean"]), crop, crop), False, resize and max(resize, crop), mode)
        stem.mean.copy_(torch.tensor(own["mean"]).view(-1, 1, 1))
        stem.std.copy_(torch.tensor(own["std"]).view(-1, 1, 1))
        return stem
