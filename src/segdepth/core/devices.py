"""Which device to work on, and how."""

import re

import torch

from segdepth.core.errors import SegdepthError


def choose_device(name: str | torch.device) -> torch.device:
    """`auto` is the first of CUDA, MPS and the CPU that this machine has."""
    name = str(name)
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
    """Waits for the work that is queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def suits_fast_paths(tensor: torch.Tensor) -> bool:
    """Whether work on `tensor` may take the paths that are tuned for a CPU's caches, in place of the definitions.

    An accelerator is better served by the definitions' few large operations, and whatever traces, compiles or
    transforms a model must see them.
    """
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype == torch.float32
    return plain and not torch.is_autocast_enabled("cpu")
