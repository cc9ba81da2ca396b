"""Selecting, sorting and ranking the pixels of each image, under the rules of `pixels.py`."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.metrics.pixels import add_at, constant, extract, on_host, pixel_chunks

_LEAST_PER_THREAD = 2**16  # values to sort
_CELL_BITS = 18


@dataclass(frozen=True)
class Selection:
    """The values of some pixels of each image.

    Attributes:
        values: (B, N). On the host, it holds no other pixels.
        mask: bool (B, N), the selected ones. None on the host.
    """

    values: Tensor
    mask: Tensor | None

    @cached_property
    def count(self) -> Tensor:
        """int64 (B,), the number of selected pixels."""
        if self.mask is None:
            return torch.full((1,), self.values.shape[1], device=self.values.device)
        return self.mask.sum(1)

    @cached_property
    def extremes(self) -> Tensor:
        """(B, 2), the least and the greatest value, or ∞ and −∞ if there is none."""
        if self.mask is not None:
            return torch.stack([self._filled(math.inf).amin(1), self._filled(-math.inf).amax(1)], 1)
        if self.values.numel() == 0:
            return self.values.new_tensor([[math.inf, -math.inf]])
        return torch.stack(self.values.aminmax())[None]

    def sort(self) -> "Sorted":
        """Sort float values. On the host, this is done in place."""
        if self.mask is not None:
            return Sorted(self._filled(math.inf).sort().values, self.count)
        if self.values.numel() == 0:
            return Sorted(self.values.new_full((1, 1), math.inf), self.count)
        _sort(self.values.numpy()[0], min(torch.get_num_threads(), self.values.numel() // _LEAST_PER_THREAD))
        return Sorted(self.values, self.count)

    def _filled(self, filler: float) -> Tensor:
        assert self.mask is not None
        return torch.where(self.mask, self.values, filler)


def select(values: Tensor, mask: Tensor) -> Selection:
    """Select the values, (B, N) or (B, H, W), where the bool `mask` of the same shape is true."""
    if on_host(values.device):
        return Selection(extract(values[0], mask[0])[None], None)
    return Selection(values.flatten(1), mask.flatten(1))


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


@dataclass(frozen=True)
class Sorted:
    """Ascending values of each image. The statistics of an image without any are not finite.

    Attributes:
        values: float (B, N) with N > 0. After the first `count`, they are ∞.
        count: int64 (B,).
    """

    values: Tensor
    count: Tensor

    def at_most(self, cuts: Tensor) -> Tensor:
        """Count the values that do not exceed each of the (B, K) cuts, as int64 (B, K)."""
        return torch.searchsorted(self.values, cuts.contiguous(), right=True).clamp_(max=self.count[:, None])

    def quantiles(self, steps: int) -> Tensor:
        """Return (B, steps + 1): the values at the ranks ⌊q·(count − 1)⌋, for q from 0 to 1."""
        return self.values.gather(1, torch.arange(steps + 1, device=self.values.device) * self._last // steps)

    def mean(self) -> Tensor:
        """Return float64 (B, 1). Rounding does not carry it beyond the extremes."""
        values = self.values if on_host(self.values.device) else self.values.nan_to_num(posinf=0)
        total = sum(chunk.sum(1, keepdim=True, dtype=torch.float64) for (chunk,) in pixel_chunks(values))
        return (total / self.count[:, None]).clamp(self.values[:, :1], self.values.gather(1, self._last))

    @cached_property
    def median(self) -> Tensor:
        """float64 (B, 1). Of an even count, it is the mean of the middle two."""
        return self.values.gather(1, self._middle).mean(1, keepdim=True, dtype=torch.float64)

    def median_deviation(self) -> Tensor:
        """Return float64 (B, 1), the median of the absolute deviations from the median."""
        if not on_host(self.values.device):
            return (self.values - self.median).abs_().sort().values.gather(1, self._middle).mean(1, keepdim=True)
        values, median = self.values.numpy()[0], self.median.item()
        with np.errstate(invalid="ignore"):
            both = [_deviation(values, median, rank) for rank in self._middle[0].tolist()]
        return self.median.new_tensor([[sum(both) / 2]])

    def merged(self, other: "Sorted") -> "Sorted":
        """Return the values of both, on the host."""
        both = torch.cat([self.values, other.values], 1)
        both.numpy().sort(kind="stable")  # this kind finds the two runs and only merges them
        count = self.count + other.count
        return Sorted(both[:, : max(1, int(count))], count)

    @cached_property
    def _last(self) -> Tensor:
        return (self.count[:, None] - 1).clamp_(min=0)

    @cached_property
    def _middle(self) -> Tensor:
        return torch.cat([self._last, self.count[:, None]], 1) // 2


def _deviation(ascending: NDArray[Any], centre: float, rank: int) -> float:
    """Return the absolute deviation from `centre` that has the given rank, without sorting the deviations.

    The values nearest to the centre are a contiguous run. As a run moves up, its extent below the centre falls and its
    extent above rises. A coarse search and then a fine one find where the two cross.
    """
    runs = len(ascending) - rank
    step = math.isqrt(runs)

    def extents(starts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return centre - ascending[starts].astype(np.float64), ascending[starts + rank].astype(np.float64) - centre

    below, above = extents(np.arange(0, runs, step))
    crossing = np.count_nonzero(below > above) * step
    below, above = extents((crossing - np.arange(step + 1)).clip(0, runs - 1))
    return float(np.maximum(below, above).min())


class Buckets:
    """A faster `torch.searchsorted` for many values by the same ascending float cuts, (K,) or (B, K).

    A CPU is slow at a binary search. So the leading bits of a value name a cell, whose bucket is looked up, and only
    the values that share their cell with a cut are searched for.
    """

    def __init__(self, cuts: Tensor, right: bool = False) -> None:
        self._cuts, self._right = cuts.contiguous(), right
        self._by_cell: Tensor | None = None
        if on_host(cuts.device):
            self._cuts = self._cuts.flatten()
            cells, marks = _cell(self._cuts), cuts.new_zeros(2**_CELL_BITS, dtype=torch.int32)
            add_at(marks, cells)
            self._by_cell = marks.cumsum_(0).index_fill_(0, cells.long(), -1)

    def __call__(self, values: Tensor) -> Tensor:
        """Return the int32 bucket of each of the (B, N) values, which have the cuts' dtype."""
        if self._by_cell is None:
            return self._search(values.contiguous())
        flat = values.flatten()
        found = self._by_cell.index_select(0, _cell(flat))
        undecided = np.flatnonzero(found.numpy() < 0)
        found.numpy()[undecided] = self._search(torch.from_numpy(flat.numpy()[undecided])).numpy()
        return found.view(values.shape)

    def _search(self, values: Tensor) -> Tensor:
        return torch.searchsorted(self._cuts, values, right=self._right, out_int32=True)


def bucketize(values: Tensor, cuts: tuple[float, ...], right: bool = False) -> Tensor:
    """Return the int32 bucket of each of the float (B, N) values, among cuts that many images share."""
    if on_host(values.device):
        return _host_buckets(cuts, values.dtype, right)(values)
    return Buckets(constant(cuts, values.dtype, values.device), right)(values)


@lru_cache(maxsize=8)
def _host_buckets(cuts: tuple[float, ...], dtype: torch.dtype, right: bool) -> Buckets:
    return Buckets(torch.tensor(cuts, dtype=dtype, device="cpu"), right)


def _cell(values: Tensor) -> Tensor:
    """Return an int32 cell that is never lower for a higher value. All negative values share the first cell."""
    return values.float().view(torch.int32).clamp(min=0).bitwise_right_shift_(31 - _CELL_BITS)
