"""Tensor operations on all the pixels of an image, each done in the way that suits the device.

On the host, some go through NumPy, which shares the memory and has vector instructions for them where torch has none.
"""

import math
from collections.abc import Callable, Iterator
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
_LEAST_PER_THREAD = 2**16  # values to sort
_LEAST_PIXELS = 2**20  # on fewer, two threads lose more at the interpreter's lock than they gain
_CELL_BITS = 18
_SUBSAMPLE = 4096

T = TypeVar("T")


def working_device(device: torch.device) -> torch.device:
    """Return the device on which tensors of `device` are scored. MPS has no float64, and sums in float32 stall."""
    return torch.device("cpu") if device.type == "mps" else device


def pixel_chunks(*maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching slices along the first axis of tensors with one shape."""
    first = maps[0]
    for rows in row_chunks(len(first), VALUES_PER_PIXEL * first.shape[1:].numel(), first.device):
        yield tuple(each[rows] for each in maps)


def class_chunks(classes: int, size: tuple[int, ...], device: torch.device) -> Iterator[slice]:
    """Yield rows of probabilities to score together. A CPU takes more than fit its cache, to make fewer calls."""
    per_pixel = max(classes / (_CACHE_SLICES_PER_CHUNK if device.type == "cpu" else 1), VALUES_PER_PIXEL)
    return row_chunks(size[0], round(per_pixel * size[1]), device)


def subsample(values: Tensor) -> NDArray[np.float64]:
    """Return a few thousand pixels of an (H, W) map, from a regular grid, as a flat array on the host."""
    step = math.ceil(math.sqrt(values.numel() / _SUBSAMPLE))
    return values[::step, ::step].cpu().double().numpy().ravel()


def compare(values: Tensor, relation: Callable[[Any, Any], Any], other: Tensor | float) -> Tensor:
    """Return a bool tensor, shaped as `values`, of where a relation such as `operator.le` holds."""
    if _on_host(values):
        return torch.from_numpy(relation(values.numpy(), other.numpy() if isinstance(other, Tensor) else other))
    return relation(values, other)


def count_true(mask: Tensor) -> Tensor:
    """Count the true entries of a bool tensor, as int64 ()."""
    if _on_host(mask):
        return torch.tensor(np.count_nonzero(mask.numpy()), device=mask.device)
    return mask.count_nonzero()


def select(values: Tensor, mask: Tensor) -> Tensor:
    """Return a new (N,) tensor of the values where the bool `mask`, of the same shape, is true."""
    if _on_host(values):  # torch first lists the indices, at 8 bytes per pixel and axis
        return torch.from_numpy(values.numpy()[mask.numpy()])
    return values[mask]


def ordered(values: Tensor, mask: Tensor) -> Tensor:
    """Return what `select` does, in ascending order."""
    return sort_(select(values, mask))


def sort_(values: Tensor) -> Tensor:
    """Sort a contiguous (N,) tensor in place."""
    if not _on_host(values):
        return values.copy_(values.sort().values)
    _sort(values.numpy(), min(torch.get_num_threads(), len(values) // _LEAST_PER_THREAD))
    return values


def _sort(values: NDArray[Any], threads: int) -> None:
    """Sort in place. NumPy uses one thread, but the lower and the upper half can each have their own."""
    if threads < 2:
        values.sort()
        return
    middle = len(values) // 2
    values.partition(middle)
    with ThreadPoolExecutor(1) as other:
        lower = other.submit(_sort, values[:middle], threads // 2)
        _sort(values[middle:], threads // 2)
        lower.result()


def merged(first: Tensor, second: Tensor) -> Tensor:
    """Merge two ascending (N,) tensors into one."""
    both = torch.cat([first, second])
    if not _on_host(both):
        return both.sort().values
    both.numpy().sort(kind="stable")  # this kind finds the two runs and only merges them
    return both


def _on_host(values: Tensor) -> bool:
    return values.device.type == "cpu"


def quantiles(ascending: Tensor, steps: int) -> Tensor:
    """Return the steps + 1 values at the ranks ⌊q·(N − 1)⌋, for q from 0 to 1, of N > 0 sorted values."""
    return ascending[torch.arange(steps + 1, device=ascending.device) * (len(ascending) - 1) // steps]


def at_most(cuts: Tensor, ascending: Tensor) -> Tensor:
    """Count how many of the sorted values do not exceed each cut, as int64 shaped as `cuts`."""
    return torch.searchsorted(ascending, cuts, right=True)


def add_at(table: Tensor, cells: Tensor, amounts: Tensor | None = None) -> None:
    """Add `amounts` (N,), or ones, to the int32 or int64 `cells` (N,) of a contiguous table that is taken as flat."""
    amounts = table.new_ones(1).expand(len(cells)) if amounts is None else amounts.to(table.dtype)
    table.view(-1).index_add_(0, cells, amounts)


def sum_at(table: Tensor, cells: Tensor, amounts: Tensor) -> None:
    """Do `add_at` faster for a small float64 table, int32 cells and float64 amounts.

    Neighbouring pixels mostly share a cell, and on a CPU each addition would wait for the one before. So they take
    turns at copies of the table, and each thread has its own copies.
    """
    threads = torch.get_num_threads()
    shared = len(cells) // threads * threads
    if not _on_host(table) or shared < 2 * threads * _TABLE_COPIES * table.numel():
        return add_at(table, cells, amounts)
    copies = table.new_zeros(threads, table.numel() * _TABLE_COPIES)
    places = _copy_indices(shared.bit_length())[:shared].add(cells[:shared], alpha=_TABLE_COPIES).long()
    copies.scatter_add_(1, places.view(threads, -1), amounts[:shared].view(threads, -1))
    table += copies.sum(0).view(*table.shape, _TABLE_COPIES).sum(-1)
    return add_at(table, cells[shared:], amounts[shared:])


@lru_cache(maxsize=4)
def _copy_indices(bits: int) -> Tensor:
    return torch.arange(2**bits, dtype=torch.int32, device="cpu") % _TABLE_COPIES


class Buckets:
    """A faster `torch.bucketize` for many values by the same ascending float (K,) `cuts`.

    A CPU is slow at a binary search. So the leading bits of a value name a cell, whose bucket is looked up, and only
    the values that share their cell with a cut are searched for.
    """

    def __init__(self, cuts: Tensor, right: bool = False) -> None:
        self._cuts, self._right = cuts, right
        self._by_cell: Tensor | None = None
        if cuts.is_cpu:
            cells, marks = _cell(cuts), cuts.new_zeros(2**_CELL_BITS, dtype=torch.int32)
            add_at(marks, cells)
            self._by_cell = marks.cumsum_(0).index_fill_(0, cells.long(), -1)

    def __call__(self, values: Tensor) -> Tensor:
        """Return the int32 (N,) bucket of (N,) values that have the cuts' dtype."""
        if self._by_cell is None:
            return self._search(values)
        found = self._by_cell.index_select(0, _cell(values))
        undecided = np.flatnonzero(found.numpy() < 0)
        found.numpy()[undecided] = self._search(torch.from_numpy(values.numpy()[undecided])).numpy()
        return found

    def _search(self, values: Tensor) -> Tensor:
        return torch.bucketize(values, self._cuts, right=self._right, out_int32=True)


def _cell(values: Tensor) -> Tensor:
    """Return an int32 cell that is never lower for a higher value. All negative values share the first cell."""
    return values.float().view(torch.int32).clamp(min=0).bitwise_right_shift_(31 - _CELL_BITS)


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
    large = (each is not None and each.is_cpu and each.numel() >= _LEAST_PIXELS for each in maps)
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
