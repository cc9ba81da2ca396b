"""Which range each of many values falls in."""

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.pixels import add_at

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
