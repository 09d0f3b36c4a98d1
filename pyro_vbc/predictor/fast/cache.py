"""Keeps the fast form of an encoder until the encoder is trained further."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.predictor.fast.batchnorm import folded
from pyro_vbc.predictor.fast.lookup import with_lookup


class FastEncoder:
    """An encoder with its BatchNorm layers folded, or its first layer tabulated."""

    def __init__(self, source: Encoder) -> None:
        self.source = source
        self.encoder = with_lookup(folded(source))
        # Weights that the fast form shares with the source cannot go stale.
        shared = {tensor.data_ptr() for tensor in getattr(self.encoder, "member_tensors", ())}
        weights = () if self.encoder is source else source.body.state_dict().values()
        self._copied = [tensor for tensor in weights if tensor.data_ptr() not in shared]
        self._checksums = _checksums(self._copied)

    def is_current(self, source: Encoder) -> bool:
        return source is self.source and _checksums(self._copied) == self._checksums


def _checksums(tensors: list[Tensor]) -> list[float]:
    """Sums of the values. Version counters would not do: a fused optimizer does not raise them."""
    if all(tensor.is_cpu for tensor in tensors):
        # torch would wake its threads, which is slow compared with predicting one row.
        return [tensor.float().numpy().view(np.uint32).sum(dtype=np.uint32) for tensor in tensors]
    return torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).tolist()
