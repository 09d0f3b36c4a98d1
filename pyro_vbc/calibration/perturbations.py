"""Shifted copies of validation rows, from which the distance-aware guide learns how fast its spread grows.

None of these is among the corruptions that evaluation reports, or among the augmentations of training.
"""

import math

import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema


def perturbed(rows: Rows, schema: Schema) -> Rows:
    """Changes each row in one way, at a random strength. Draws from torch's global generator."""
    x = rows.take(slice(None))
    if isinstance(schema, TableSchema):
        return Rows.of(_drifted(x.clone(), schema.layout.num_numbers, len(schema.fields)).numpy())
    if x.dtype == torch.uint8:
        x = x / 255
    low = x.min()
    span = (x.max() - low).clamp(min=1e-12)
    images = (x - low) / span
    for index, change in enumerate(_CHANGES):
        chosen = images[index :: len(_CHANGES)]
        if len(chosen):
            strength = 2 * torch.rand(len(chosen), 1, 1, 1)
            chosen.copy_(change(chosen, strength))
    return Rows.of((low + span * images.clamp(0, 1)).permute(0, 2, 3, 1).numpy())


def _drifted(x: Tensor, numbers: int, fields: int) -> Tensor:
    """Changes up to half the cells of each row, in place. The first `numbers` of the `fields` are numeric.

    A number moves by a random multiple of its distance from another row's number.
    A category becomes another row's category. Free text stays as it is.
    """
    cells = x[:, :fields]
    others = x[torch.randperm(len(x)), :fields]
    moves = 2 * torch.randn(len(x), numbers) * (others[:, :numbers] - cells[:, :numbers]).nan_to_num()
    others[:, :numbers] = cells[:, :numbers] + moves
    is_changed = torch.rand(cells.shape) < torch.rand(len(x), 1) / 2
    cells.copy_(others.where(is_changed, cells))
    return x


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's row [H, 1] and column [W], as shares of the side."""
    height, width = images.shape[2:]
    return torch.arange(height)[:, None] / height, torch.arange(width) / width


def _grating(images: Tensor, strength: Tensor) -> Tensor:
    """Adds a sine wave of random direction and frequency."""
    rows, columns = _coordinates(images)
    down, across, phase = torch.rand(3, *strength.shape) - 0.5
    cycles = min(images.shape[2:]) * (down * rows + across * columns) + phase
    return images + 0.5 * strength * torch.sin(2 * math.pi * cycles)


def _banding(images: Tensor, strength: Tensor) -> Tensor:
    """Brightens or darkens each column of pixels."""
    return images + 0.4 * strength * torch.randn(*images.shape[:2], 1, images.shape[3])


def _occlusion(images: Tensor, strength: Tensor) -> Tensor:
    """Covers a square with one shade of grey."""
    rows, columns = _coordinates(images)
    y, x, shade = torch.rand(3, *strength.shape)
    return images.where(torch.maximum((rows - y).abs(), (columns - x).abs()) > 0.5 * strength, shade)


def _tearing(images: Tensor, strength: Tensor) -> Tensor:
    """Each line of pixels slips sideways."""
    height, width = images.shape[2:]
    slips = (0.1 * width * strength * torch.randn(len(images), 1, height, 1)).round().long()
    return images.gather(3, (torch.arange(width) + slips).clamp(0, width - 1).expand_as(images))


def _gamma(images: Tensor, strength: Tensor) -> Tensor:
    return images ** (2 * strength * torch.randn(strength.shape).sign()).exp()


_CHANGES = (_grating, _banding, _occlusion, _tearing, _gamma)
