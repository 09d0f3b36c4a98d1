"""The default for tables: robust inputs, learnt embeddings of each number, and a small residual MLP."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.spec import MANY, ByRows, Defaults, EncoderSpec
from pyro_vbc.encoders.tables.quantiles import SPAN, RobustStem
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role

RAMPS, SLOPE = 24, 5.0
"""A number's rank passes this many ramps, which start at this slope."""
CATEGORY_VALUES = 8
RATES = {
    Role.INPUT_SCALE: (4, 0),
    Role.INPUT: (3, 0),
    Role.HIDDEN_MATRIX: (1.6, 0.3),
    Role.OUTPUT_MATRIX: (3, 0.3),
    Role.GUIDE: (1, 0),
    Role.HEAD: (1, 0),
}


class Tabular(EncoderSpec):
    names: tuple[str, ...] = ("tabular",)
    accepts = ("a table",)
    auto = {"images": False, "mostly_zero": False, "columns": (0, 257), "raw": False}
    max_levels = 10_000
    # Chosen on validation rows cut from the training rows of the tables in docs/results.md.
    defaults: Defaults = (
        ({}, {"members": 16, "dim": 16, "hidden": 64, "depth": 3, "dropout": 0.18, "input_dropout": 0.07}),
        ({}, {"epochs": ByRows(350, -0.3, 4, 70), "batch_size": ByRows(1 / 9, 1, 32, 512)}),
        ({}, {"optimizer": "muon", "learning_rate": 0.025, "weight_decay": 0.03, "beta2": 0.95}),
        ({}, {"warm_up": 0.2, "averaged": 0.07, "keep_best": True, "tolerance": 0.01, "aim_head": True}),
        ({}, {"values": 5, "cells": 64, "patience": 0.22, "rates": RATES}),
        ({"multiclass": True}, {"objective": {"kl_share": 0.032, "num_particles": 1}}),
        ({"rows": (100_000, MANY)}, {"batch_size": 512, "epochs": ByRows(1.2e6, -1, 3, 12)}),
    )

    def preprocessing(self, schema: Schema, own: dict[str, Any] | None, standardize: bool) -> nn.Module:
        assert isinstance(schema, TableSchema)
        return RobustStem(*schema.layout, schema.date_bounds)

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        settings = plan.architecture
        inputs = Embeddings(preprocessing, settings["values"], settings["cells"], settings["input_dropout"])
        return layers_on(inputs, plan)


def layers_on(inputs: Any, plan: Plan) -> Layers:
    """The residual MLP on a first layer that gives `inputs.width` values."""
    hidden, dropout, depth = (plan.architecture[name] for name in ("hidden", "dropout", "depth"))
    blocks = {
        f"block{i + 1}": HiddenLayer(hidden if i else inputs.width, hidden, dropout, bool(i))
        for i in range(depth)
    }
    body = ResidualMLP.of(inputs=inputs, **blocks, output=nn.Linear(hidden, plan.dim))
    body.batchable = True
    return body


class ResidualMLP(Layers):
    inputs: nn.Module
    output: nn.Linear

    def parameter_roles(self) -> Roles:
        return {Role.INPUT: self.inputs.parameters(), Role.OUTPUT_MATRIX: [self.output.weight]}


