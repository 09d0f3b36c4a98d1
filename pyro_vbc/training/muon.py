"""AdamW in which the hidden layers' matrices and filters take Muon's orthogonalised steps."""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
FILTER_MOMENTUM = 0.6
ITERATIONS = 2
_LEAST_MOMENTUM = 1e-12
"""Momentum below this is set to 0.

A dead unit's momentum would decay into subnormal numbers, which Intel's CPUs multiply many times slower.
"""


class Muon(torch.optim.AdamW):
    """The parameter groups marked "muon" take Muon's steps, and the others take AdamW's.

    torch's own Muon takes no member axis, and works in bfloat16.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["muon"]:
                for weight in group["params"]:
                    self._muon_step(weight, group)
                    weight.grad = None  # so that AdamW skips this weight
        return super().step(closure)

    def _muon_step(self, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        is_filters = weight.ndim == 4
        momentum = FILTER_MOMENTUM if is_filters else MOMENTUM
        state["momentum"] = state["momentum"].lerp_(weight.grad, 1 - momentum).hardshrink(_LEAST_MOMENTUM)
        direction = weight.grad.lerp(state["momentum"], momentum)
        if is_filters:
            _move_filters(weight, direction, group)
        else:
            _move_matrix(weight, direction, group)


def _move_matrix(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    # A member's matrix is [in, out], and a single layer's [out, in].
    widening = weight.shape[-1] / weight.shape[-2] if weight.ndim == 3 else len(weight) / weight.shape[1]
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.sub_(orthogonalised(direction), alpha=group["lr"] * max(1, widening) ** 0.5)


def _move_filters(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    """BatchNorm follows the filters, so only their direction counts. A fixed norm replaces weight decay."""
    weight.mul_(len(weight) ** 0.5 / weight.norm())
    weight.sub_(orthogonalised(direction.flatten(1)).view(weight.shape), alpha=group["lr"])


def orthogonalised(matrices: Tensor) -> Tensor:
    """[..., a, b] with the singular values pushed toward 1, by quintic Newton–Schulz iterations."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for iteration in range(ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        if iteration == 0:
            # The Gram matrix's norm bounds the largest singular value more closely, which saves an iteration.
            norm = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            gram /= norm
            x /= norm.sqrt()
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = x @ polynomial if is_tall else polynomial @ x
    return x.view(matrices.shape)
