"""The mixing of "AugMix: A Simple Data Processing Method to Improve Robustness and Uncertainty".

It has none of the operations that overlap the test corruptions, and no consistency loss. torchvision's draws
one set of operations for a whole batch, so here a chain is one table of tones and one affine map, which
lets every image have its own. An image's channels share the table, so that its colours keep their order.
"""

import math

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.stems import to_unit

CHAINS = 3
_CHANCE = 2 / 9
"""Of each of the nine operations. A chain then has two on average."""
_ANGLE, _SHEAR, _SLIDE, _SOLARISED = math.radians(9), 0.09, 0.1, 0.3
"""The limits at the paper's severity of 3."""


def augmixed(images: Tensor, share: float) -> Tensor:
    """Pixels [B, C, H, W] -> floats, of which this share are mixed with three changed copies of their own."""
    images, count = to_unit(images), len(images)
    chance, strength = torch.rand(2, 9, count, CHAINS, device=images.device)
    chosen, levels = chance < _CHANCE, (255 * images.clamp(0, 1)).round().long().flatten(1)
    tones = tone_tables(levels, chosen[:4], strength[2:4]).gather(2, levels[:, None].expand(-1, CHAINS, -1))
    chains = moved(tones.view(-1, *images.shape[1:]), ((2 * strength[4:] - 1) * chosen[4:]).flatten(1))
    weights = torch.empty_like(chance[0]).exponential_().clamp(min=1e-9)  # normalised, they are Dirichlet
    mixed = (weights / weights.sum(1, keepdim=True))[:, None] @ chains.reshape(count, CHAINS, -1)
    part, turn = torch.rand(2, count, 1, 1, 1, device=images.device)
    return images.lerp(mixed.view(images.shape), part * (turn < share))


def tone_tables(levels: Tensor, chosen: Tensor, strength: Tensor) -> Tensor:
    """What each of 256 levels becomes, [B, chains, 256], for images of these levels [B, n].

    `chosen` [4, B, chains] are autocontrast, equalise, posterise and solarise; the last two have a strength.
    """
    chosen, strength = chosen[..., None], strength[..., None]
    low, high = (end[..., None] for end in levels.aminmax(dim=1, keepdim=True))
    table = torch.arange(256.0, device=levels.device)
    counts = table.new_zeros(len(levels), 256).scatter_add_(
        1, levels, table.new_ones(()).expand(levels.shape)
    )
    darker = (counts.cumsum(1) - counts)[:, None]
    for use, spread, top in zip(
        chosen, (table - low, darker), (high - low, darker.gather(2, high)), strict=False
    ):
        table = torch.where(use & (top > 0), (255 * spread / top).clamp(0, 255), table)
    step = 16 + 16 * (strength[0] > 5 / 6)
    table = torch.where(chosen[2], table // step * step, table) / 255
    return torch.where(chosen[3] & (table >= 1 - _SOLARISED * strength[1]), 1 - table, table)


def moved(images: Tensor, amounts: Tensor) -> Tensor:
    """`amounts` [5, B] run from -1 to 1: the rotation, the shears along x and y, and the slides."""
    height, width = images.shape[2:]
    cos, sin = (_ANGLE * amounts[0]).cos(), (_ANGLE * amounts[0]).sin()
    shears, slides = _SHEAR * amounts[1:3], 2 * _SLIDE * amounts[3:]
    across = [cos, (shears[0] - sin) * height / width, slides[0]]
    down = [(shears[1] + sin) * width / height, cos, slides[1]]
    theta = torch.stack(across + down, 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(theta, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)
