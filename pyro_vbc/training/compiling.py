"""torch.compile, with a quiet way back where it does not work."""

import copy
import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pyro_vbc.devices import FASTEST_CONVOLUTIONS, autocast


def compiled(body: nn.Module, example: Tensor, bfloat16: bool = False) -> Callable[[Tensor], Tensor]:
    """A compiled view of `body`, or `body` itself if compiling fails, as it does without a C++ compiler.

    The module keeps its own state-dict keys, and the trial step leaves no trace in it.
    """
    before = copy.deepcopy(body.state_dict())
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        fast: Callable[[Tensor], Tensor] = torch.compile(body, dynamic=False)
        with FASTEST_CONVOLUTIONS:
            with autocast(example.device, bfloat16):
                features = fast(example)
            features.float().square().sum().backward()
    except Exception:  # a fault of the body's own shows again at the first real step
        fast = body
    finally:
        logging.disable(level)
    body.zero_grad()
    body.load_state_dict(before)
    return fast
