"""Work on large maps a few rows at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# A CPU is fastest when a band stays in its cache; an accelerator wants few, large operations.
_CPU_VALUES = 2**19
_ACCELERATOR_VALUES = 2**27


def row_chunks(height: int, values_per_row: int, device: torch.device) -> Iterator[slice]:
    """Slices that cover `height` rows in order, each of a size that suits the device."""
    budget = _CPU_VALUES if device.type == "cpu" else _ACCELERATOR_VALUES
    step = max(1, budget // max(1, values_per_row))
    for start in range(0, height, step):
        yield slice(start, min(start + step, height))


def empty_float(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """`torch.empty` for a large float32 tensor. NumPy asks Linux for huge pages, which spares most page faults."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)
