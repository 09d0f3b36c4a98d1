"""The encoder: a fixed stem and a trainable body.

An encoder gives two outputs. The features [B, k] go to the guide. The low-level features [B, E] come from
the input or from early layers, and show how far a row lies from the training rows.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pyro_vbc.inference.ensemble import Members, member
from pyro_vbc.settings.plan import Role
from pyro_vbc.utils.devices import chunk_values, in_chunks

MAX_LOW_LEVEL_FEATURES = 1024
"""The OOD score reads at most this many low-level features. For a wider table, it reads the hidden layer."""
_MEMBER_VALUES = 256
"""About how many activations a batched member holds at once for each row."""
_VALUES_PER_PIXEL = 32
"""About how many activations a convolution holds for each pixel."""
_HUGE_IMAGE_VALUES = 1 << 25
"""An image with this many activations may go through the encoder alone."""
_PHOTOS_PER_THREAD = 8
"""With more photos at once, one thread is slower, because their activations leave its cache."""

Roles = dict[Role, Iterable[Tensor]]
"""A module's parameters by their role in training, as its `parameter_roles` returns them."""


class Layers(nn.Sequential):
    """Layers in order. Their names become the keys of the saved weights."""

    low_level_layers: tuple[str, ...] = ()
    """The layers that give the low-level features. If none is named, the input serves as those features."""
    batchable = False
    """Whether an ensemble runs these layers as batched matrix products. They must accept any leading axes."""
    foldable = True
    """Whether every `Sequential` inside really runs its layers one after the other."""

    @classmethod
    def of(cls, **layers: nn.Module) -> Self:
        return cls(OrderedDict(layers))


class Encoder(nn.Module):
    """x -> features [B, k], or [M, B, k] from several members, which share the stem.

    The stem is the preprocessing and any frozen backbone. It never trains, so its output can be cached.
    """

    def __init__(self, stem: nn.Module, body: nn.Module, members: int = 1) -> None:
        super().__init__()
        self.members = members
        self.stem = stem.requires_grad_(False).eval()
        self.body = body

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stem.eval()  # a frozen backbone keeps its BatchNorm statistics
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self._with_member_axis(self.stem(x)))

    def member(self, index: int) -> "Encoder":
        return Encoder(self.stem, member(self.body, index))

    def _with_member_axis(self, stem_output: Tensor) -> Tensor:
        return stem_output if self.members == 1 else stem_output.expand(self.members, *stem_output.shape)

    def chunk_rows(self, shape: tuple[int, ...], device: torch.device) -> int:
        """How many rows of this shape go through the encoder at once."""
        # Preprocessing can make a row larger than it came in.
        shape = max(shape, getattr(self.preprocessing, "shape", ()), key=math.prod)
        if len(shape) == 1:
            values_per_row = shape[0]
            if self.members > 1:
                values_per_row = max(values_per_row, _MEMBER_VALUES) * self.members
            min_rows = 16
        else:
            values_per_row = _VALUES_PER_PIXEL * shape[1] * shape[2]
            min_rows = _photos_at_once(values_per_row)
        return max(min_rows, chunk_values(device) // values_per_row)

    @property
    def preprocessing(self) -> nn.Module:
        return getattr(self.stem, "preprocessing", self.stem)

    def encode(
        self, batch: Tensor, prepared: bool = False, low_level_features: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Rows -> each member's features [M, B, k] and the low-level features [B, E], a chunk at a time.

        `prepared` says that the batch is already the stem's output.
        `low_level_features=False` says that nothing will read them, so that an encoder may leave them out.
        """
        chunks = in_chunks(batch, self.chunk_rows(batch.shape[1:], batch.device))
        outputs = [self.views(chunk if prepared else self.stem(chunk)) for chunk in chunks]
        feature_chunks, low_level_chunks = zip(*outputs, strict=True)
        features = _concat_rows(feature_chunks)
        if self.members == 1:
            features = features[None]
        return features, _concat_rows(low_level_chunks)

    @property
    def reads_dates(self) -> bool:
        return bool(getattr(self.preprocessing, "date_columns", ()))

    def without_dates(self, stem_output: Tensor) -> Tensor:
        """Sets every column that comes from a date to 0, which is the middle of the training rows."""
        columns = torch.tensor(self.preprocessing.date_columns, device=stem_output.device)
        return stem_output.index_fill(1, columns, 0.0)

    def views(self, stem_output: Tensor) -> tuple[Tensor, Tensor]:
        """The features, shaped as in `forward`, and the first member's low-level features [B, E]."""
        if isinstance(self.body, Members):
            outputs = [self.member(index).views(stem_output) for index in range(self.members)]
            features, low_level = zip(*outputs, strict=True)
            return torch.stack(features), low_level[0]
        hidden = self._with_member_axis(stem_output)
        low_level_layers = getattr(self.body, "low_level_layers", ())
        if not low_level_layers:
            to_low_level = getattr(self.stem, "low_level", pooled)
            return self.body(hidden), pooled(to_low_level(stem_output))
        activations = []
        for name, layer in self.body.named_children():
            hidden = layer(hidden)
            if name in low_level_layers:
                activations.append(pooled(hidden if self.members == 1 else hidden[0]))
        return hidden, pooled(torch.cat(activations, 1))


def _photos_at_once(values_per_photo: int) -> int:
    """The fewest images in a chunk: enough for each of torch's threads, as far as memory allows."""
    if values_per_photo >= _HUGE_IMAGE_VALUES:
        return 1
    fitting = 2 * _HUGE_IMAGE_VALUES // values_per_photo
    return max(4, min(_PHOTOS_PER_THREAD * torch.get_num_threads(), fitting))


def _concat_rows(chunks: Sequence[Tensor]) -> Tensor:
    """Joins chunks [..., rows, width]. A single chunk is not copied."""
    return torch.cat(list(chunks), -2) if len(chunks) > 1 else chunks[0]


def pooled(x: Tensor) -> Tensor:
    """Activations [B, width] or [B, channels, H, W] -> low-level features [B, E]."""
    if x.ndim != 2:
        x = x.mean((2, 3))
    return x[:, :MAX_LOW_LEVEL_FEATURES]


def adapter(width: int, dim: int) -> nn.Linear:
    """The layer that a swap adds after the kept encoder, so that features can move to a new prior's means.

    It starts as the identity.
    """
    layer = nn.Linear(width, dim)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    vars(layer)["batchable"] = True
    return layer
