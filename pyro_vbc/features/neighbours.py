"""A view of rows in which similar rows lie close, and the graph of each row's nearest neighbours."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows
from pyro_vbc.encoders.stems import to_unit
from pyro_vbc.encoders.tables.ngrams import TextStem
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.utils.devices import concat_chunks

NEIGHBOURS = 15
_VIEW_WIDTH = 768
"""A wider view is projected at random to this many dimensions."""
_VIEW_PIXELS = 16
_CHUNK_SIMILARITIES = 1 << 24


@torch.no_grad()
def neighbour_view(featurizer: Featurizer, *parts: Rows) -> Tensor:
    """[N, D] unit vectors on the CPU for the rows of all parts. Similar rows lie close.

    They come from a backbone's features, a table's scaled columns, a text's n-grams, or coarse pixels.
    """
    chunks = ([_view_of(featurizer, batch, rows.prepared)] for rows in parts for batch in rows.in_batches())
    (view,) = concat_chunks(chunks, sum(map(len, parts)))
    view -= view.mean(0)
    if not featurizer.has_backbone and not isinstance(featurizer.stem, TextStem):
        # Among columns and pixels, distance counts and not direction.
        # A large constant coordinate turns small distances into small angles.
        view = nn.functional.pad(view, (0, 1), value=3 * float(view.norm()) / math.sqrt(len(view)))
    return view.div_(view.norm(dim=1, keepdim=True).clamp(min=1e-12))


def neighbour_graph(view: Tensor) -> sparse.csr_array:
    """[N, N] weights that average over each row's nearest rows, and over the rows that it is nearest to."""
    num_rows = len(view)
    count = min(NEIGHBOURS + 1, num_rows)  # a row is its own nearest
    chunks = view.split(max(1, _CHUNK_SIMILARITIES // num_rows))
    nearest = torch.cat([(chunk @ view.T).topk(count, sorted=False).indices for chunk in chunks])
    starts = np.arange(num_rows + 1) * count
    links = sparse.csr_array(
        (np.ones(nearest.numel(), np.float32), nearest.flatten().numpy(), starts), (num_rows,) * 2
    )
    links = links + links.T
    return sparse.csr_array(sparse.diags_array(1 / links.sum(1)) @ links)


def _view_of(featurizer: Featurizer, batch: Tensor, prepared: bool) -> Tensor:
    stem = featurizer.stem
    if batch.ndim == 4 and not featurizer.has_backbone:
        side = min(_VIEW_PIXELS, *batch.shape[2:])
        return _narrowed(nn.functional.adaptive_avg_pool2d(to_unit(batch), side).flatten(1))
    values = batch if prepared else stem(batch.to(featurizer.device)).cpu()
    if isinstance(stem, TextStem):
        table, *texts = values.split([stem.table.shape[0], *stem.slots], 1)
        columns = stem.table.low_level(table) if stem.fields else table
        # A text then counts as much as all other columns together.
        return _narrowed(torch.cat([columns / math.sqrt(max(columns.shape[1], 1)), *map(_hashed, texts)], 1))
    return _narrowed(getattr(stem, "low_level", lambda values: values)(values))


def _hashed(slots: Tensor) -> Tensor:
    """The n-grams' codes and weights [B, 2 × length] -> their signed sums in a few buckets."""
    codes, weights = slots.chunk(2, 1)
    signs = 1 - 2 * (codes.long() // _VIEW_WIDTH % 2)
    return slots.new_zeros(len(slots), _VIEW_WIDTH).scatter_add_(
        1, codes.long() % _VIEW_WIDTH, signs * weights
    )


def _narrowed(values: Tensor) -> Tensor:
    width = values.shape[1]
    if width <= _VIEW_WIDTH:
        return values
    generator = torch.Generator().manual_seed(0)
    buckets = torch.randperm(width, generator=generator) % _VIEW_WIDTH
    signs = 1 - 2 * torch.randint(2, (width,), generator=generator)
    return values.new_zeros(len(values), _VIEW_WIDTH).index_add_(1, buckets, values * signs)
