"""The user's own PyTorch module as the encoder."""

import copy

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.mlp import MLP
from pyro_vbc.encoders.spec import SMALL_BATCH, ByRows, EncoderSpec
from pyro_vbc.inference.encoder import Layers


class CustomModule(EncoderSpec):
    """Its `setting` is the module. A copy is trained, so the user's module does not change."""

    accepts = ("a table", "images")
    pretrained = True
    defaults = (
        *MLP.defaults,
        ({}, {"aim_head": False, "members": 1}),
        ({"images": True}, {"epochs": ByRows(4.5e5, -1, 8, 30), "batch_size": SMALL_BATCH}),
        ({"images": True}, {"learning_rate": 1e-3, "keep_best": False}),
    )

    def image_size(self) -> tuple[int, float]:
        """Images keep their size up to a generous limit, because the module was made for that size."""
        return 1024, 1.0

    def backbone(self, download: bool) -> nn.Module:
        module = copy.deepcopy(self.setting).cpu().float()
        return Layers.of(contiguous=_Contiguous(), module=module)


class _Contiguous(nn.Module):
    """Undoes the channels-last layout, because the user's module may call `view` on its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.contiguous_format)
