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

_UNSUPPORTED_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top")
_WITH_TEXT_HALF = ("siglip_vision_model", "clip_vision_model")
_CAPTION = "a photo of {}."


class HuggingFace(Pretrained):
    names = ("hf:NAME",)
    defaults = (*Pretrained.defaults, ({}, {"backbone_rate": 0.01}))

    @property
    def _name(self) -> str:
        return self.setting.removeprefix("hf:")

    def backbone_settings(self) -> dict[str, Any]:
        return self._settings

    @cached_property
    def _settings(self) -> dict[str, Any]:
        architecture = hub.architecture(self._name, "pixel_values")
        processor = hub.load_part("AutoImageProcessor", self._name).to_dict()
        return _preprocessing(processor, self._name) | {
            "model": architecture,
            "revision": hub.revision_of(self._name),
            # DINOv2's registers, and DeiT's distillation token, follow the class token and are no patches.
            "extra_tokens": architecture.get(
                "num_register_tokens", int(architecture["model_type"] == "deit")
            ),
            "has_text_half": architecture["model_type"] in _WITH_TEXT_HALF,
        }

    def download(self) -> None:
        """Puts the model's settings and weights into the cache. The weights are not loaded."""
        if self._settings["has_text_half"]:
            hub.load_part("AutoTokenizer", self._name)
        hub.download_weights(self._name)

    def backbone(self, download: bool) -> nn.Module:
        return _pooled(hub.Model.pretrained(self._name), self._settings)

    def backbone_for_loading(self, plan: Plan) -> nn.Module:
        assert plan.preprocessing is not None
        return _pooled(hub.Model.untrained(plan.preprocessing["model"]), plan.preprocessing)

    @torch.no_grad()
    def embed_captions(self, things: list[str]) -> Tensor:
        """[n, width]. Each row's product with a photo's features says how well the photo shows that thing."""
        model = hub.whole_model(self._name).eval()
        tokenizer = hub.load_part("AutoTokenizer", self._name)
        # SigLIP reads the last position, so it needs the padding that it was trained with.
        length = model.config.text_config.max_position_embeddings
        captions = [_CAPTION.format(thing.rstrip(".")) for thing in things]
        tokens = tokenizer(
            captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        chunks = tokens["input_ids"].split(64)
        embeddings = torch.cat([model.text_model(input_ids=chunk).pooler_output for chunk in chunks])
        if not hasattr(model, "visual_projection"):
            return nn.functional.normalize(embeddings, dim=1)
        # CLIP projects both halves. Taking the captions back through the photos' projection saves that layer.
        return (
            nn.functional.normalize(model.text_projection(embeddings), dim=1) @ model.visual_projection.weight
        )


def _pooled(vision: hub.Model, settings: dict[str, Any]) -> nn.Module:
    return AsCaptioned(vision) if settings.get("has_text_half") else Pooled(vision, settings["extra_tokens"])


def _preprocessing(processor: dict[str, Any], name: str) -> dict[str, Any]:
    """Translates an image processor's settings into the keys that `Pretrained` reads."""
    settings = _resizing(processor, name) | _normalisation(processor)
    if any(processor.get(step) for step in _UNSUPPORTED_STEPS):
        raise InputError(f"{name!r} has a step of preprocessing that is not supported: take it as timm:NAME")
    return settings


def _resizing(processor: dict[str, Any], name: str) -> dict[str, Any]:
    size = processor.get("size") or {}
    crop_size = size
    if processor.get("do_center_crop") and processor.get("crop_size"):
        crop_size = processor["crop_size"]
    resize = size.get("shortest_edge") or size.get("height")
    crop = crop_size.get("shortest_edge") or crop_size.get("height")
    if not resize or any(sides.get("height") != sides.get("width") for sides in (size, crop_size)):
        raise InputError(f"{name!r} takes pictures of the size {size}, and only squares are supported")
    squash = "height" in size
    if processor.get("crop_pct") and not squash:  # ConvNeXt's processor, which ResNets use too
        if resize >= 384:
            squash = True
        else:
            resize = int(resize / processor["crop_pct"])
    return {
        "crop": crop,
        "resize": resize,
        "crop_mode": "squash" if squash else "center",
        "mode": Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC)).name.lower(),
    }


def _normalisation(processor: dict[str, Any]) -> dict[str, list[float]]:
    """Each channel's mean and standard deviation, for pixels that run from 0 to 1 as the stem's do."""
    rescale_factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = 255 * rescale_factor
    if processor.get("do_normalize", True):
        mean, std = processor["image_mean"], processor["image_std"]
    else:
        mean, std = [0, 0, 0], [1, 1, 1]
    return {"mean": [value / white for value in mean], "std": [value / white for value in std]}


class Pooled(nn.Module):
    """Images [B, C, H, W] -> features [B, width].

    A convolutional model gives its pooled feature map. A transformer gives the mean of its patch tokens,
    after its class token if it has one.
    """

    def __init__(self, vision: hub.Model, extra_tokens: int) -> None:
        """`extra_tokens` lie between the class token and the patches."""
        super().__init__()
        self.first_patch = 1 + extra_tokens
        # A masked autoencoder would hide three quarters of the patches at random, and shuffle the rest.
        self.is_masked = hasattr(vision.model.config, "mask_ratio")
        if self.is_masked:
            vision.model.config.mask_ratio = 0.0
        self.vision = vision
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in vision.state_dict()
        )
        for name, parameter in vision.named_parameters():
            # Data-parallel training does not allow a trainable parameter that gets no gradient.
            if any(unused in name for unused in hub.UNUSED_WEIGHTS):
                parameter.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        inputs = {"pixel_values": x}
        if self.is_masked:  # the patches are sorted by this noise
            patches = self.vision.model.embeddings.patch_embeddings.num_patches
            inputs["noise"] = torch.arange(patches, device=x.device).expand(x.shape[0], -1)
        outputs = self.vision(**inputs)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return outputs.get("pooler_output", hidden.mean((2, 3))).flatten(1)
        if self.has_class_token:
            return torch.cat([hidden[:, 0], hidden[:, self.first_patch :].mean(1)], 1)
        return hidden.mean(1)


class AsCaptioned(nn.Module):
    """Images [B, C, H, W] -> the features [B, width] that the model was trained to match with captions."""

    def __init__(self, vision: hub.Model) -> None:
        super().__init__()
        self.vision = vision

    def forward(self, x: Tensor) -> Tensor:
        return self.vision(pixel_values=x).pooler_output
