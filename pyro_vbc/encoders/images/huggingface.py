"""Pretrained image models from Hugging Face, by name or from a folder."""

from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from pyro_vbc.encoders import hub
from pyro_vbc.encoders.images.pretrained import Pretrained
from pyro_vbc.errors import InputError
from pyro_vbc.settings.plan import Plan


class HuggingFace(Pretrained):
    names = ("hf:NAME",)
    defaults = (*Pretrained.defaults, ({}, {"backbone_rate": 0.01}))

    @property
    def _name(self) -> str:
        return self.setting.removeprefix("hf:")

    def own_preprocessing(self) -> dict[str, Any]:
        return self._settings

    @cached_property
    def _settings(self) -> dict[str, Any]:
        model = hub.config(self._name, "pixel_values")
        return _preprocessing(hub.fetch("AutoImageProcessor", self._name).to_dict(), self._name) | {
            "model": model
        }

    def backbone(self, download: bool) -> nn.Module:
        return Pooled(hub.Model.pretrained(self._name))

    def rebuilt(self, plan: Plan) -> nn.Module:
        assert plan.preprocessing is not None
        return Pooled(hub.Model.blank(plan.preprocessing["model"]))


def _preprocessing(processor: dict[str, Any], name: str) -> dict[str, Any]:
    """An image processor's settings in the terms of `Pretrained`."""
    size = processor.get("size") or {}
    cut = (processor.get("do_center_crop") and processor.get("crop_size")) or size
    resize, crop = (sides.get("shortest_edge") or sides.get("height") for sides in (size, cut))
    if not resize or any(sides.get("height") != sides.get("width") for sides in (size, cut)):
        raise InputError(f"{name!r} takes pictures of the size {size}, and only squares are supported")
    squash = "height" in size
    if processor.get("crop_pct") and not squash:  # ConvNeXt's processor, which ResNets use too
        squash = resize >= 384
        resize = resize if squash else int(resize / processor["crop_pct"])
    # The stem's pixels run from 0 to 1.
    white = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    normalised = processor.get("do_normalize", True)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalised else ([0] * 3, [1] * 3)
    if any(processor.get(key) for key in ("do_flip_channel_order", "rescale_offset", "include_top")):
        raise InputError(f"{name!r} has a step of preprocessing that is not supported: take it as timm:NAME")
    return {
        "crop": crop,
        "resize": resize,
        "crop_mode": "squash" if squash else "center",
        "mode": Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC)).name.lower(),
        "mean": [level / white for level in mean],
        "std": [level / white for level in std],
    }


class Pooled(nn.Module):
    """Images -> a convolutional model's pooled map, or a transformer's class token and mean token."""

    def __init__(self, vision: hub.Model) -> None:
        super().__init__()
        self.vision = vision
        self.class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in vision.state_dict()
        )
        for name, parameter in vision.named_parameters():
            # These get no gradient, which data-parallel training does not allow.
            if any(unused in name for unused in ("pooler.", "mask_token", "post_layernorm", "model.head.")):
                parameter.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.vision(pixel_values=x)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return outputs.get("pooler_output", hidden.mean((2, 3))).flatten(1)
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1) if self.class_token else hidden.mean(1)
