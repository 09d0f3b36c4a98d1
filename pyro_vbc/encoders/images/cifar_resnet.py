"""The CIFAR networks of "Deep Residual Learning for Image Recognition"."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.spec import COLOUR_OOD, LIGHT_LATENT, SMALL_BATCH, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.settings.plan import Plan


class CifarResNet(EncoderSpec):
    names = ("resnet20", "resnet56", "resnet110")
    width = 64
    signed = True
    compile_from = 250_000
    bfloat16_from = 100_000
    defaults = (
        ({}, {"epochs": ByRows(1.5e6, -1, 30, 60), "batch_size": SMALL_BATCH, "augment": "auto"}),
        # The learning rate is 0.2 at a batch of 128, and is proportional to the batch size.
        ({}, {"optimizer": "sgd", "learning_rate": ByRows(0.2 / 2048, 1, 0.025, 0.2), "weight_decay": 5e-4}),
        *LIGHT_LATENT,
        *COLOUR_OOD,
    )

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        depth = int(self.setting.removeprefix("resnet"))
        body = cifar_resnet(depth, preprocessing.shape[0], plan.last_relu)
        return body.to(memory_format=torch.channels_last)


def _convolution(in_channels: int, out_channels: int, stride: int = 1) -> Layers:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return Layers.of(conv=conv, norm=nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """Two convolutions and a parameter-free shortcut. A block that adds channels also halves the sides."""

    def __init__(self, in_channels: int, out_channels: int, relu: bool = True) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.relu = relu
        self.first = _convolution(in_channels, out_channels, stride=2 if self.added_channels else 1)
        self.second = _convolution(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        if self.added_channels:
            padding = self.added_channels // 2
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, padding, padding))
        y += x
        return y.relu_() if self.relu else y


def _stage(in_channels: int, out_channels: int, num_blocks: int, last_relu: bool = True) -> Layers:
    blocks = {}
    for number in range(1, num_blocks + 1):
        relu = last_relu or number < num_blocks
        blocks[f"block{number}"] = ResidualBlock(in_channels, out_channels, relu)
        in_channels = out_channels
    return Layers.of(**blocks)


def cifar_resnet(depth: int, channels: int, last_relu: bool = True) -> Layers:
    """[B, channels, H, W] -> [B, 64], through stages of 16, 32 and 64 channels."""
    blocks_per_stage = (depth - 2) // 6
    stages = {
        "stage1": _stage(16, 16, blocks_per_stage),
        "stage2": _stage(16, 32, blocks_per_stage),
        "stage3": _stage(32, 64, blocks_per_stage, last_relu),
    }
    body = Layers.of(
        input=_convolution(channels, 16),
        activation=nn.ReLU(inplace=True),
        **stages,
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
    )
    body.low_level_layers = ("stage2",)
    return body
