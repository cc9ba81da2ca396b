"""Devices: choosing one, sizing chunks of work for it, and seeding it."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device of that name. `auto` is $SEGDEPTH_DEVICE, or the first there is of CUDA, MPS and the CPU."""
    name = str(name)
    if name == "auto":
        name = os.environ.get("SEGDEPTH_DEVICE") or name
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in counts.items() if count))
    match = re.fullmatch(r"(cpu|cuda|mps)(?::(0|[1-9][0-9]*))?", name)
    if not match:
        raise SegdepthError(f"The device {name!r} is unknown. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(match[2] or 0) >= counts[match[1]]:
        raise SegdepthError(
            f"The device {name!r} is not available: PyTorch sees {counts[match[1]]} of its kind. Choose auto or cpu."
        )
    return torch.device(name)


def synchronise(device: torch.device) -> None:
    """Wait for the work that is queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether a device's memory ran out. Only CUDA's allocator raises a class of its own for that."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


@contextmanager
def full_float32() -> Iterator[None]:
    """Make cuDNN compute float32 convolutions in float32. By default it rounds their inputs to TF32's 10 bits."""
    earlier, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = earlier


def is_tracing() -> bool:
    """Return whether operations are being recorded, for export or compilation, rather than simply run."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # under make_fx


def suits_fast_paths(tensor: torch.Tensor) -> bool:
    """Return whether work on `tensor` may take the paths that are tuned for a CPU's caches.

    An accelerator is better served by the plain definitions' few large operations, and whatever traces, compiles or
    transforms a model must see those.
    """
    if is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype == torch.float32
    return plain and not torch.is_autocast_enabled("cpu")


_STACKING = ContextVar("stacking", default=True)


@contextmanager
def stacking(allowed: bool) -> Iterator[None]:
    """Allow or forbid, in this thread, what `suits_stacking` describes."""
    token = _STACKING.set(allowed)
    try:
        yield
    finally:
        _STACKING.reset(token)


def suits_stacking(tensor: Tensor) -> bool:
    """Return whether heads, members and dropout samples for `tensor` should run together, as batched products.

    That suits CUDA and the compiler. A CPU and the runtimes of an exported file are faster with one at a time.
    """
    if torch.compiler.is_exporting():
        return False
    return (tensor.device.type in ("cuda", "meta") or is_tracing()) and _STACKING.get()


# A CPU is fastest when a chunk stays in its cache; an accelerator wants few, large operations.
_CPU_VALUES = 2**19
_ACCELERATOR_VALUES = 2**27


def row_chunks(height: int, values_per_row: int, device: torch.device) -> Iterator[slice]:
    """Yield slices that cover `height` rows in order, each of a size that suits the device."""
    budget = _CPU_VALUES if device.type == "cpu" else _ACCELERATOR_VALUES
    step = max(1, budget // max(1, values_per_row))
    for start in range(0, height, step):
        yield slice(start, min(start + step, height))


def empty_float(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Allocate a large float32 tensor. NumPy asks Linux for huge pages, which avoids most page faults."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed. Any change in the parts gives an unrelated one."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def image_checksums(images: Tensor) -> list[int]:
    """Return a number for each of uint8 (B, H, W, 3), to seed its random draws. It is the same in any batch."""
    return images.sum((1, 2, 3), dtype=torch.int64).tolist()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch on the CPU and on `device`, and give the caller's random state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if device is None or device.type == "cpu":
            yield
            return
        backend = torch.get_device_module(device)
        state = backend.get_rng_state(device)
        backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        try:
            yield
        finally:
            backend.set_rng_state(state, device)
