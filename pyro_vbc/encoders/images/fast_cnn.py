"""A quickly trained network for small images, after "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.spec import COLOUR_OOD, UNBOUNDED, ByRows, Condition, Defaults, EncoderSpec
from pyro_vbc.encoders.stems import ImageStem
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import is_exporting

RATES = {
    Role.NORM: (0.4, 1),
    Role.OUTPUT: (0.04, 1),
    Role.GUIDE: (0.04, 1),
    Role.HEAD: (0.04, 1),
    Role.PRIOR: (0.04, 1),
}
"""For each role, the factors on the learning rate and on the weight decay."""
_PATCH_VALUES = 1 << 22
"""The whitening is fitted to images that hold about this many values."""


class FastCNN(EncoderSpec):
    names: tuple[str, ...] = ("fast-cnn",)
    auto: Condition | None = {"images": True, "channels": (2, UNBOUNDED), "side": (24, UNBOUNDED)}
    bfloat16_from = 100_000
    mixing_from = 30
    # Chosen on CIFAR-10's validation rows.
    defaults: Defaults = (
        ({}, {"epochs": ByRows(3000, -0.5, 14, 60), "batch_size": ByRows(1 / 16, 1, 16, 256)}),
        ({}, {"optimizer": "muon", "learning_rate": ByRows(0.08 / 64, 0.5, 0.03, 0.08), "beta2": 0.95}),
        ({}, {"widths": [32, 80, 192], "weight_decay": 0.01, "warm_up": 0.05, "aim_head": True}),
        ({}, {"augment": "auto", "alternate_flips": True, "rates": RATES}),
        *COLOUR_OOD,
    )

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        assert isinstance(schema, ImageSchema)
        if min(schema.height, schema.width) < 2:
            raise InputError("fast-cnn needs images of at least 2 pixels a side: use the encoder cnn")
        return WhiteningStem((schema.channels, schema.height, schema.width), standardize)

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        channels = preprocessing.shape[0]
        side = min(preprocessing.shape[1:])
        stages = {}
        for number, width in enumerate(plan.architecture["widths"], 1):
            pool = side >= 4
            stages[f"stage{number}"] = _stage(channels, width, pool)
            channels = width
            if pool:
                side //= 2
        body = _Body.of(
            **stages,
            pool=_GlobalMaxPool(1),
            flatten=nn.Flatten(),
            output=nn.Linear(channels, plan.dim),
        )
        body.low_level_layers = tuple(stages)
        return body.to(memory_format=torch.channels_last)


class WideFastCNN(FastCNN):
    names = ("fast-cnn-wide",)
    auto = None
    defaults = (*FastCNN.defaults, ({}, {"widths": [64, 160, 256]}))


class WhiteningStem(ImageStem):
    """Images -> SiLU of the whitened 2 × 2 patches and of their negatives, [B, 8C, H - 1, W - 1]."""

    filters: Tensor

    def __init__(self, shape: tuple[int, int, int], standardize: bool) -> None:
        super().__init__(shape, standardize)
        channels, height, width = shape
        self.shape = (8 * channels, height - 1, width - 1)
        self.register_buffer("filters", torch.zeros(8 * channels, channels, 2, 2))

    def fit(self, x: Tensor) -> None:
        """Takes the filters from the principal axes of the patches of the training images x."""
        super().fit(x)
        step = 1 + x.numel() // _PATCH_VALUES
        images = super().forward(x[::step])
        patches = nn.functional.unfold(images, 2).transpose(0, 1).flatten(1).double()
        variances, axes = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (axes / (variances + 5e-4 * variances.mean() + 1e-12).sqrt()).T
        self.filters.copy_(torch.cat([filters, -filters]).view_as(self.filters))

    def forward(self, x: Tensor) -> Tensor:
        whitened = nn.functional.conv2d(super().forward(x), self.filters)
        return nn.functional.silu(whitened, inplace=True)


class _Body(Layers):
    output: nn.Linear

    def parameter_roles(self) -> Roles:
        return {
            Role.FILTERS: [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv2d)],
            Role.NORM: [layer.bias for layer in self.modules() if isinstance(layer, nn.BatchNorm2d)],
            Role.OUTPUT: self.output.parameters(),
        }


class _GlobalMaxPool(nn.AdaptiveMaxPool2d):
    def forward(self, x: Tensor) -> Tensor:
        # Some versions of the ONNX exporter have no adaptive max-pooling.
        return x.amax((2, 3), keepdim=True) if is_exporting() else super().forward(x)


def _stage(channels: int, width: int, pool: bool) -> Layers:
    return Layers.of(
        conv1=_convolution(channels, width),
        pool=nn.MaxPool2d(2) if pool else nn.Identity(),
        norm1=_norm(width),
        activation1=nn.SiLU(),
        conv2=_convolution(width, width),
        norm2=_norm(width),
        activation2=nn.SiLU(),
    )


def _convolution(channels: int, width: int) -> nn.Conv2d:
    """A convolution whose first `channels` filters start as the identity."""
    conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:channels])
    return conv


def _norm(width: int) -> nn.BatchNorm2d:
    """A BatchNorm whose scale stays at 1."""
    norm = nn.BatchNorm2d(width, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
