"""A small convolutional network, for grey or tiny images."""

import math
from typing import Any

import torch
from torch import nn

from pyro_vbc.encoders.spec import LIGHT_LATENT, SMALL_BATCH, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.settings.plan import Plan

_STAGE_CHANNELS = (32, 64, 128)
"""Any further stage has as many channels as the last of these."""
_MAX_FINAL_PIXELS = 36
"""Stages are added until the feature map is this small."""


class CNN(EncoderSpec):
    names = ("cnn",)
    auto = {"images": True}
    bfloat16_from = 100_000
    mixing_from = 8
    defaults = (
        ({}, {"epochs": ByRows(4.5e5, -1, 8, 30), "batch_size": SMALL_BATCH, "augment": "auto"}),
        ({}, {"optimizer": "adamw", "learning_rate": 4e-3, "weight_decay": 0.05, "dropout": 0.1}),
        ({}, {"early": ["stage1", "stage2", "stage3"]}),
        *LIGHT_LATENT,
    )

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        channels, height, width = preprocessing.shape
        body = cnn(channels, height, width, plan.dim, plan.architecture["dropout"], plan.last_relu)
        body.low_level_layers = tuple(plan.architecture["early"])
        return body.to(memory_format=torch.channels_last)


def cnn(channels: int, height: int, width: int, dim: int, dropout: float, last_relu: bool) -> Layers:
    """[B, channels, height, width] -> [B, dim] through three convolutions, or more for large images."""
    stages: dict[str, nn.Module] = {}
    while len(stages) < len(_STAGE_CHANNELS) or height * width > _MAX_FINAL_PIXELS:
        out_channels = _STAGE_CHANNELS[min(len(stages), len(_STAGE_CHANNELS) - 1)]
        pool = min(height, width) > 4 or height * width > _MAX_FINAL_PIXELS
        if pool:
            height = math.ceil(height / 2)
            width = math.ceil(width / 2)
        stages[f"stage{len(stages) + 1}"] = Layers.of(
            conv=nn.Conv2d(channels, out_channels, 3, padding=1, bias=False),
            # Pooling first leaves BatchNorm and ReLU a quarter of the work.
            pool=nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
            norm=nn.BatchNorm2d(out_channels),
            activation=nn.ReLU(inplace=True),
        )
        channels = out_channels
    return Layers.of(
        **stages,
        flatten=nn.Flatten(),
        dropout=nn.Dropout(dropout),
        output=nn.Linear(channels * height * width, dim, bias=False),
        norm=nn.BatchNorm1d(dim),
        last_activation=nn.ReLU() if last_relu else nn.Identity(),
    )
