"""Operations on all the pixels of an image, each done in the way that suits the device.

On the host, some go through NumPy, which shares the memory and has vector instructions for them where torch has none.
"""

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
_BANDS_PER_PART = 5
_TURNS = 4
_LEAST_PER_THREAD = 2**16  # values to sort


def working_device(device: torch.device) -> torch.device:
    """Where tensors of `device` are scored. MPS has no float64, and sums in float32 stall."""
    return torch.device("cpu") if device.type == "mps" else device


def pixel_chunks(*maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching slices along the first axis of tensors with one shape."""
    first = maps[0]
    for rows in row_chunks(len(first), VALUES_PER_PIXEL * first.shape[1:].numel(), first.device):
        yield tuple(each[rows] for each in maps)


def class_chunks(classes: int, size: tuple[int, ...], device: torch.device) -> Iterator[slice]:
    """Rows of probabilities to score together. On a single band, a CPU's steps per pixel would be too short."""
    per_pixel = max(classes / (_BANDS_PER_PART if device.type == "cpu" else 1), VALUES_PER_PIXEL)
    return row_chunks(size[0], round(per_pixel * size[1]), device)


def holds(values: Tensor, relation: Callable[[Any, Any], Any], other: Tensor | float) -> Tensor:
    """bool, shaped as `values`: where a relation such as `operator.le` holds."""
    if _on_host(values):
        return torch.from_numpy(relation(values.numpy(), other.numpy() if isinstance(other, Tensor) else other))
    return relation(values, other)


def count_true(mask: Tensor) -> Tensor:
    """int64 (): at how many places the bool `mask` holds."""
    if _on_host(mask):
        return torch.tensor(np.count_nonzero(mask.numpy()), device=mask.device)
    return mask.count_nonzero()


def select(values: Tensor, mask: Tensor) -> Tensor:
    """A new (N,) tensor of the values where the bool `mask`, of the same shape, holds."""
    if _on_host(values):  # torch first lists the indices, at 8 bytes per pixel and axis
        return torch.from_numpy(values.numpy()[mask.numpy()])
    return values[mask]


def ordered(values: Tensor, mask: Tensor) -> Tensor:
    """As `select`, in ascending order."""
    return sort_(select(values, mask))


def sort_(values: Tensor) -> Tensor:
    """Sorts a contiguous (N,) tensor in place."""
    if not _on_host(values):
        return values.copy_(values.sort().values)
    _sort(values.numpy(), min(torch.get_num_threads(), len(values) // _LEAST_PER_THREAD))
    return values


def _sort(values: NDArray[Any], threads: int) -> None:
    """In place. NumPy sorts on one thread, but the lower and the upper half can each have their own."""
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
    """Two ascending (N,) tensors as one."""
    both = torch.cat([first, second])
    if not _on_host(both):
        return both.sort().values
    both.numpy().sort(kind="stable")  # this kind finds the two runs and only merges them
    return both


def _on_host(values: Tensor) -> bool:
    return values.device.type == "cpu"


def quantiles(ascending: Tensor, steps: int) -> Tensor:
    """(steps + 1,): from the least to the greatest of N > 0 sorted values, those at the ranks ⌊q·(N − 1)⌋."""
    return ascending[torch.arange(steps + 1, device=ascending.device) * (len(ascending) - 1) // steps]


def at_most(cuts: Tensor, ascending: Tensor) -> Tensor:
    """int64, shaped as `cuts`: how many of the sorted values do not exceed each."""
    return torch.searchsorted(ascending, cuts, right=True)


def add_at(table: Tensor, cells: Tensor, amounts: Tensor | None = None) -> None:
    """Adds `amounts` (N,), or ones, to the int32 or int64 `cells` (N,) of a contiguous table that is taken as flat."""
    amounts = table.new_ones(1).expand(len(cells)) if amounts is None else amounts.to(table.dtype)
    table.view(-1).index_add_(0, cells, amounts)


def sum_at(table: Tensor, cells: Tensor, amounts: Tensor) -> None:
    """`add_at` for a small float64 table, int32 cells and float64 amounts.

    Neighbouring pixels mostly share a cell, and on a CPU each addition would wait for the one before. So they take
    turns at copies of the table, and each thread has its own copies.
    """
    threads = torch.get_num_threads()
    shared = len(cells) // threads * threads
    if not _on_host(table) or shared < 2 * threads * _TURNS * table.numel():
        return add_at(table, cells, amounts)
    copies = table.new_zeros(threads, table.numel() * _TURNS)
    places = _turns(shared.bit_length())[:shared].add(cells[:shared], alpha=_TURNS).long()
    copies.scatter_add_(1, places.view(threads, -1), amounts[:shared].view(threads, -1))
    table += copies.sum(0).view(*table.shape, _TURNS).sum(-1)
    return add_at(table, cells[shared:], amounts[shared:])


@lru_cache(maxsize=4)
def _turns(bits: int) -> Tensor:
    return torch.arange(2**bits, dtype=torch.int32, device="cpu") % _TURNS


_CELL_BITS = 18


class Buckets:
    """`torch.bucketize` of many values by the same ascending float (K,) `cuts`.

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
        """int32 (N,), for (N,) values of the cuts' type."""
        if self._by_cell is None:
            return self._search(values)
        found = self._by_cell.index_select(0, _cell(values))
        doubtful = np.flatnonzero(found.numpy() < 0)
        found.numpy()[doubtful] = self._search(torch.from_numpy(values.numpy()[doubtful])).numpy()
        return found

    def _search(self, values: Tensor) -> Tensor:
        return torch.bucketize(values, self._cuts, right=self._right, out_int32=True)


def _cell(values: Tensor) -> Tensor:
    """int32, never lower for a higher value. All negative values share the first cell."""
    return values.float().view(torch.int32).clamp(min=0).bitwise_right_shift_(31 - _CELL_BITS)


Outcome = TypeVar("Outcome")
_LEAST_PIXELS = 2**20  # on fewer, the two threads lose at the interpreter's lock what they gain


class BackgroundWorker:
    """Takes one job at a time. Without a pool it takes none."""

    def __init__(self, pool: ThreadPoolExecutor | None = None) -> None:
        self._pool = pool
        self._last: Future[Any] | None = None

    def offer(self, job: Callable[[], Outcome]) -> Callable[[], Outcome]:
        """Starts the job on the second thread if that is free, or else does it now. Call the result to await it."""
        if self._pool is None or (self._last and not self._last.done()):
            outcome = job()
            return lambda: outcome
        self._last = self._pool.submit(torch.inference_mode()(job))
        return self._last.result


def pays(*maps: Tensor | None) -> bool:
    """Not for small maps, nor for any on an accelerator, which only one thread should use."""
    large = (each is not None and each.is_cpu and each.numel() >= _LEAST_PIXELS for each in maps)
    return torch.get_num_threads() > 1 and all(large)


@contextmanager
def second_thread() -> Iterator[BackgroundWorker]:
    """Meanwhile it has half of torch's threads, and the caller has the other half."""
    threads = torch.get_num_threads()
    with _limit(threads - threads // 2), ThreadPoolExecutor(1, initializer=_limit, initargs=(threads // 2,)) as pool:
        yield BackgroundWorker(pool)


def _limit(threads: int) -> AbstractContextManager[object]:
    """At once, and for the calling thread alone. `torch.set_num_threads` would also reach any that start meanwhile."""
    torch.get_num_threads()  # a thread's first call takes on the process's number, which would undo the limit
    return _openmp().limit(limits=threads)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
