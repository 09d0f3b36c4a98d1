"""The user's own module."""

import copy

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.mlp import MLP
from pyro_vbc.encoders.spec import SMALL_BATCH, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers


class OwnModule(EncoderSpec):
    accepts = ("a table", "images")
    pretrained = True
    defaults = (
        *MLP.defaults,
        ({}, {"aim_head": False, "members": 1}),
        ({"images": True}, {"epochs": ByRows(4.5e5, -1, 8, 30), "batch_size": SMALL_BATCH}),
        ({"images": True}, {"learning_rate": 1e-3, "keep_best": False}),
    )

    def image_size(self) -> tuple[int, float]:
        """The module was made for the user's own sizes."""
        return 1024, 1.0

    def backbone(self, download: bool) -> nn.Module:
        return Layers.of(contiguous=_Contiguous(), module=copy.deepcopy(self.setting).cpu().float())


class _Contiguous(nn.Module):
    """Undoes channels-last, because the user's module may call `view` on what it gets."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.contiguous_format)
