"""The default for tables: robust inputs, learnt embeddings of each number, and a small residual MLP."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.spec import UNBOUNDED, ByRows, Condition, Defaults, EncoderSpec
from pyro_vbc.encoders.tables.quantiles import SPAN, RobustStem
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.inference.ensemble import has_rows_last
from pyro_vbc.settings.plan import Plan, Role

RAMPS = 24
"""A number's rank passes through this many ramps. A ramp is a line that is clipped to [-1, 1]."""
INITIAL_SLOPE = 5.0
CATEGORY_VALUES = 8
"""The width of a category's learnt embedding."""
RATES = {
    Role.INPUT_SCALE: (4, 0),
    Role.INPUT: (3, 0),
    Role.HIDDEN_MATRIX: (1.6, 0.3),
    Role.OUTPUT_MATRIX: (3, 0.3),
    Role.GUIDE: (1, 0),
    Role.HEAD: (1, 0),
}
"""For each role, the factors on the learning rate and on the weight decay."""
_CLASSES_WITHOUT_TEXT: Condition = {"multiclass": True, "text": False}


class Tabular(EncoderSpec):
    names: tuple[str, ...] = ("tabular",)
    accepts = ("a table",)
    auto: Condition | None = {"images": False, "mostly_zero": False, "columns": (0, 257), "raw": False}
    max_levels = 10_000
    bfloat16_from: float = 50_000
    # Chosen on validation rows cut from the training rows of the tables in docs/results.md.
    defaults: Defaults = (
        ({}, {"members": 16, "dim": 16, "hidden": 64, "depth": 3, "dropout": 0.18, "input_dropout": 0.07}),
        ({}, {"epochs": ByRows(350, -0.3, 4, 70), "batch_size": ByRows(1 / 9, 1, 32, 512)}),
        ({}, {"optimizer": "muon", "learning_rate": 0.025, "weight_decay": 0.03, "beta2": 0.95}),
        ({}, {"warm_up": 0.2, "averaged": 0.07, "keep_best": True, "tolerance": 0.01, "aim_head": True}),
        ({}, {"values": 5, "cells": 64, "patience": 0.22, "rates": RATES}),
        ({"multiclass": True}, {"objective": {"kl_share": 0.032, "num_particles": 1}}),
        # On so few rows, a third layer costs a fifth of the time and gains nothing.
        (_CLASSES_WITHOUT_TEXT | {"rows": (0, 10_000)}, {"depth": 2}),
        (_CLASSES_WITHOUT_TEXT | {"rows": (0, 10_000)}, {"batch_size": ByRows(1 / 9, 1, 32, 1024)}),
        # With more rows the members agree more, so their number matters less.
        (_CLASSES_WITHOUT_TEXT | {"rows": (3000, UNBOUNDED)}, {"members": 8}),
        ({"rows": (100_000, UNBOUNDED)}, {"batch_size": 512, "epochs": ByRows(1.2e6, -1, 3, 12)}),
        # About 400 steps an epoch are enough, and each step has a fixed cost.
        (
            _CLASSES_WITHOUT_TEXT | {"rows": (100_000, UNBOUNDED)},
            {"batch_size": ByRows(1 / 400, 1, 512, 2048)},
        ),
    )

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        assert isinstance(schema, TableSchema)
        return RobustStem(*schema.layout, schema.date_bounds)

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        settings = plan.architecture
        inputs = Embeddings(preprocessing, settings["values"], settings["cells"], settings["input_dropout"])
        return residual_mlp(inputs, plan)


def residual_mlp(inputs: Any, plan: Plan) -> Layers:
    """A body of the first layer `inputs`, which gives `inputs.width` values, and a residual MLP."""
    settings = plan.architecture
    hidden = settings["hidden"]
    width = inputs.width
    blocks = {}
    for number in range(1, settings["depth"] + 1):
        blocks[f"block{number}"] = HiddenLayer(width, hidden, settings["dropout"], residual=number > 1)
        width = hidden
    body = ResidualMLP.of(inputs=inputs, **blocks, output=nn.Linear(hidden, plan.dim))
    body.batchable = True
    return body


class ResidualMLP(Layers):
    inputs: nn.Module
    output: nn.Linear

    def forward(self, prepared: Tensor) -> Tensor:
        """The layers of an ensemble keep the rows last in memory. What reads the features does not."""
        return super().forward(prepared).contiguous()

    def parameter_roles(self) -> Roles:
        return {Role.INPUT: self.inputs.parameters(), Role.OUTPUT_MATRIX: [self.output.weight]}


