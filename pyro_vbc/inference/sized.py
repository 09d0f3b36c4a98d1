"""A base for modules whose saved state has a size that depends on the data."""

from typing import Any

from torch import nn


class SizedByData(nn.Module):
    """A module whose own buffers take the shapes of those that it loads."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *more)
