"""Takes features from a user's trained classifier, by cutting off its last linear layer, the head."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.utils.devices import is_exporting


class _HeadReached(Exception):
    """Ends the forward pass. Its argument is the features."""


class _Stop(nn.Module):
    """Stands in for the head, and catches the features that go into it."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        # The user's `forward` may read the head's sizes.
        self.in_features = head.in_features
        self.out_features = head.out_features
        self.traced: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        if not is_exporting():
            raise _HeadReached(features)
        # The exporter cannot follow an exception. It drops the layers after the head as unused.
        self.traced.append(features)
        return features.new_zeros(*features.shape[:-1], self.out_features)


class Headless(nn.Module):
    """Returns the input of the layer of `net` that is called `head`. That layer is removed from `net`.

    The pass ends at the head, so a softmax after it does not run either. A hook would not be thread-safe.
    """

    def __init__(self, net: nn.Module, head: str) -> None:
        super().__init__()
        parent, _, child = head.rpartition(".")
        setattr(net.get_submodule(parent), child, _Stop(net.get_submodule(head)))
        self.net = net
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        try:
            self.net(x)
        except _HeadReached as reached:
            return reached.args[0]
        return self.net.get_submodule(self.head).traced.pop()  # type: ignore[operator, union-attr]


@torch.no_grad()
def find_head(net: nn.Module, x: Tensor, num_classes: int) -> str:
    """The name of the linear layer that runs last, if it gives the classes' logits, and otherwise ""."""
    layers_run: list[nn.Module] = []
    names = {layer: name for name, layer in net.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_hook(lambda layer, *_: layers_run.append(layer)) for layer in names]
    try:
        output = net.eval()(x)
    except RuntimeError:  # the caller runs the network again, and reports the failure then
        return ""
    finally:
        for hook in hooks:
            hook.remove()
    if not layers_run or not isinstance(output, Tensor):
        return ""
    last: nn.Linear = layers_run[-1]  # type: ignore[assignment]
    gives_logits = last.out_features in (1, num_classes) and output.numel() == len(x) * last.out_features
    return names[last] if gives_logits else ""
