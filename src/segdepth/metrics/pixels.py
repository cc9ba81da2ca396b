"""Operations on all the pixels of an image, each done in the way that suits the device.

On the host, some go through NumPy, which shares the memory and has vector instructions for them where torch has none.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.core.bands import row_chunks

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
