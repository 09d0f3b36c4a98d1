"""The fixture `gpu` is the real GPU, or else a pretend one: CPU arithmetic under CUDA's rules of placement.

A storage carries a mark. A marked tensor reports cuda:0, so the project's own `device.type == "cuda"`
branches run. Mixing it with CPU tensors, or handing it to NumPy, raises as on a GPU.
It says nothing about kernels, TF32, streams, NCCL or torch.compile.
"""

import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch._dynamo  # The optimizers import it late, and it must see the real torch.cuda.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
REPORTED = {"device": GPU, "is_cuda": True, "is_cpu": False}
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero"}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "backward", "__set__"}


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretend_cuda", False)


def mark(value):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().pretend_cuda = True
    return value


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class PretendCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # where the host would wait for the device

    def sync(self, what):
        caller = traceback.extract_stack(limit=4)[:2]
        self.waits.append(f"{what} near {[(frame.filename, frame.lineno) for frame in caller]}")

    @contextmanager
    def counting(self):
        self.waits = []
        yield self.waits

    def moved(self, tensor, device, dtype=None, non_blocking=False, memory_format=None):
        there = on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = there != on_gpu(tensor)
        if crosses and not non_blocking:
            self.sync("to device" if there else "to host")
        layout = memory_format or torch.preserve_format
        new = tensor.to(dtype=dtype or tensor.dtype, copy=crosses, memory_format=layout)
        return mark(new) if there else new

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            field = getattr(func.__self__, "__name__", "")
            if field in REPORTED and on_gpu(args[0]):
                return REPORTED[field]
            return mark(func(*args)) if field == "grad" and on_gpu(args[0]) else func(*args)
        if name == "_parse_to" or func is torch.device:
            return func(*args, **kwargs)
        if name == "to":
            kwargs.pop("copy", None)
            device, *rest = torch._C._nn._parse_to(*args[1:], **kwargs)
            if len(args) > 1 and isinstance(args[1], Tensor) and on_gpu(args[1]):
                device = GPU
            return self.moved(args[0], device, *rest)
        if name in ("cpu", "cuda"):
            return self.moved(args[0], torch.device(name))
        if name == "pin_memory":
            if on_gpu(args[0]):
                raise RuntimeError("cannot pin a CUDA tensor")
            return args[0].clone()
        given = tensors_in((args, kwargs))
        there = any(map(on_gpu, given))
        if there and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if there and name in READS:
            self.sync(name)
        if name in ("__getitem__", "__setitem__"):
            # CPU indices may index a CUDA tensor and not the reverse. A slice is filled by copy_.
            there = on_gpu(args[0])
            if not there and any(on_gpu(index) and index.ndim for index in tensors_in(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device (cpu)")
            puts = name == "__setitem__" and any(i.ndim for i in tensors_in(args[1]))
            if puts and any(v.ndim and on_gpu(v) != there for v in tensors_in(args[2])):
                raise RuntimeError("index_put_: expected all tensors to be on the same device")
            if there and any(i.dtype == torch.bool or not on_gpu(i) for i in tensors_in(args[1])):
                self.sync("index")
        elif name in MAY_MIX:
            return func(*args, **kwargs)
        elif there:
            inplace = (name.endswith("_") and not name.endswith("__")) or name in (
                "__iadd__",
                "__isub__",
                "__imul__",
            )
            for tensor in given:
                if not on_gpu(tensor) and (tensor.ndim or (inplace and tensor is args[0])):
                    raise RuntimeError(
                        f"{name}: expected all tensors to be on the same device, cuda:0 and cpu"
                    )
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            if there:  # the meta device stays, since transformers builds its models on it
                kwargs["device"] = "cpu"
            if there and name in ("tensor", "as_tensor"):
                self.sync("to device")
                return mark(func(*args, **kwargs).clone())
        if there and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        if there and name not in ("__reduce_ex__", "untyped_storage"):
            # A CPU scalar may come back as a view of itself, and must stay where it is.
            kept = {t.untyped_storage()._cdata for t in given if not on_gpu(t)}
            mark([t for t in tensors_in(result) if t.untyped_storage()._cdata not in kept])
        return result


@contextmanager
def pretend_cuda():
    autocast, fork_rng = torch.autocast, torch.random.fork_rng
    stand_ins = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_device_capability": lambda device=None: (8, 0),
        "torch.cuda.get_device_name": lambda device=None: "pretend GPU",
        "torch.cuda.reset_peak_memory_stats": lambda device=None: None,
        "torch.cuda.memory_allocated": lambda device=None: 0,
        "torch.cuda.max_memory_allocated": lambda device=None: 0,
        "torch.cuda.synchronize": lambda device=None: None,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.accelerator.current_accelerator": lambda *more, **named: None,
        "torch.cuda.default_generators": (torch.default_generator,),
        "torch.random.fork_rng": lambda devices=None, **more: fork_rng([]),
        "torch.autocast": lambda kind, *more, **named: autocast("cpu", *more, **named),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield stack.enter_context(PretendCuda())


class RealCuda:
    @contextmanager
    def counting(self):
        waits = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


@pytest.fixture
def gpu():
    """Its `counting()` gives a list of the places at which the host waited for the device."""
    if torch.cuda.is_available():
        yield RealCuda()
    else:
        with pretend_cuda() as pretend:
            yield pretend
