"""Named tensors in safetensors files."""

from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from pyro_vbc.utils.files import replacing, write_whole

_MOST_BYTES = 1 << 27
"""Larger tensors go straight to disk. Turning them into bytes would take twice their memory again."""


def copied_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().cpu().contiguous().clone() for name, value in module.state_dict().items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str] | None = None) -> None:
    if sum(tensor.nbytes for tensor in tensors.values()) <= _MOST_BYTES:
        write_whole(path, safetensors.torch.save(tensors, notes))
        return
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would make the file private
        try:
            safetensors.torch.save_file(tensors, scratch, notes)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        scratch.chmod(mode)
