"""Runs the M members of an ensemble as one module, whose inputs and outputs have a leading member axis."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pyro_vbc.inference.distributions import stack
from pyro_vbc.utils.devices import is_exporting


class Members(nn.ModuleList):
    """Members of any class, run in a loop. Each gets its slice of the input, with no member axis."""

    def forward(self, x: Tensor) -> Any:
        outputs = [module(rows) for module, rows in zip(self, x.unbind(), strict=True)]
        return torch.stack(outputs) if isinstance(outputs[0], Tensor) else stack(outputs)


class MemberLinear(nn.Module):
    """M linear layers as one batched matrix product: [M, ..., in] -> [M, ..., out].

    The output and the input's gradient keep the input's layout. Arithmetic across two layouts is slow.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 3:
            return self(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])
        if has_rows_last(x):
            return torch.baddbmm(self.bias.mT, self.weight.mT, x.mT).mT
        return torch.baddbmm(self.bias, x, self.weight)

    def member(self, index: int) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], self.weight.shape[2], device="meta")
        layer.weight = nn.Parameter(self.weight[index].T.detach())
        layer.bias = nn.Parameter(self.bias[index, 0].detach())
        return layer


def has_rows_last(x: Tensor) -> bool:
    """Whether x [..., B, width] lies in memory as [..., width, B]."""
    return not is_exporting() and x.stride(-1) > 1 and x.stride(-2) == 1


def is_batchable(module: nn.Module) -> bool:
    """Whether the module, or its exact class, declares that it runs with a member axis on its parameters.

    A subclass does not inherit `batchable`, because it may use the parameters in another way.
    """
    class_default = vars(type(module)).get("batchable")
    return bool(vars(module).get("batchable", class_default))


def stack_members(build: Callable[[], nn.Module], count: int) -> Any:
    """Builds `count` members, and returns them as one module. A single member gets no member axis."""
    modules = [build() for _ in range(count)]
    if count == 1:
        return modules[0]
    return _batched(modules) if is_batchable(modules[0]) else Members(modules)


def _batched(modules: Sequence[nn.Module]) -> nn.Module:
    """Merges all modules into the first, in place.

    Linear layers become `MemberLinear`, and every other tensor gets a leading member axis.
    """
    merged = modules[0]
    if type(merged) is nn.Linear:
        return MemberLinear(cast(Sequence[nn.Linear], modules))
    for name, _ in list(merged.named_parameters(recurse=False)):
        stacked = torch.stack([getattr(module, name).detach() for module in modules])
        setattr(merged, name, nn.Parameter(stacked))
    for name, _ in list(merged.named_buffers(recurse=False)):
        setattr(merged, name, torch.stack([getattr(module, name) for module in modules]))
    for name, _ in list(merged.named_children()):
        setattr(merged, name, _batched([getattr(module, name) for module in modules]))
    return merged


def member(module: nn.Module, index: int) -> Any:
    """One member of a `stack_members` module, without the member axis. It shares the weights."""
    if isinstance(module, Members):
        return module[index]
    if isinstance(module, MemberLinear):
        return module.member(index)
    single = copy.copy(module)
    single._buffers = {name: buffer[index] for name, buffer in module.named_buffers(recurse=False)}
    single._parameters = module._parameters | {
        name: nn.Parameter(parameter.detach()[index])
        for name, parameter in module.named_parameters(recurse=False)
    }
    single._modules = {name: member(child, index) for name, child in module.named_children()}
    return single
