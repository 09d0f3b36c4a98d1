"""Fixed preprocessing. It lives in the network, so a saved or exported model needs none outside."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pyro_vbc.utils.devices import is_exporting

CLIP = 10.0
"""Standardised numbers are cut off here, so that one wild cell cannot swamp a batch."""
_COLUMNS_AT_ONCE = 256


class TableStem(nn.Module):
    """[B, numbers + category codes] -> standardised numbers, was-empty flags and one-hot categories.

    An empty cell is NaN. It becomes the training mean, or no category.
    """

    centre: Tensor
    gain: Tensor
    flagged: Tensor
    owner: Tensor
    """For each one-hot output, the input column that it reads."""
    code: Tensor
    """For each one-hot output, the category that sets it to 1."""

    def __init__(
        self,
        numbers: int,
        flagged: list[int],
        levels: list[int],
        standardize: bool = True,
        dates: Iterable[int] = (),
    ) -> None:
        """A row has `numbers` numeric columns, and then one column of codes for each entry of `levels`.

        `levels` holds the number of categories of each such column. `flagged` lists the numeric columns that
        get a was-empty flag, and `dates` those that are parts of a date.
        """
        super().__init__()
        self.date_columns = list(dates)
        self.numbers = numbers
        self.standardize = standardize
        self.shape = (numbers + len(flagged) + sum(levels),)
        self.register_buffer("centre", torch.zeros(numbers))
        self.register_buffer("gain", torch.ones(numbers))
        owner = [numbers + column for column, count in enumerate(levels) for _ in range(count)]
        code = [level for count in levels for level in range(count)]
        self.register_buffer("flagged", torch.tensor(flagged, dtype=torch.long), persistent=False)
        self.register_buffer("owner", torch.tensor(owner, dtype=torch.long), persistent=False)
        self.register_buffer("code", torch.tensor(code, dtype=torch.float32), persistent=False)

    def fit(self, x: Tensor) -> None:
        """Takes each numeric column's centre and spread from the training rows x."""
        if not self.standardize:
            return
        mostly_zero = is_mostly_zero(x)
        for start in range(0, self.numbers, _COLUMNS_AT_ONCE):
            columns = slice(start, min(start + _COLUMNS_AT_ONCE, self.numbers))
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
        was_empty = x[:, self.flagged].isnan().float()
        one_hot = (x[:, self.owner] == self.code).float()
        return torch.cat([scaled, was_empty, one_hot], 1)


def is_mostly_zero(x: Tensor) -> bool:
    """Whether the rows are like bags of words. The values decide, so dense and sparse inputs agree."""
    return x.ndim == 2 and x.shape[1] >= 100 and bool(x.count_nonzero() < 0.1 * x.numel())


def _without_sentinels(values: Tensor) -> Tensor:
    """Puts NaN in place of codes such as 999999. Unlike a long tail, such codes lie beyond a wide gap."""
    deviation = (values - values.nanmedian(0).values).abs()
    typical_deviation = deviation.where(deviation > 0, torch.nan).nanmedian(0).values
    is_far = deviation > 30 * typical_deviation
    smallest_far = deviation.where(is_far, torch.inf).amin(0)
    largest_near = deviation.where(~is_far, 0).nan_to_num().amax(0)
    has_gap = smallest_far > 10 * largest_near
    return values.where(~(is_far & has_gap), torch.nan)


def _centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each column, winsorised by 0.1% of the rows at each end."""
    num_clipped = max(len(values) // 1000, 1 if len(values) >= 30 else 0)
    high = values.nan_to_num(-torch.inf).topk(num_clipped + 1, 0).values[-1]
    low = values.nan_to_num(torch.inf).topk(num_clipped + 1, 0, largest=False).values[-1]
    winsorised = torch.where(high > low, values.clamp(low, high), values)
    centre = winsorised.nanmean(0)
    spread = (winsorised - centre).square().nanmean(0).sqrt()
    # A 0/1 column keeps its unit: dividing by the spread would blow a rare flag up.
    is_binary = ((values == 0) | (values == 1) | values.isnan()).all(0)
    return centre, torch.where(is_binary, 1.0, spread)


class ImageStem(nn.Module):
    """Images [B, C, H, W], as uint8 or as floats in [0, 1] -> normalised floats.

    With `resize`, the shorter side is scaled to that length, and then the centre is cropped to `shape`.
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
        self.shape = shape
        self.standardize = standardize
        self.resize = resize
        self.mode = mode
        self.register_buffer("mean", torch.zeros(shape[0], 1, 1))
        self.register_buffer("std", torch.ones(shape[0], 1, 1))

    def fit(self, x: Tensor) -> None:
        """Takes each channel's mean and standard deviation from the training images x."""
        if not self.standardize:
            return
        std, mean = torch.std_mean(to_unit(x), (0, 2, 3))
        self.mean.copy_(mean.view(-1, 1, 1))
        self.std.copy_(torch.where(std > 1e-8, std, 1.0).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = to_unit(x)
        if self.resize:
            x = self._resize_and_crop(x, self.resize)
        mean, std = self.mean, self.std
        if not is_exporting():
            # Whole images vectorise. Broadcasting over three adjacent channels takes four times as long.
            mean = mean.expand(1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)
            std = std.expand(1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)
        # Broadcasting also turns grey into the three channels of a colour backbone.
        return ((x - mean) / std).contiguous(memory_format=torch.channels_last)

    def _resize_and_crop(self, x: Tensor, shorter_side: int) -> Tensor:
        height, width = (side * shorter_side // min(x.shape[2:]) for side in x.shape[2:])
        x = nn.functional.interpolate(x, (height, width), mode=self.mode).clamp(0, 1)
        crop = self.shape[1]
        top = round((height - crop) / 2)
        left = round((width - crop) / 2)
        return x[:, :, top : top + crop, left : left + crop]


def to_unit(x: Tensor) -> Tensor:
    """Scales uint8 pixels to floats in [0, 1]. Floats stay as they are."""
    return x.float() / 255 if x.dtype == torch.uint8 else x
