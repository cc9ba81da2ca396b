"""Times in turns, peak memory in a process of its own, and the rate of matrix products."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
from torch.utils.flop_counter import FlopCounterMode

from segdepth.core.devices import synchronise

Work = Callable[[], object]


@dataclass
class Row:
    """`ours` and `baseline` hold one figure for each round. Without a baseline, the target is in `unit`."""

    work: str
    target: float | None
    unit: str
    ours: list[float]
    baseline: list[float] | None = None
    details: dict[str, float] = field(default_factory=dict)

    @property
    def figures(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.baseline, strict=True)] if self.baseline else self.ours

    @property
    def median(self) -> float:
        return statistics.median(self.figures)


def in_turns(works: list[Work], rounds: int, device: torch.device) -> list[list[float]]:
    """For each work, its seconds in each round. The caller warms them up."""
    times = [[_seconds(work, device) for work in works] for _ in range(rounds)]
    return [list(column) for column in zip(*times, strict=True)]


def _seconds(work: Work, device: torch.device) -> float:
    synchronise(device)
    began = time.perf_counter()
    work()
    synchronise(device)
    return time.perf_counter() - began


def apart(function: Callable, *arguments):
    """The result of a call in a new process, whose peak memory owes nothing to earlier work."""
    # A child starts with its parent's peak. A fork server's is that of a bare Python.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes(device: torch.device) -> float:
    """So far: CUDA's tensors, what MPS's driver holds, or the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def best_product_rate(device: torch.device) -> float:
    """GFLOP/s of the fastest of twenty float32 products of large square matrices."""
    side = 2048 if device.type == "cpu" else 8192
    left, right, result = torch.randn(3, side, side, device=device)
    [seconds] = in_turns([lambda: torch.mm(left, right, out=result)], 20, device)
    return 2 * side**3 / min(seconds) / 1e9


def product_gigaflops(work: Work) -> float:
    """In the work's matrix products, convolutions and attention."""
    unknown_to_torch = {
        torch.ops.aten.addmm_: lambda _, left, right, *__, **___: 2 * left.numel() * right[1],
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda queries, keys, *_, **__: 4 * queries.numel() * keys[2]
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter:
        work()
    return counter.get_total_flops() / 1e9
