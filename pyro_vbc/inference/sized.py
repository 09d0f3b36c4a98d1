"""A base for modules whose saved state has a size that depends on the data."""

from typing import Any

from torch import nn


class SizedByData(nn.Module):
    """A module that resizes its buffers to the shapes in the state dict that it loads."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *args)