class Embeddings(nn.Module):
    """The stem's output [..., B, columns] -> [..., B, width], with a learnt gain on each.

    Inside, rows are the last axis, which keeps the many small products fast.
    """

    starts: Tensor

    def __init__(self, stem: RobustStem, values: int, cells: int, dropout: float) -> None:
        """Each number's ramps are mixed into this many `values`, on a grid of `cells`."""
        super().__init__()
        self.cells = cells
        self.numbers, self.dense = stem.numbers, stem.shape[0] - len(stem.large)
        self.width = self.dense + values * stem.numbers + CATEGORY_VALUES * len(stem.large)
        # One ramp starts in each of equal bands of the ranks.
        bands = (torch.arange(RAMPS)[:, None] + torch.rand(stem.numbers, RAMPS, 1)) / RAMPS
        self.place = nn.Parameter((bands - 0.5) * SPAN)
        self.slope = nn.Parameter(torch.full_like(bands, SLOPE))
        self.mix = nn.Parameter((torch.rand(stem.numbers, values, RAMPS) - 0.5) / RAMPS**0.5)
        self.mix_bias = nn.Parameter(torch.zeros(stem.numbers, values, 1))
        # All large columns share one table. Each has a first entry for empty and unseen.
        ends = torch.tensor([0, *(count + 1 for count in stem.large)]).cumsum(0)
        self.register_buffer("starts", ends[:-1, None].clone(), persistent=False)
        self.table = nn.Parameter(torch.zeros(CATEGORY_VALUES, int(ends[-1]))) if stem.large else None
        self.gain = nn.Parameter(torch.ones(self.width, 1))
        self.dropout = WindowDropout(dropout)

    def parameter_roles(self) -> Roles:
        return {Role.INPUT_SCALE: [self.gain, self.slope]}

    def forward(self, prepared: Tensor) -> Tensor:
        x = prepared.mT.contiguous()
        parts = [x[..., : self.dense, :]]
        if self.numbers:
            parts.append(self.embedded(x[..., : self.numbers, None, :]).flatten(-3, -2))
        if self.table is not None:
            codes = (x[..., self.dense :, :].long() + self.starts).flatten(-2).unsqueeze(-2)
            found = self.table.gather(-1, codes.expand(*self.table.shape[:-1], -1))
            parts.append(found.reshape(*x.shape[:-2], -1, x.shape[-1]))
        return (self.dropout(torch.cat(parts, -2)) * self.gain).mT

    def embedded(self, ranks: Tensor) -> Tensor:
        """[..., numbers, 1, B] -> [..., numbers, values, B].

        The ramps are computed on a grid of ranks and interpolated, at a fraction of the cost of every row's.
        """
        at = torch.linspace(-SPAN / 2, SPAN / 2, self.cells + 1, device=ranks.device)
        ramps = nn.functional.hardtanh(torch.addcmul(-self.place * self.slope, self.slope, at))
        mixed = (self.mix @ ramps + self.mix_bias).relu()
        position = (ranks / SPAN + 0.5) * self.cells
        cell = position.floor().clamp(0, self.cells - 1)
        index = cell.long().expand(*mixed.shape[:-1], -1)
        return torch.addcmul(
            mixed.gather(-1, index), (mixed[..., 1:] - mixed[..., :-1]).gather(-1, index), position - cell
        )


class HiddenLayer(nn.Module):
    def __init__(self, width: int, out: int, dropout: float, residual: bool) -> None:
        super().__init__()
        self.linear, self.dropout, self.residual = nn.Linear(width, out), WindowDropout(dropout), residual

    def parameter_roles(self) -> Roles:
        return {Role.HIDDEN_MATRIX: [self.linear.weight]}

    def forward(self, x: Tensor) -> Tensor:
        new = self.linear(x).relu_()
        if self.residual and self.training:  # one pass over memory in place of two
            return torch.addcmul(x, new, self.dropout.mask(new))
        return x + new if self.residual else self.dropout(new)


class WindowDropout(nn.Dropout):
    """Each mask is a random window into one long mask. New random numbers would cost more than the layer."""

    WINDOWS = 1 << 16

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask(x) if self.training and self.p else x

    def mask(self, x: Tensor) -> Tensor:
        start = int(torch.randint(self.WINDOWS, ()))
        return _long_mask(x.numel() + self.WINDOWS, self.p, x.device)[start : start + x.numel()].view(x.shape)


@lru_cache(4)
def _long_mask(size: int, rate: float, device: torch.device) -> Tensor:
    return ((torch.rand(size, generator=torch.Generator().manual_seed(0)) >= rate) / (1 - rate)).to(device)
