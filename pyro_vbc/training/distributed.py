"""Data-parallel training under torchrun. Without it, everything here describes one process."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as group
from torch import nn

T = TypeVar("T")

_active = False
"""Only a group that `process_group` opened counts. A user's own ranks may each fit their own model."""


def world_size() -> int:
    return group.get_world_size() if _active else 1


def rank() -> int:
    return group.get_rank() if _active else 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins torchrun's process group for the duration, if there is more than one rank."""
    global _active
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _active = True
    try:
        yield
    finally:
        _active = False
        # An uncollected training step would keep the group's threads alive, and they can abort Python's exit.
        gc.collect()
        group.destroy_process_group()


def synchronised(loss: nn.Module, has_unused: bool) -> nn.Module:
    """Wraps the module so that ranks average their gradients.

    `has_unused` says that some parameters get no gradient, as a prior's do without the KL term.
    """
    return nn.parallel.DistributedDataParallel(loss, find_unused_parameters=has_unused) if _active else loss


def from_first_rank(value: T) -> T:
    if not _active:
        return value
    box = [value]
    group.broadcast_object_list(box)
    return box[0]


def mean_over_ranks(value: float, device: torch.device) -> float:
    if not _active:
        return value
    total = torch.tensor(value, device=device)
    group.all_reduce(total)
    return total.item() / world_size()
