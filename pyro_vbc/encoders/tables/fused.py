"""The tabular encoder's layers for training an ensemble, with their gradients written out.

They compute what autograd would, with fewer passes over memory. Every tensor has a leading member axis.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class FirstLayer(torch.autograd.Function):
    """dropout(relu(bias + [fixed, learnt] @ weight)), which is [M, B, out].

    `fixed` [M, B, a] needs no gradient. `learnt` [M, b, B] has its rows last, and so has its gradient.
    Autograd would give that gradient with the rows first, and each later step would jump through memory.
    """

    @staticmethod
    def forward(
        ctx: Any, fixed: Tensor, learnt: Tensor, weight: Tensor, bias: Tensor, mask: Tensor
    ) -> Tensor:
        by_fixed, by_learnt = weight.split([fixed.shape[2], learnt.shape[1]], 1)
        output = torch.baddbmm(bias, fixed, by_fixed).baddbmm_(learnt.mT, by_learnt).relu_().mul_(mask)
        ctx.save_for_backward(fixed, learnt, by_learnt, mask, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        fixed, learnt, by_learnt, mask, output = ctx.saved_tensors
        inner = _before_relu(gradient, mask, output)
        of_weight = torch.cat([fixed.mT @ inner, learnt @ inner], 1)
        return None, by_learnt @ inner.mT, of_weight, inner.sum(1, keepdim=True), None


class ResidualLayer(torch.autograd.Function):
    """x + dropout(relu(bias + x @ weight)), for x [M, B, width]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        activations = torch.baddbmm(bias, x, weight).relu_()
        ctx.save_for_backward(x, weight, mask, activations)
        return torch.addcmul(x, activations, mask)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask, activations = ctx.saved_tensors
        inner = _before_relu(gradient, mask, activations)
        of_x = torch.baddbmm(gradient, inner, weight.mT.contiguous())
        return of_x, x.mT @ inner, inner.sum(1, keepdim=True), None


def _before_relu(gradient: Tensor, mask: Tensor, activations: Tensor) -> Tensor:
    """Takes a gradient back through the dropout mask and the ReLU."""
    masked = gradient * mask
    return torch.ops.aten.threshold_backward.grad_input(masked, activations, 0, grad_input=masked)


class Interpolated(torch.autograd.Function):
    """dropout of a piecewise linear function of each number, which is [M, numbers, values, B].

    `on_grid` [M, numbers, values, cells + 1] holds the functions at the cells' edges.
    `position` [M, numbers, 1, B] is counted in cells, and needs no gradient.
    """

    @staticmethod
    def forward(ctx: Any, on_grid: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        cell = position.floor().clamp_(0, on_grid.shape[-1] - 2)
        fraction = position - cell
        index = cell.long().expand(mask.shape)
        ctx.save_for_backward(index, fraction, mask)
        ctx.grid_shape = on_grid.shape
        return on_grid.gather(-1, index).lerp_(on_grid[..., 1:].gather(-1, index), fraction).mul_(mask)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        index, fraction, mask = ctx.saved_tensors
        masked = gradient * mask
        of_grid = masked.new_zeros(ctx.grid_shape).scatter_add_(-1, index, masked)
        # This share of each cell's gradient belongs to its upper edge.
        upper = masked.new_zeros(ctx.grid_shape).scatter_add_(-1, index, masked.mul_(fraction))
        of_grid.sub_(upper)[..., 1:].add_(upper[..., :-1])
        return of_grid, None, None
