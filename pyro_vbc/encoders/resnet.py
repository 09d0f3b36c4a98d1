"""The residual networks of "Deep Residual Learning for Image Recognition"."""

from torch import Tensor, nn

from pyro_vbc.encoders.base import Staged


def _convolution(channels: int, out: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels, out, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(out))


class Block(nn.Module):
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


def cifar_resnet(depth: int, channels: int, last_relu: bool = True) -> Staged:
    """[B, channels, H, W] -> [B, 64], with widths 16, 32 and 64."""
    blocks = (depth - 2) // 6
    stages = [
        nn.Sequential(
            *(
                Block(width if i else before, width, relu=last_relu or width < 64 or i < blocks - 1)
                for i in range(blocks)
            )
        )
        for before, width in ((16, 16), (16, 32), (32, 64))
    ]
    body = Staged(
        _convolution(channels, 16), nn.ReLU(inplace=True), *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    body.early_stages = 4
    return body


def resnet34(channels: int) -> Staged:
    """torchvision's ResNet-34, untrained and without its head: [B, channels, H, W] -> [B, 512]."""
    from torchvision import models

    net = models.resnet34()
    if channels != 3:
        net.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    body = Staged(
        nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool),
        *(net.layer1, net.layer2, net.layer3, net.layer4, net.avgpool, nn.Flatten()),
    )
    body.early_stages = 3
    return body
