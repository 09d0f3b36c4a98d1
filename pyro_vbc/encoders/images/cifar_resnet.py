"""The CIFAR networks of "Deep Residual Learning for Image Recognition"."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.spec import SMALL_BATCH, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.settings.plan import Plan


class CifarResNet(EncoderSpec):
    names = ("resnet20", "resnet56", "resnet110")
    width, signed = 64, True
    compile_from, bfloat16_from = 250_000, 100_000
    defaults = (
        ({}, {"epochs": ByRows(1.5e6, -1, 30, 60), "batch_size": SMALL_BATCH, "augment": "auto"}),
        # The rate is 0.2 at a batch of 128, and falls with the batch.
        ({}, {"optimizer": "sgd", "learning_rate": ByRows(0.2 / 2048, 1, 0.025, 0.2), "weight_decay": 5e-4}),
    )

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        body = cifar_resnet(int(self.setting.removeprefix("resnet")), preprocessing.shape[0], plan.last_relu)
        return body.to(memory_format=torch.channels_last)


def _convolution(channels: int, out: int, stride: int = 1) -> Layers:
    conv = nn.Conv2d(channels, out, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return Layers.of(conv=conv, norm=nn.BatchNorm2d(out))


class ResidualBlock(nn.Module):
    """Two convolutions and a parameter-free shortcut."""

    def __init__(self, channels: int, out: int, relu: bool = True) -> None:
        super().__init__()
        self.added, self.relu = out - channels, relu
        self.first = _convolution(channels, out, 2 if self.added else 1)
        self.second = _convolution(out, out)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        if self.added:
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        y += x
        return y.relu_() if self.relu else y


def cifar_resnet(depth: int, channels: int, last_relu: bool = True) -> Layers:
    """[B, channels, H, W] -> [B, 64], with widths 16, 32 and 64."""
    count = (depth - 2) // 6

    def stage(before: int, width: int, last_relu: bool = True) -> Layers:
        blocks = (
            ResidualBlock(width if i else before, width, last_relu or i < count - 1) for i in range(count)
        )
        return Layers.of(**{f"block{i}": block for i, block in enumerate(blocks, 1)})

    stages = {"stage1": stage(16, 16), "stage2": stage(16, 32), "stage3": stage(32, 64, last_relu)}
    body = Layers.of(
        input=_convolution(channels, 16),
        activation=nn.ReLU(inplace=True),
        **stages,
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
    )
    body.low_level_layers = ("stage2",)
    return body
