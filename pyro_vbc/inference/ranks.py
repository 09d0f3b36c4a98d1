"""Replaces each value by its rank in its column, so that distances depend on no unit and on no outlier."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.privacy import averaged_at
from pyro_vbc.utils.devices import is_exporting

_NUM_KNOTS = 33
_QUANTILE_ROWS = 2000
"""The quantiles of each column are estimated from this many of the first rows."""


def ranked(x: Tensor, knots: Tensor, ranks: Tensor) -> Tensor:
    """Replaces each value of x [B, E] by its rank in its column, given knots [E, n] and their ranks [E, n].

    The rank is interpolated linearly between two knots, and is constant beyond the outer knots.
    """
    values = x.T.contiguous()
    if is_exporting():  # ONNX has no binary search
        above = (knots[:, None] < values[..., None]).sum(-1)
    else:
        above = torch.searchsorted(knots, values)
    above = above.clamp(1, knots.shape[1] - 1)
    low_knot = knots.gather(1, above - 1)
    high_knot = knots.gather(1, above)
    low_rank = ranks.gather(1, above - 1)
    high_rank = ranks.gather(1, above)
    fraction = ((values - low_knot) / (high_knot - low_knot).clamp(min=1e-30)).clamp(0, 1)
    return (low_rank + (high_rank - low_rank) * fraction).T


def column_quantiles(x: Tensor) -> tuple[Tensor, Tensor]:
    """The quantiles [E, knots] of each column of x [N, E], and their ranks. Ties get their middle rank."""
    x = x[:_QUANTILE_ROWS]
    # NumPy sorts many times faster than torch.
    ordered = np.sort(x.T.contiguous().cpu().numpy())
    columns = x.new_tensor(ordered)
    knots = x.new_tensor(
        averaged_at(ordered, np.linspace(0, len(x) - 1, _NUM_KNOTS).astype(int))
    ).contiguous()
    below = torch.searchsorted(columns, knots)
    up_to = torch.searchsorted(columns, knots, right=True)
    return knots, (below + up_to) / (2 * len(x))
