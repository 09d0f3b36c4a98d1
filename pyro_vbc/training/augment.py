"""Augmentation of whole batches [B, C, H, W], on the device that holds them."""

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.stems import to_unit


def augmented(images: Tensor, augment: str, shift: int, mirrored: Tensor | None = None) -> Tensor:
    """Crops and flips each image at random, as the plan's `augment` says.

    `shift` is how many pixels a crop may move the picture.
    `mirrored` [B] says which images to flip, in place of chance.
    """
    if augment == "resized-crop":
        return _resized_crops(images)
    count, _, height, width = images.shape
    shift = shift if "crop" in augment else 0
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=images.device)
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.arange(width, device=images.device)
    if "flip" in augment:
        if mirrored is None:
            mirrored = torch.rand(count, device=images.device) < 0.5
        columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    # One gather of whole pixels does the crop and the flip together.
    padded = nn.functional.pad(images.permute(0, 2, 3, 1), (0, 0, shift, shift, shift, shift))
    image_index = torch.arange(count, device=images.device)[:, None, None]
    pixel_index = (image_index * padded.shape[1] + rows[:, :, None]) * padded.shape[2] + columns[:, None, :]
    pixels = padded.flatten(0, 2).index_select(0, pixel_index.flatten())
    return pixels.view(count, height, width, -1).permute(0, 3, 1, 2)


def blended(images: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Mixup: blends this `share` of the images [..., B, C, H, W] with the image before them.

    Returns the blends, and the weight [..., B] of the earlier image in each blend. It is at most a half.
    """
    chance, weight = torch.rand(2, *images.shape[:-3], device=images.device)
    weight = weight / 2 * (chance < share)
    images = to_unit(images)
    return images.lerp(images.roll(1, -4), weight[..., None, None, None]), weight


def _resized_crops(images: Tensor) -> Tensor:
    """Crops 8% to 100% of each image at an aspect ratio from 3/4 to 4/3, and flips half of the crops."""
    area, ratio, x, y, flip = torch.rand(5, len(images), device=images.device)
    area = 0.08 + 0.92 * area
    ratio = (4 / 3) ** (2 * ratio - 1)
    width = (area * ratio).sqrt().clamp(max=1)
    height = (area / ratio).sqrt().clamp(max=1)
    zero = torch.zeros_like(x)
    mirror = torch.where(flip < 0.5, -1.0, 1.0)
    across = [width * mirror, zero, (2 * x - 1) * (1 - width)]
    down = [zero, height, (2 * y - 1) * (1 - height)]
    theta = torch.stack(across + down, 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(theta, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(to_unit(images), grid, padding_mode="border", align_corners=False)


def mirror_is_harmless(images: Tensor, indicators: Tensor) -> bool:
    """Whether no class has a handedness, as digits and letters do. `indicators` is [N, C].

    The class means of two halves of the images are compared, so that noise does not count as asymmetry.
    """
    x = nn.functional.adaptive_avg_pool2d(to_unit(images).mean(1, keepdim=True), 16)[:, 0]
    x = x - x.mean((1, 2), keepdim=True)
    x = x - x.mean(0)
    first, second = (torch.einsum("nc,nhw->chw", indicators[half::2].float(), x[half::2]) for half in (0, 1))
    asymmetric = ((first - first.flip(2)) * (second - second.flip(2))).sum() / 4
    return bool(asymmetric <= 0.1 * (first * second).sum().abs())
