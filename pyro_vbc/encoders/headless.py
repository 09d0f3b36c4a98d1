"""Features from a user's whole classifier."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.utils.devices import is_exporting


class _Reached(Exception):
    pass


class _Stop(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = head.in_features, head.out_features  # forward may read them
        self.traced: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        if not is_exporting():
            raise _Reached(features)
        # The exporter cannot follow an exception. It drops what comes after as unused.
        self.traced.append(features)
        return features.new_zeros(*features.shape[:-1], self.out_features)


class Headless(nn.Module):
    """Gives what goes into the layer of `net` that is called `head`, and takes that layer out.

    The pass ends there, so that a softmax after it does not run either. A hook would not suit threads.
    """

    def __init__(self, net: nn.Module, head: str) -> None:
        super().__init__()
        parent, _, child = head.rpartition(".")
        setattr(net.get_submodule(parent), child, _Stop(net.get_submodule(head)))
        self.net, self.head = net, head

    def forward(self, x: Tensor) -> Tensor:
        try:
            self.net(x)
        except _Reached as reached:
            return reached.args[0]
        return self.net.get_submodule(self.head).traced.pop()  # type: ignore[operator, union-attr]


@torch.no_grad()
def find_head(net: nn.Module, x: Tensor, num_classes: int) -> str:
    """The name of the linear layer that runs last, if it gives the logits of the classes. Else ""."""
    ran: list[nn.Module] = []
    names = {layer: name for name, layer in net.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in names]
    try:
        output = net.eval()(x)
    except RuntimeError:  # the caller's own pass reports it
        return ""
    finally:
        for hook in hooks:
            hook.remove()
    if not ran or not isinstance(output, Tensor):
        return ""
    last: nn.Linear = ran[-1]  # type: ignore[assignment]
    logits = last.out_features in (1, num_classes) and output.numel() == len(x) * last.out_features
    return names[last] if logits else ""
