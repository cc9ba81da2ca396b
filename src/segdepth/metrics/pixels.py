"""Tensor operations on all the pixels of a batch, each done in the way that suits the device.

Every score is written once, on tensors with the images along their first axis. An accelerator gets a whole batch in
fixed shapes, and no value is read back. The host gets one image at a time, drops the pixels that do not count, and uses
NumPy where that has vector instructions and torch has none.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

from segdepth.core.devices import row_chunks

# Temporaries in float64 should stay in the cache, and each step should be long enough to share among threads.
VALUES_PER_PIXEL = 2
_CACHE_SLICES_PER_CHUNK = 5
_TABLE_COPIES = 4
_ACCELERATOR_COPIES, _COPIED_CELLS = 256, 2**20
_LEAST_PIXELS = 2**20  # on fewer, two threads lose more at the interpreter's lock than they gain
_FEW_THREADS = 2  # NumPy has one, so more make up for torch's extra work
_SUBSAMPLE = 4096

T = TypeVar("T")


def working_device(device: torch.device) -> torch.device:
    """Return the device on which tensors of `device` are scored. MPS has no float64, and sums in float32 stall."""
    return torch.device("cpu") if device.type == "mps" else device


def on_host(device: torch.device) -> bool:
    """Return whether values may be read at no cost. A dispatch mode, as for fake tensors, counts as an accelerator."""
    return device.type == "cpu" and not torch._C._len_torch_dispatch_stack()


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a few numbers as a tensor, without waiting for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def to_host(groups: Sequence[Mapping[str, Tensor]]) -> list[dict[str, NDArray[Any]]]:
    """Copy counts and sums to the host in one transfer. No image has 2³¹ pixels, so counts are kept in 32 bits."""
    tensors = [tensor for group in groups for tensor in group.values()]
    packed = torch.cat([tensor.double().flatten() for tensor in tensors]).cpu().numpy()
    parts = iter(np.split(packed, np.cumsum([tensor.numel() for tensor in tensors])))
    dtypes = {torch.float32: np.float32, torch.float64: np.float64}
    return [
        {name: next(parts).astype(dtypes.get(each.dtype, np.int32)).reshape(each.shape) for name, each in group.items()}
        for group in groups
    ]


def chunks(length: int, values_per_step: int, device: torch.device) -> Iterator[slice]:
    """Yield slices that cover an axis: small ones for the host's cache, and otherwise as few as memory allows."""
    return row_chunks(length, values_per_step, device if on_host(device) else torch.device("meta"))


def pixel_chunks(*maps: Tensor, values_per_pixel: int = VALUES_PER_PIXEL) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching (B, n) parts of tensors with one shape, (B, N) or (B, H, W)."""
    images, length, *width = maps[0].shape
    for rows in chunks(length, values_per_pixel * images * math.prod(width), maps[0].device):
        yield tuple(each[:, rows].flatten(1) for each in maps)


def class_chunks(shape: Sequence[int], device: torch.device) -> Iterator[slice]:
    """Yield rows of (B, C, H, W) to score together. The host takes more than fit its cache, to make fewer calls."""
    images, classes, height, width = shape
    per_pixel = max(classes / (_CACHE_SLICES_PER_CHUNK if on_host(device) else 1), VALUES_PER_PIXEL)
    return chunks(height, round(per_pixel * images * width), device)


def subsample(maps: Tensor) -> Tensor:
    """Return a copy of a few thousand pixels of each (B, H, W) map, from a regular grid, as float64 (B, n)."""
    step = math.ceil(math.sqrt(maps.shape[1:].numel() / _SUBSAMPLE))
    return maps[:, ::step, ::step].to(torch.float64, copy=True).flatten(1)


def compare(values: Tensor, relation: Callable[[Any, Any], Any], other: Tensor | float) -> Tensor:
    """Return a bool tensor of where a relation such as `operator.le` holds."""
    if on_host(values.device):
        return torch.from_numpy(relation(values.numpy(), other.numpy() if isinstance(other, Tensor) else other))
    return relation(values, other)


def count_true(mask: Tensor) -> Tensor:
    """Count the true entries along the last axis of a bool tensor, as int64."""
    if not on_host(mask.device):
        return mask.sum(-1)
    counts = [np.count_nonzero(row) for row in mask.flatten(0, -2).numpy()]
    return torch.from_numpy(np.array(counts, np.int64).reshape(mask.shape[:-1]))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the (B,) scalar products of two float (B, N) tensors."""
    return (first[0] @ second[0])[None] if on_host(first.device) else (first * second).sum(1)


def sum_in_float64(values: Tensor) -> Tensor:
    """Sum float32 (B, K, N) over K, as float64 (B, N)."""
    if on_host(values.device) and torch.get_num_threads() <= _FEW_THREADS:  # torch first copies all to float64
        return torch.from_numpy(values.numpy().sum(1, dtype=np.float64))
    return values.sum(1, dtype=torch.float64)


def log_(values: Tensor) -> Tensor:
    """Take the logarithm of positive float32 values, in place."""
    if on_host(values.device) and torch.get_num_threads() <= _FEW_THREADS:  # torch's is three times slower on AMD
        return torch.from_numpy(np.log(values.numpy(), out=values.numpy()))
    return values.log_()


