"""The mixing of "AugMix: A Simple Data Processing Method to Improve Robustness and Uncertainty".

It has none of the operations that overlap the test corruptions, and no consistency loss.

torchvision's AugMix draws one set of operations for a whole batch. Here a chain of operations is one table
of tones and one affine map, so every image can have its own chains. An image's channels share the table,
so that its colours keep their order.
"""

import math

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.stems import to_unit

CHAINS = 3
_CHANCE = 2 / 9
"""The probability of each of the nine operations. A chain then has two on average."""
# The limits at the paper's severity of 3.
_ANGLE = math.radians(9)
_SHEAR = 0.09
_SLIDE = 0.1
_SOLARISED = 0.3


def augmixed(images: Tensor, share: float) -> Tensor:
    """Mixes this `share` of the images [B, C, H, W] with three changed copies of themselves. Gives floats."""
    images = to_unit(images)
    count = len(images)
    # The first four operations change tones, and the other five move pixels.
    chance, strength = torch.rand(2, 9, count, CHAINS, device=images.device)
    chosen = chance < _CHANCE
    levels = (255 * images.clamp(0, 1)).round().long().flatten(1)
    tables = tone_tables(levels, chosen[:4], strength[2:4])
    toned = tables.gather(2, levels[:, None].expand(-1, CHAINS, -1))
    amounts = (2 * strength[4:] - 1) * chosen[4:]
    chains = moved(toned.view(-1, *images.shape[1:]), amounts.flatten(1))
    weights = torch.empty_like(chance[0]).exponential_().clamp(min=1e-9)  # normalised, they are Dirichlet
    mixed = (weights / weights.sum(1, keepdim=True))[:, None] @ chains.reshape(count, CHAINS, -1)
    mix_weight, mix_chance = torch.rand(2, count, 1, 1, 1, device=images.device)
    return images.lerp(mixed.view(images.shape), mix_weight * (mix_chance < share))


def tone_tables(levels: Tensor, chosen: Tensor, strength: Tensor) -> Tensor:
    """[B, chains, 256], the tone from 0 to 1 that each level becomes. `levels` [B, n] are the images' pixels.

    `chosen` [4, B, chains] switches on autocontrast, equalise, posterise and solarise.
    `strength` [2, B, chains] is that of posterise and solarise.
    """
    autocontrast, equalise, posterise, solarise = chosen[..., None]
    posterise_strength, solarise_strength = strength[..., None]
    low, high = (end[..., None] for end in levels.aminmax(dim=1, keepdim=True))
    table = torch.arange(256.0, device=levels.device)
    ones = table.new_ones(()).expand(levels.shape)
    histogram = table.new_zeros(len(levels), 256).scatter_add_(1, levels, ones)
    darker_pixels = (histogram.cumsum(1) - histogram)[:, None]
    stretches = (
        (autocontrast, table - low, high - low),
        (equalise, darker_pixels, darker_pixels.gather(2, high)),
    )
    for is_chosen, values, largest in stretches:
        table = torch.where(is_chosen & (largest > 0), (255 * values / largest).clamp(0, 255), table)
    step = 16 + 16 * (posterise_strength > 5 / 6)
    table = torch.where(posterise, table // step * step, table) / 255
    return torch.where(solarise & (table >= 1 - _SOLARISED * solarise_strength), 1 - table, table)


def moved(images: Tensor, amounts: Tensor) -> Tensor:
    """Applies an affine map to each image.

    `amounts` [5, B] run from -1 to 1: the rotation, the shears along x and y, and the slides along x and y.
    """
    height, width = images.shape[2:]
    angle = _ANGLE * amounts[0]
    cos, sin = angle.cos(), angle.sin()
    shears = _SHEAR * amounts[1:3]
    slides = 2 * _SLIDE * amounts[3:]
    across = [cos, (shears[0] - sin) * height / width, slides[0]]
    down = [(shears[1] + sin) * width / height, cos, slides[1]]
    theta = torch.stack(across + down, 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(theta, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)
