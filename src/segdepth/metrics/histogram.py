"""How many right and wrong pixels there are at each level of uncertainty."""

import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.pixels import add_at, pixel_chunks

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
        self._counts = torch.zeros(2, 0, dtype=torch.int64, device="cpu")  # all pixels, and the wrong ones

    def add(self, uncertainty: Tensor, of_wrong: Tensor) -> None:
        """Counts pixels by their float32 (N,) uncertainty. `of_wrong` (M,) repeats the values of the wrong ones."""
        if len(uncertainty) == 0:
            return
        extremes = torch.stack(uncertainty.aminmax())
        if extremes.isnan().any():
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")
        low, high = _keys(extremes).tolist()
        self._counts = self._counts.to(uncertainty.device)
        self._cover(low, high)
        for (values,) in pixel_chunks(uncertainty):
            add_at(self._counts[0], self._bins(_keys(values)))
        for (values,) in pixel_chunks(of_wrong):
            add_at(self._counts[1], self._bins(_keys(values)))

    def filled(self) -> tuple[Tensor, Tensor]:
        """The bins in use, ascending: their least keys, int64 (N,), and their right and wrong pixels, int64 (N, 2)."""
        used = self._counts[0].nonzero()[:, 0]
        pixels, wrong = (counts.index_select(0, used) for counts in self._counts)
        merged = used.clamp(max=(self._knee >> self._shift) - self._first)
        return (merged + self._first) * 2**self._shift + (used - merged), torch.stack([pixels - wrong, wrong], 1)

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
        if (shift, first, knee) != (self._shift, self._first, self._knee) or self._counts.numel() == 0:
            earlier = self.filled()
            self._shift, self._first, self._knee = shift, first, knee
            self._counts = self._counts.new_zeros(2, (knee >> shift) - first + _EXACT_KEYS + _WIDEST_BIN)
            self._put(*earlier)

    def _put(self, keys: Tensor, counts: Tensor) -> None:
        device = self._counts.device
        bins, (right, wrong) = self._bins(keys.to(device)), counts.to(device).T
        add_at(self._counts[0], bins, right + wrong)
        add_at(self._counts[1], bins, wrong)

    def _bins(self, keys: Tensor) -> Tensor:
        merged = keys.clamp(max=self._knee)
        return (keys - merged).add_(merged >> self._shift).sub_(self._first)
