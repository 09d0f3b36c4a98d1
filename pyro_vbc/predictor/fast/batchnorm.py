"""A faster copy of an encoder for prediction."""

import copy
from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.inference.ensemble import Members


def folded(encoder: Encoder) -> Encoder:
    """The same function in eval mode, with each BatchNorm merged into the layer before it.

    Only built-in encoders are folded. In any other module, adjacent layers may not run one after the other.
    """
    member = encoder.body[0] if isinstance(encoder.body, Members) else encoder.body
    has_norm = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in encoder.body.modules())
    if not getattr(member, "foldable", False) or not has_norm:
        return encoder
    body = copy.deepcopy(encoder.body).eval()
    for sequence in [module for module in body.modules() if isinstance(module, nn.Sequential)]:
        for i, (layer, norm) in enumerate(pairwise(list(sequence))):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                sequence[i] = fuse_conv_bn_eval(layer, norm)
                sequence[i + 1] = nn.Identity()
            elif isinstance(layer, nn.Linear) and isinstance(norm, nn.BatchNorm1d):
                sequence[i] = fuse_linear_bn_eval(layer, norm)
                sequence[i + 1] = nn.Identity()
    return Encoder(encoder.stem, body.requires_grad_(False), encoder.members).eval()
