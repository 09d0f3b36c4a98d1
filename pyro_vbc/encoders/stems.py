"""Fixed preprocessing. It lives in the network, so a saved or exported model needs none outside."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pyro_vbc.utils.devices import is_exporting

CLIP = 10.0
"""Standardised numbers are cut off here, so that one wild cell cannot swamp a batch."""


class TableStem(nn.Module):
    """[B, numbers + category codes] -> standardised numbers, was-empty flags and one-hot categories.

    An empty cell is NaN. It becomes the training mean, or no category.
    """

    centre: Tensor
    gain: Tensor
    flagged: Tensor
    owner: Tensor
    code: Tensor

    def __init__(
        self,
        numbers: int,
        flagged: list[int],
        levels: list[int],
        standardize: bool = True,
        dates: Iterable[int] = (),
    ) -> None:
        """`dates` are the places of the numbers that are parts of a date."""
        super().__init__()
        self.date_columns = list(dates)
        self.numbers, self.standardize = numbers, standardize
        self.shape = (numbers + len(flagged) + sum(levels),)
        self.register_buffer("centre", torch.zeros(numbers))
        self.register_buffer("gain", torch.ones(numbers))
        owner = [numbers + column for column, count in enumerate(levels) for _ in range(count)]
        code = [level for count in levels for level in range(count)]
        self.register_buffer("flagged", torch.tensor(flagged, dtype=torch.long), persistent=False)
        self.register_buffer("owner", torch.tensor(owner, dtype=torch.long), persistent=False)
        self.register_buffer("code", torch.tensor(code, dtype=torch.float32), persistent=False)

    def fit(self, x: Tensor) -> None:
        """Take centres and spreads from training rows x."""
        mostly_zero = is_mostly_zero(x)
        for start in range(0, self.numbers if self.standardize else 0, 256):
            columns = slice(start, min(start + 256, self.numbers))
            values = x[:, columns].double()
            centre, spread = _centre_and_spread(values if mostly_zero else _without_sentinels(values))
            if mostly_zero:
                # Standardising would blow rare features up, and zero means absent.
                rare = (values != 0).double().mean(0) < 0.5
                centre = torch.where(rare, 0.0, centre)
                spread = torch.where(rare, values.nan_to_num().abs().amax(0), spread)
            self.centre[columns] = centre.nan_to_num()
            self.gain[columns] = torch.where(spread > 1e-30, 1 / spread, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x[:, : self.numbers] - self.centre).mul_(self.gain).nan_to_num_(0.0)
        if self.standardize:
            scaled.clamp_(-CLIP, CLIP)
        if self.shape == (self.numbers,):
            return scaled
        return torch.cat(
            [scaled, x[:, self.flagged].isnan().float(), (x[:, self.owner] == self.code).float()], 1
        )


def is_mostly_zero(x: Tensor) -> bool:
    """Whether rows are like bags of words. It goes by the values, so that the container does not matter."""
    return x.ndim == 2 and x.shape[1] >= 100 and bool(x.count_nonzero() < 0.1 * x.numel())


def _without_sentinels(values: Tensor) -> Tensor:
    """NaN in place of codes such as 999999. Unlike a long tail, they lie beyond a wide gap."""
    apart = (values - values.nanmedian(0).values).abs()
    far = apart > 30 * apart.where(apart > 0, torch.nan).nanmedian(0).values
    gap = apart.where(far, torch.inf).amin(0) > 10 * apart.where(~far, 0).nan_to_num().amax(0)
    return values.where(~(far & gap), torch.nan)


def _centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each column, with the outermost values pulled in."""
    trim = max(len(values) // 1000, 1 if len(values) >= 30 else 0) + 1
    high = values.nan_to_num(-torch.inf).topk(trim, 0).values[-1]
    low = values.nan_to_num(torch.inf).topk(trim, 0, largest=False).values[-1]
    pulled = torch.where(high > low, values.clamp(low, high), values)
    centre = pulled.nanmean(0)
    spread = (pulled - centre).square().nanmean(0).sqrt()
    # A 0/1 column keeps its unit: dividing by the spread would blow a rare flag up.
    flag = ((values == 0) | (values == 1) | values.isnan()).all(0)
    return centre, torch.where(flag, 1.0, spread)


class ImageStem(nn.Module):
    """Images [B, C, H, W], as uint8 or as floats in [0, 1] -> normalised floats.

    With `resize`, the shorter side is scaled to it and the centre is cut to `shape`, as a backbone expects.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        standardize: bool = True,
        resize: int | None = None,
        mode: str = "bilinear",
    ) -> None:
        super().__init__()
        self.shape, self.standardize, self.resize, self.mode = shape, standardize, resize, mode
        self.register_buffer("mean", torch.zeros(shape[0], 1, 1))
        self.register_buffer("std", torch.ones(shape[0], 1, 1))

    def fit(self, x: Tensor) -> None:
        """Take each channel's mean and spread from training images x."""
        if not self.standardize:
            return
        std, mean = torch.std_mean(to_unit(x), (0, 2, 3))
        self.mean.copy_(mean.view(-1, 1, 1))
        self.std.copy_(torch.where(std > 1e-8, std, 1.0).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = to_unit(x)
        if self.resize:
            crop = self.shape[1]
            height, width = (side * self.resize // min(x.shape[2:]) for side in x.shape[2:])
            x = nn.functional.interpolate(x, (height, width), mode=self.mode).clamp(0, 1)
            top, left = round((height - crop) / 2), round((width - crop) / 2)
            x = x[:, :, top : top + crop, left : left + crop]
        mean, std = self.mean, self.std
        if not is_exporting():
            # Whole images vectorise; broadcasting over three adjacent channels takes four times as long.
            whole = (value.expand(1, -1, *x.shape[2:]) for value in (mean, std))
            mean, std = (value.contiguous(memory_format=torch.channels_last) for value in whole)
        # Broadcasting also turns grey into the three channels of a colour backbone.
        return ((x - mean) / std).contiguous(memory_format=torch.channels_last)


def to_unit(x: Tensor) -> Tensor:
    return x.float() / 255 if x.dtype == torch.uint8 else x