def extract(values: Tensor, mask: Tensor) -> Tensor:
    """Return a new (N,) tensor of the values where the bool `mask` is true. This waits for an accelerator."""
    if on_host(values.device):  # torch first lists the indices, at 8 bytes per pixel and axis
        return torch.from_numpy(values.numpy()[mask.numpy()])
    return values[mask]


def add_at(table: Tensor, cells: Tensor, amounts: Tensor | None = None) -> None:
    """Add `amounts`, or ones, to the int32 or int64 `cells` (B, N) of a contiguous table that all images share."""
    if not on_host(table.device):
        return _scatter(table.view(1, -1), cells.reshape(1, -1), None if amounts is None else amounts.reshape(1, -1))
    if amounts is None and cells.numel() >= table.numel():  # twice as fast, but it makes a whole table
        table += torch.bincount(cells.flatten(), minlength=table.numel()).view_as(table)
        return None
    amounts = table.new_ones(1).expand(cells.numel()) if amounts is None else amounts.flatten().to(table.dtype)
    table.view(-1).index_add_(0, cells.flatten(), amounts)
    return None


def count_by_class(table: Tensor, cells: Tensor, weights: Tensor) -> None:
    """Count int32 `cells` (B, C, N), which are overwritten, in int64 (C, K). The int32 (B, N) weights are 0 or 1."""
    if not on_host(table.device) or cells.numel() < table.numel():
        index = cells.transpose(0, 1).to(torch.int64, memory_format=torch.contiguous_format).flatten(1)
        table.scatter_add_(1, index, weights.flatten().long().expand_as(index))
        return
    # Pixels of weight 0 go to a spare cell in front of the table.
    starts = torch.arange(1, table.numel() + 1, table.shape[1], dtype=torch.int32, device=table.device)
    index = cells.add_(starts[:, None]).mul_(weights[:, None]).flatten()
    table += torch.bincount(index, minlength=table.numel() + 1)[1:].view_as(table)


def sum_at(tables: Tensor, cells: Tensor, amounts: Tensor | None = None) -> None:
    """Do `add_at` for a small table (B, ...) of each image.

    Neighbouring pixels mostly share a cell, and each addition would wait for the one before. So they take turns at
    copies of the table, and on the host each thread has its own copies.
    """
    if not on_host(tables.device):
        return _scatter(tables.view(len(tables), -1), cells, amounts)
    threads = torch.get_num_threads()
    shared = cells.numel() // threads * threads
    if amounts is None or amounts.dtype != torch.float64 or shared < 2 * threads * _TABLE_COPIES * tables.numel():
        return add_at(tables, cells, amounts)
    copies = tables.new_zeros(threads, tables.numel() * _TABLE_COPIES)
    places = _copy_indices(shared.bit_length())[:shared].add(cells[0, :shared], alpha=_TABLE_COPIES).long()
    copies.scatter_add_(1, places.view(threads, -1), amounts[0, :shared].view(threads, -1))
    tables += copies.sum(0).view(*tables.shape, _TABLE_COPIES).sum(-1)
    return add_at(tables, cells[:, shared:], amounts[:, shared:])


def _scatter(tables: Tensor, cells: Tensor, amounts: Tensor | None) -> None:
    """Add (B, N) amounts to (B, K) tables on an accelerator, where atomic additions to one cell form a queue."""
    images, size = tables.shape
    amounts = tables.new_ones(1).expand(cells.shape) if amounts is None else amounts.to(tables.dtype)
    count = math.gcd(cells.shape[1], _ACCELERATOR_COPIES, _COPIED_CELLS >> size.bit_length() or 1)
    copies = tables.new_zeros(images, size, count)
    copies.scatter_add_(1, cells.long().reshape(images, -1, count), amounts.reshape(images, -1, count))
    tables += copies.sum(2)


@lru_cache(maxsize=4)
def _copy_indices(bits: int) -> Tensor:
    return torch.arange(2**bits, dtype=torch.int32, device="cpu") % _TABLE_COPIES


class BackgroundWorker:
    """Runs one job at a time on a second thread. Without a pool, every job runs on the caller's thread."""

    def __init__(self, pool: ThreadPoolExecutor | None = None) -> None:
        self._pool = pool
        self._last: Future[Any] | None = None

    def submit(self, job: Callable[[], T]) -> Callable[[], T]:
        """Start the job on the second thread if that is free, or else run it now. Call the result to wait for it."""
        if self._pool is None or (self._last and not self._last.done()):
            outcome = job()
            return lambda: outcome
        self._last = self._pool.submit(torch.inference_mode()(job))
        return self._last.result


def is_worth_a_thread(*maps: Tensor | None) -> bool:
    """Return whether the maps are large and on the CPU. Only one thread should use an accelerator."""
    large = (each is not None and on_host(each.device) and each.numel() >= _LEAST_PIXELS for each in maps)
    return torch.get_num_threads() > 1 and all(large)


@contextmanager
def second_thread() -> Iterator[BackgroundWorker]:
    """Yield a worker that has half of torch's threads, while the caller keeps the other half."""
    threads = torch.get_num_threads()
    with _limit(threads - threads // 2), ThreadPoolExecutor(1, initializer=_limit, initargs=(threads // 2,)) as pool:
        yield BackgroundWorker(pool)


def _limit(threads: int) -> AbstractContextManager[object]:
    """Limit torch's threads for the calling thread alone. `torch.set_num_threads` would also reach new threads."""
    torch.get_num_threads()  # a thread's first call takes on the process's number, which would undo the limit
    return _openmp().limit(limits=threads)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
