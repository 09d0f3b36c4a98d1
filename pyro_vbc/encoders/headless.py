"""Features from a user's whole classifier."""

from torch import Tensor, nn


class _Reached(Exception):
    pass


class _Stop(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        raise _Reached(features)


class Headless(nn.Module):
    """Gives what goes into the last linear layer of `net`, and takes that layer out.

    The pass ends there, so that a softmax after it does not run either. A hook would not suit threads.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        parent, _, child = _linear_layers(net)[-1][0].rpartition(".")
        setattr(net.get_submodule(parent), child, _Stop())
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        try:
            return self.net(x)
        except _Reached as reached:
            return reached.args[0]


def is_classifier(net: nn.Module, width: int, num_classes: int) -> bool:
    """Whether `net`, whose output has this width, ends in a logit for each class, or one for two classes."""
    layers = _linear_layers(net)
    return width in (1, num_classes) and bool(layers) and layers[-1][1].out_features == width


def _linear_layers(net: nn.Module) -> list[tuple[str, nn.Linear]]:
    return [(name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear)]
