"""The encoder: a fixed stem and a trainable body."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from pyro_vbc.inference.ensemble import Members, member
from pyro_vbc.settings.plan import Role
from pyro_vbc.utils.devices import chunk_values, in_chunks

MAX_LOW_LEVEL_FEATURES = 1024
"""The OOD score reads at most this many low-level features. Of a wider table it reads the hidden layer."""
_MEMBER_VALUES = 256
"""About how many activations of a row a batched member holds at once."""

Roles = dict[Role, Iterable[Tensor]]
"""What a module's `parameter_roles` returns."""


class Layers(nn.Sequential):
    """Layers in order. Their names become the keys of the saved weights."""

    low_level_layers: tuple[str, ...] = ()
    """The layers that give the low-level features. Without any, those are the input."""
    batchable = False
    """Whether members run as batched matrices. Its layers must then work on any leading axes."""
    foldable = True
    """Whether every `Sequential` inside really runs its layers one after the other."""

    @classmethod
    def of(cls, **layers: nn.Module) -> Self:
        return cls(OrderedDict(layers))


class Encoder(nn.Module):
    """x -> features [B, k], or [M, B, k] from several members, which share the stem.

    The stem is preprocessing and any frozen backbone. It never trains, so its output can be kept.
    """

    def __init__(self, stem: nn.Module, body: nn.Module, members: int = 1) -> None:
        super().__init__()
        self.members = members
        self.stem, self.body = stem.requires_grad_(False).eval(), body

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stem.eval()  # a frozen backbone keeps its BatchNorm statistics
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self._for_members(self.stem(x)))

    def member(self, index: int) -> "Encoder":
        return Encoder(self.stem, member(self.body, index))

    def _for_members(self, prepared: Tensor) -> Tensor:
        return prepared if self.members == 1 else prepared.expand(self.members, *prepared.shape)

    def chunk_rows(self, shape: tuple[int, ...], device: torch.device) -> int:
        """How many rows of this shape go through at once."""
        shape = max(shape, getattr(self.preprocessing, "shape", ()), key=math.prod)
        # A convolution's activations hold some 32 values for each pixel.
        values = shape[0] if len(shape) == 1 else 32 * shape[1] * shape[2]
        values = values if self.members == 1 or len(shape) > 1 else max(values, _MEMBER_VALUES) * self.members
        return max(16 if len(shape) == 1 else 4 if values < 1 << 25 else 1, chunk_values(device) // values)

    @property
    def preprocessing(self) -> nn.Module:
        return getattr(self.stem, "preprocessing", self.stem)

    def encode(
        self, batch: Tensor, prepared: bool = False, low_level_features: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Rows -> each member's features [M, B, k] and low-level features [B, E], a chunk at a time.

        Without `low_level_features`, nothing will read the low-level features, and an encoder may leave them out.
        """
        chunks = in_chunks(batch, self.chunk_rows(batch.shape[1:], batch.device))
        views = [self.views(chunk if prepared else self.stem(chunk)) for chunk in chunks]
        features, low_level = (torch.cat(p, -2) if len(p) > 1 else p[0] for p in zip(*views, strict=True))
        return features[None] if self.members == 1 else features, low_level

    @property
    def reads_dates(self) -> bool:
        return bool(getattr(self.preprocessing, "date_columns", ()))

    def without_dates(self, prepared: Tensor) -> Tensor:
        """The stem's output with 0, which is the middle of the training rows, for each part of a date."""
        columns = torch.tensor(self.preprocessing.date_columns, device=prepared.device)
        return prepared.index_fill(1, columns, 0.0)

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        """The stem's output -> features as from `forward`, and the first member's low-level ones [B, E]."""
        if isinstance(self.body, Members):
            each = [self.member(index).views(prepared) for index in range(self.members)]
            return torch.stack([features for features, _ in each]), each[0][1]
        hidden, low_level_features = self._for_members(prepared), []
        if not (names := getattr(self.body, "low_level_layers", ())):
            return self.body(hidden), pooled(getattr(self.stem, "low_level", pooled)(prepared))
        for name, layer in self.body.named_children():
            hidden = layer(hidden)
            if name in names:
                low_level_features.append(pooled(hidden if self.members == 1 else hidden[0]))
        return hidden, pooled(torch.cat(low_level_features, 1))


def pooled(x: Tensor) -> Tensor:
    return (x if x.ndim == 2 else x.mean((2, 3)))[:, :MAX_LOW_LEVEL_FEATURES]


def adapter(width: int, dim: int) -> nn.Linear:
    """What a swap trains after the kept encoder, so that features can move to a new prior's means.

    It starts as the identity.
    """
    layer = nn.Linear(width, dim)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    vars(layer)["batchable"] = True
    return layer
