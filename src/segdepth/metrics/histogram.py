"""How many right and wrong pixels there are at each level of uncertainty."""

import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.pixels import add_at, pieces

_MAX_BINS = 2**20
_EXACT_KEYS = 2**16
_WIDEST_BIN = 2**13


def _keys(values: Tensor) -> Tensor:
    """int32 with the order of the float32 values; neighbouring floats get neighbouring keys."""
    bits = (values + 0.0).view(torch.int32)  # adding zero turns −0 into 0
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


class FineHistogram:
    """Bins of consecutive float32 values, as narrow as the range seen so far allows.

    Values that span every decade keep 12 bits of their mantissa, and values that crowd together keep all. The highest
    values get a bin each, since AUPR hangs on their order and entropy piles up under its ceiling. The bins follow from
    the two extremes alone, so the order of the data makes no difference.
    """

    def __init__(self) -> None:
        self.span: tuple[int, int] | None = None  # the least and the greatest key
        self._shift, self._first, self._knee = 0, 0, 0  # keys from the knee upwards are not merged
        self._counts = torch.zeros(0, 2, dtype=torch.int64, device="cpu")

    def add(self, uncertainty: Tensor, wrong: Tensor) -> None:
        """Counts pixels by their float32 (N,) uncertainty and their bool (N,) verdict."""
        if len(uncertainty) == 0:
            return
        extremes = torch.stack(uncertainty.aminmax())
        if extremes.isnan().any():
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")
        low, high = _keys(extremes).tolist()
        self._counts = self._counts.to(uncertainty.device)
        self._cover(low, high)
        for values, verdicts in pieces(uncertainty, wrong):
            add_at(self._counts, verdicts.view(torch.uint8).int().add_(self._bins(_keys(values)), alpha=2))

    def filled(self) -> tuple[Tensor, Tensor]:
        """The bins in use, ascending: their least keys, int64 (N,), and their right and wrong pixels, int64 (N, 2)."""
        used = (self._counts[:, 0] | self._counts[:, 1]).nonzero()[:, 0]
        merged = used.clamp(max=(self._knee >> self._shift) - self._first)
        return (merged + self._first) * 2**self._shift + (used - merged), self._counts[used]

    def absorb(self, span: tuple[int, int], keys: Tensor, counts: Tensor) -> None:
        """Adds what another histogram, with that span, gave as `filled`."""
        self._cover(*span)
        self._put(keys, counts)

    def _cover(self, low: int, high: int) -> None:
        if self.span is not None:
            low, high = min(low, self.span[0]), max(high, self.span[1])
        self.span = (low, high)
        shift = next(shift for shift in range(32) if (high >> shift) - (low >> shift) < _MAX_BINS)
        knee = (high - _EXACT_KEYS) // _WIDEST_BIN * _WIDEST_BIN
        first = min(low, knee) >> shift
        if (shift, first, knee) != (self._shift, self._first, self._knee) or len(self._counts) == 0:
            earlier = self.filled()
            self._shift, self._first, self._knee = shift, first, knee
            self._counts = self._counts.new_zeros((knee >> shift) - first + _EXACT_KEYS + _WIDEST_BIN, 2)
            self._put(*earlier)

    def _put(self, keys: Tensor, counts: Tensor) -> None:
        device = self._counts.device
        self._counts.index_add_(0, self._bins(keys.to(device)), counts.to(device))

    def _bins(self, keys: Tensor) -> Tensor:
        merged = keys.clamp(max=self._knee)
        return (keys - merged).add_(merged >> self._shift).sub_(self._first)
