"""Choosing a device, and what differs on CUDA."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.errors import InputError, warn
from pyro_vbc.utils.threads import safe_after_fork

PYRO_LOCK = threading.RLock()
"""Pyro's handler stack and torch's generators belong to the whole process. Hold this while using either."""
_FIRST_GPU = "/dev/nvidia0"


class _Override:
    """Holds one of torch's process-wide settings at a value. Uses in several threads may overlap."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
        self.read = read
        self.write = write
        self.value = value
        self.lock = threading.Lock()
        self.previous: list[Any] = []
        """A stack of the values that the running uses replaced. The user's own is at the bottom."""

    @classmethod
    def of(cls, owner: Any, name: str, value: Any) -> Self:
        return cls(partial(getattr, owner, name), partial(setattr, owner, name), value)

    def __enter__(self) -> None:
        with self.lock:
            self.previous.append(self.read())
            self.write(self.value)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.write(self.previous.pop())


_FLOAT32 = _Override(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
_EXACT_PRODUCTS = _Override.of(torch.backends.cuda.matmul, "fp32_precision", "ieee")
_EXACT_CONVOLUTIONS = _Override.of(torch.backends.cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]
FASTEST_CONVOLUTIONS = _Override.of(torch.backends.cudnn, "benchmark", True)
"""cuDNN times its algorithms for each new shape, which pays in training, where the shape rarely changes."""


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        fault = _gpu_fault() if name == "cpu" else ""
        if fault:
            warn(f"working on the CPU, because {fault}; the device 'cpu' turns this warning off")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        fault = "" if count else _gpu_fault()
        cause = fault or f"{count} GPUs found"
        raise InputError(f"the device {name!r} is not there ({cause}): use cpu")
    return torch.device("cuda", index)


def _gpu_fault() -> str:
    """Why torch cannot use this machine's GPU. The text is empty if the machine shows no GPU."""
    if torch.cuda.device_count():  # This asks the driver's tools, and does not start CUDA.
        return f"torch cannot start CUDA {torch.version.cuda} on this GPU: update the driver or change torch"
    if not torch.version.cuda and os.path.exists(_FIRST_GPU) and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return "there is a GPU, and this torch was built without CUDA: install a CUDA build"
    return ""


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def autocast(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    """bfloat16 has float32's range, so the loss needs no scaling."""
    return torch.autocast(device.type, torch.bfloat16) if bfloat16 else nullcontext()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def chunk_values(device: torch.device) -> int:
    """How many values a chunk of work may hold. On a CPU they should fit the cache."""
    return 1 << (24 if device.type == "cuda" else 20)


def keep_freed_memory() -> None:
    """Makes glibc keep freed tensors' memory for the next step, which would otherwise fault it in again.

    glibc keeps up to twice the largest block, of at most 32 MiB, that the process has ever freed.
    """
    np.empty(31 << 20, np.uint8)


def is_exporting() -> bool:
    """Whether torch is tracing a graph, as for ONNX. The code must then not depend on the number of rows."""
    return torch.compiler.is_compiling()


def in_chunks(tensor: Tensor, size: int, axis: int = 0) -> tuple[Tensor, ...]:
    """Splits the tensor, except during export: an exported graph must take any number of rows."""
    return (tensor,) if is_exporting() else tensor.split(size, axis)


def concat_chunks(
    parts: Iterable[Sequence[Tensor]], rows: int, axis: int = 0, device: str | None = "cpu"
) -> list[Tensor]:
    """Concatenates several outputs, each with `rows` along `axis`. Each part has a chunk of every output.

    The results are on `device`. With None they stay where the chunks were.
    Unlike `torch.cat` this keeps no chunk, since small tensors among large freed ones fragment the heap.
    """
    outputs: list[Tensor] = []
    start = 0
    for chunks in parts:
        if not outputs:
            outputs = [
                chunk.new_empty(*chunk.shape[:axis], rows, *chunk.shape[axis + 1 :], device=device)
                for chunk in chunks
            ]
        for output, chunk in zip(outputs, chunks, strict=True):
            output.narrow(axis, start, chunk.shape[axis]).copy_(chunk)
        start += chunks[0].shape[axis]
    return outputs


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, which Pyro and dropout draw from, and puts them back afterwards."""
    with PYRO_LOCK, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextmanager
def in_float32() -> Iterator[None]:
    """Computes in float32, whatever default dtype and autocast the caller has set.

    Every public call enters this, so it also keeps a forked process from hanging.
    """
    with _FLOAT32, safe_after_fork(), ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32 keeps ten bits, so a row's probabilities would depend on its batch and on the device."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_EXACT_PRODUCTS)
            stack.enter_context(_EXACT_CONVOLUTIONS)
        yield
