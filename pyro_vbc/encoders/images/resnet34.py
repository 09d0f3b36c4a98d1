"""torchvision's ResNet-34, untrained and without its head, for images of ImageNet's size."""

from typing import Any

import torch
from torch import nn

from pyro_vbc.encoders.spec import UNBOUNDED, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.settings.plan import Plan


class ResNet34(EncoderSpec):
    names = ("resnet34",)
    width = 512
    compile_from = 250_000
    bfloat16_from = 100_000
    defaults = (
        ({}, {"epochs": 90, "batch_size": ByRows(1 / 16, 1, 16, 256), "augment": "auto"}),
        ({}, {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 1e-4}),
        ({"may_mirror": True, "side": (65, UNBOUNDED)}, {"augment": "resized-crop"}),
    )

    def image_size(self) -> tuple[int, float]:
        return 224, 224 / 256

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        return resnet34(preprocessing.shape[0]).to(memory_format=torch.channels_last)


def resnet34(channels: int) -> Layers:
    """[B, channels, H, W] -> [B, 512]."""
    from torchvision import models

    net = models.resnet34()
    if channels != 3:
        net.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    body = Layers.of(
        input=Layers.of(conv=net.conv1, norm=net.bn1, activation=net.relu, pool=net.maxpool),
        **{f"stage{i}": getattr(net, f"layer{i}") for i in (1, 2, 3, 4)},
        pool=net.avgpool,
        flatten=nn.Flatten(),
    )
    body.low_level_layers = ("stage2",)
    return body
