"""AdamW in which the hidden layers' matrices and filters take Muon's orthogonalised steps."""

from typing import Any

import torch
from torch import Tensor

MOMENTUM, FILTER_MOMENTUM, ITERATIONS = 0.9, 0.6, 2
_LEAST_MOMENTUM = 1e-12
"""A dead unit's would decay into subnormal numbers, which Intel's CPUs multiply many times slower."""


class Muon(torch.optim.AdamW):
    """It treats the groups marked "muon". torch's own Muon takes no member axis, and works in bfloat16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum, move = (FILTER_MOMENTUM, _move_filters) if weight.ndim == 4 else (MOMENTUM, _move)
                state["momentum"] = (
                    state["momentum"].lerp_(weight.grad, 1 - momentum).hardshrink(_LEAST_MOMENTUM)
                )
                move(weight, weight.grad.lerp(state["momentum"], momentum), group)
                weight.grad = None  # so AdamW passes it by
        return super().step(closure)


def _move(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    # A member's matrix is [in, out], and a single layer's [out, in].
    widening = weight.shape[-1] / weight.shape[-2] if weight.ndim == 3 else len(weight) / weight.shape[1]
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.sub_(orthogonalised(direction), alpha=group["lr"] * max(1, widening) ** 0.5)


def _move_filters(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    """BatchNorm follows them, so only their direction counts. A fixed norm takes the place of decay."""
    weight.mul_(len(weight) ** 0.5 / weight.norm())
    weight.sub_(orthogonalised(direction.flatten(1)).view(weight.shape), alpha=group["lr"])


def orthogonalised(matrices: Tensor) -> Tensor:
    """[..., a, b] with the singular values pushed toward 1, by quintic Newton–Schulz iterations."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for iteration in range(ITERATIONS):
        gram = x @ x.mT
        if (
            not iteration
        ):  # its norm is a closer bound on the largest singular value, which saves an iteration
            norm = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            gram, x = gram / norm, x / norm.sqrt()
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.view(matrices.shape)