class Embeddings(nn.Module):
    """The stem's output [..., B, columns] -> [..., B, width], with a learnt gain on each output.

    The outputs are the stem's numbers and flags, an embedding of each number, and an embedding of each
    categorical column that is too large for one-hot flags.
    Inside, rows are the last axis, which keeps the many small products fast.
    """

    starts: Tensor
    """[large columns, 1], where each large column's categories start in `table`."""

    def __init__(self, stem: RobustStem, values: int, cells: int, dropout: float) -> None:
        """Each number's embedding has `values` entries, and is computed on a grid of `cells` intervals."""
        super().__init__()
        self.cells = cells
        self.numbers = stem.numbers
        self.dense = stem.shape[0] - len(stem.large_levels)  # the stem's outputs before the category codes
        self.widths = [self.dense, values * stem.numbers, CATEGORY_VALUES * len(stem.large_levels)]
        self.width = sum(self.widths)
        # The ranks are cut into equal bands, and each ramp starts at a random place in its band.
        bands = (torch.arange(RAMPS)[:, None] + torch.rand(stem.numbers, RAMPS, 1)) / RAMPS
        self.place = nn.Parameter((bands - 0.5) * SPAN)
        self.slope = nn.Parameter(torch.full_like(bands, INITIAL_SLOPE))
        self.mix = nn.Parameter((torch.rand(stem.numbers, values, RAMPS) - 0.5) / RAMPS**0.5)
        self.mix_bias = nn.Parameter(torch.zeros(stem.numbers, values, 1))
        # All large columns share one table. A column's first entry is for empty and unseen cells.
        ends = torch.tensor([0, *(count + 1 for count in stem.large_levels)]).cumsum(0)
        self.register_buffer("starts", ends[:-1, None].clone(), persistent=False)
        self.table = nn.Parameter(torch.zeros(CATEGORY_VALUES, int(ends[-1]))) if stem.large_levels else None
        self.gain = nn.Parameter(torch.ones(self.width, 1))
        self.dropout = WindowDropout(dropout)

    def parameter_roles(self) -> Roles:
        return {Role.INPUT_SCALE: [self.gain, self.slope]}

    def forward(self, prepared: Tensor) -> Tensor:
        x = prepared.mT.contiguous()
        of_dense, of_numbers, of_codes = self.gain.split(self.widths, -2)
        parts = [x[..., : self.dense, :] * of_dense]
        if self.numbers:
            gain = of_numbers.unflatten(-2, (self.numbers, -1))
            parts.append(self.embed_ranks(x[..., : self.numbers, None, :], gain).flatten(-3, -2))
        if self.table is not None:
            parts.append(self._embed_codes(x[..., self.dense :, :]) * of_codes)
        inputs = torch.cat(parts, -2)
        return (inputs.mul_(self.dropout.mask(inputs)) if self.training else inputs).mT

    def _embed_codes(self, codes: Tensor) -> Tensor:
        """Large columns' codes [..., columns, B] -> embeddings [..., CATEGORY_VALUES × columns, B]."""
        assert self.table is not None
        entries = (codes.long() + self.starts).flatten(-2).unsqueeze(-2)
        vectors = self.table.gather(-1, entries.expand(*self.table.shape[:-1], -1))
        return vectors.reshape(*codes.shape[:-2], -1, codes.shape[-1])

    def embed_ranks(self, ranks: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """The numbers' ranks [..., numbers, 1, B] -> their embeddings [..., numbers, values, B].

        The embedding is computed on a grid of ranks and interpolated. That is far cheaper than for every row.
        """
        on_grid = self._on_grid() * gain
        position = self._position(ranks)
        cell = position.floor().clamp(0, self.cells - 1)
        index = cell.long().expand(*on_grid.shape[:-1], -1)
        at_cell_start = on_grid.gather(-1, index)
        rise_over_cell = (on_grid[..., 1:] - on_grid[..., :-1]).gather(-1, index)
        return torch.addcmul(at_cell_start, rise_over_cell, position - cell)

    def _on_grid(self) -> Tensor:
        """[..., numbers, values, cells + 1], the embeddings at the edges of the cells."""
        grid = torch.linspace(-SPAN / 2, SPAN / 2, self.cells + 1, device=self.slope.device)
        # One product draws all the lines. Broadcasting would take twice as long, and its gradient longer.
        slopes_and_intercepts = torch.cat([self.slope, -self.place * self.slope], -1)
        ramps = nn.functional.hardtanh(slopes_and_intercepts @ torch.stack([grid, torch.ones_like(grid)]))
        return (self.mix @ ramps + self.mix_bias).relu()

    def _position(self, ranks: Tensor) -> Tensor:
        return (ranks / SPAN + 0.5) * self.cells


class HiddenLayer(nn.Module):
    """A linear layer, ReLU and dropout. With `residual`, the input is added to the result."""

    def __init__(self, in_features: int, out_features: int, dropout: float, residual: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.dropout = WindowDropout(dropout)
        self.residual = residual

    def parameter_roles(self) -> Roles:
        return {Role.HIDDEN_MATRIX: [self.linear.weight]}

    def forward(self, x: Tensor) -> Tensor:
        activations = self.linear(x).relu()
        if not self.residual:
            return self.dropout(activations)
        if self.training:  # dropout and the sum take one pass over memory, and not two
            return torch.addcmul(x, activations, self.dropout.mask(activations))
        return x + activations


class WindowDropout(nn.Dropout):
    """Dropout whose mask is a random window into one long, fixed mask.

    Drawing a new mask for each batch would cost more than the layer itself.
    """

    WINDOWS = 1 << 16

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask(x) if self.training and self.p else x

    def mask(self, x: Tensor) -> Tensor:
        if has_rows_last(x):
            return self.mask(x.mT).mT
        size = x.numel()
        start = int(torch.randint(self.WINDOWS, ()))
        return _long_mask(size + self.WINDOWS, self.p, x.device)[start : start + size].view(x.shape)


@lru_cache(8)
def _long_mask(size: int, rate: float, device: torch.device) -> Tensor:
    kept = torch.rand(size, generator=torch.Generator().manual_seed(0)) >= rate
    return (kept / (1 - rate)).to(device)
