"""torch.compile for the encoder."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pyro_vbc.errors import warn
from pyro_vbc.utils.devices import FASTEST_CONVOLUTIONS, autocast


def compiled(body: nn.Module, example: Tensor, bfloat16: bool = False) -> Callable[[Tensor], Tensor]:
    """A compiled view of `body`. If compiling fails, as without a C++ compiler, it warns and gives `body`.

    The module keeps its own state-dict keys, and the trial step leaves no trace in it.
    """
    state_before = copy.deepcopy(body.state_dict())
    try:
        compiled_body: Callable[[Tensor], Tensor] = torch.compile(body, dynamic=False)
        with FASTEST_CONVOLUTIONS:
            with autocast(example.device, bfloat16):
                features = compiled_body(example)
            features.float().square().sum().backward()
    except Exception as error:  # a bug in the body itself is raised again at the first real step
        cause = " ".join(str(error).split())[:200]
        warn(f"the encoder could not be compiled, so it trains more slowly ({cause})")
        compiled_body = body
    body.zero_grad()
    body.load_state_dict(state_before)
    return compiled_body
