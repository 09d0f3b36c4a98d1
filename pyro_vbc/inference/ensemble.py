"""M modules of one shape as one module, whose inputs and outputs have a leading member axis."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.inference.distributions import stack


class Members(nn.ModuleList):
    """Any modules, run one after the other. Each sees its own rows, with no member axis."""

    def forward(self, x: Tensor) -> Any:
        outputs = [module(own) for module, own in zip(self, x.unbind(), strict=True)]
        return torch.stack(outputs) if isinstance(outputs[0], Tensor) else stack(outputs)


class MemberLinear(nn.Module):
    """M linear layers as one batched matrix product: [M, ..., in] -> [M, ..., out]."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return torch.baddbmm(self.bias, x, self.weight)
        return self(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])

    def member(self, index: int) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], self.weight.shape[2], device="meta")
        layer.weight, layer.bias = (
            nn.Parameter(t.detach()) for t in (self.weight[index].T, self.bias[index, 0])
        )
        return layer


def is_batchable(module: nn.Module) -> bool:
    """Whether its own class says that it runs with a member axis on its parameters.

    A subclass does not inherit that, because it may use the parameters in another way.
    """
    return bool(vars(module).get("batchable", vars(type(module)).get("batchable")))


def joined(build: Callable[[], nn.Module], count: int) -> Any:
    """`count` new modules as one. A single one stays as it is, with no member axis."""
    modules = [build() for _ in range(count)]
    if count == 1:
        return modules[0]
    return _batched(modules) if is_batchable(modules[0]) else Members(modules)


def _batched(modules: Sequence[Any]) -> nn.Module:
    """Linear layers become `MemberLinear`, and every other tensor gets a leading member axis."""
    first = modules[0]
    if type(first) is nn.Linear:
        return MemberLinear(modules)
    for name, _ in list(first.named_parameters(recurse=False)):
        setattr(first, name, nn.Parameter(torch.stack([getattr(one, name).detach() for one in modules])))
    for name, _ in list(first.named_buffers(recurse=False)):
        setattr(first, name, torch.stack([getattr(one, name) for one in modules]))
    for name, _ in list(first.named_children()):
        setattr(first, name, _batched([getattr(one, name) for one in modules]))
    return first


def member(module: nn.Module, index: int) -> Any:
    """One of several joined modules, as it was before. It shares their weights."""
    if isinstance(module, Members):
        return module[index]
    if isinstance(module, MemberLinear):
        return module.member(index)
    own = copy.copy(module)
    own._buffers = {name: buffer[index] for name, buffer in module.named_buffers(recurse=False)}
    own._parameters = module._parameters | {
        name: nn.Parameter(p.detach()[index]) for name, p in module.named_parameters(recurse=False)
    }
    own._modules = {name: member(child, index) for name, child in module.named_children()}
    return own
