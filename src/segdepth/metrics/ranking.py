"""AUROC, AUPR and AURC: how well an uncertainty ranks the errors of either task. What is undefined is NaN."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.pixels import add_at, pixel_chunks
from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Score, Totals

_MAX_BINS = 2**20
_EXACT_KEYS = 2**16
_WIDEST_BIN = 2**13
_COVERAGES = np.arange(1, 101) / 100


def _keys(values: Tensor) -> Tensor:
    """Return int32 keys in the order of the float32 values. Neighbouring floats get neighbouring keys."""
    bits = (values + 0.0).view(torch.int32)  # adding zero turns −0 into 0
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


class FineHistogram:
    """Counts right and wrong pixels in bins of consecutive float32 values, as narrow as the range so far allows.

    Values that span every decade keep 12 bits of their mantissa, and values that crowd together keep all. The highest
    values get a bin each, since AUPR hangs on their order and entropy piles up under its ceiling. The bins follow from
    the two extremes alone, so the order of the data makes no difference.
    """

    def __init__(self) -> None:
        self.span: tuple[int, int] | None = None  # the least and the greatest key
        self._shift, self._first, self._knee = 0, 0, 0  # keys from the knee upwards are not merged
        self._counts = torch.zeros(2, 0, dtype=torch.int64, device="cpu")  # all pixels, and the wrong ones

    def add(self, uncertainty: Tensor, of_wrong: Tensor) -> None:
        """Count pixels by their float32 (N,) uncertainty. `of_wrong` (M,) repeats the values of the wrong ones."""
        if len(uncertainty) == 0:
            return
        extremes = torch.stack(uncertainty.aminmax())
        if extremes.isnan().any():
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")
        low, high = _keys(extremes).tolist()
        self._counts = self._counts.to(uncertainty.device)
        self._extend(low, high)
        for (values,) in pixel_chunks(uncertainty):
            add_at(self._counts[0], self._bins(_keys(values)))
        for (values,) in pixel_chunks(of_wrong):
            add_at(self._counts[1], self._bins(_keys(values)))

    def filled(self) -> tuple[Tensor, Tensor]:
        """Return the bins in use, ascending: their least keys, int64 (N,), and right and wrong pixels, int64 (N, 2)."""
        used = self._counts[0].nonzero()[:, 0]
        pixels, wrong = (counts.index_select(0, used) for counts in self._counts)
        merged = used.clamp(max=(self._knee >> self._shift) - self._first)
        return (merged + self._first) * 2**self._shift + (used - merged), torch.stack([pixels - wrong, wrong], 1)

    def merge(self, span: tuple[int, int], keys: Tensor, counts: Tensor) -> None:
        """Add what `filled` returned for another histogram with that span."""
        self._extend(*span)
        self._put(keys, counts)

    def _extend(self, low: int, high: int) -> None:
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


def auroc(counts: Array) -> Array:
    """Return the AUROC of counts as in `Totals.ranks`. Leading axes are kept."""
    right, wrong = counts[..., 0], counts[..., 1]
    beaten = right.cumsum(-1) - right / 2
    return ratio((wrong * beaten).sum(-1), right.sum(-1) * wrong.sum(-1))


def _aupr(totals: Totals) -> dict[str, Any]:
    wrong, pixels = totals.ranks[::-1, 1], totals.ranks[::-1].sum(1)
    return {"aupr": ratio((wrong * wrong.cumsum() / pixels.cumsum()).sum(), wrong.sum())}


def _aurc(totals: Totals) -> dict[str, Any]:
    """Return the AURC and its curve: the error rate of the most certain 1 %, 2 %, … of the pixels."""
    wrong, pixels = totals.ranks[:, 1], totals.ranks.sum(1)
    wrong_before, before = (np.append(0.0, each.cumsum()) for each in (wrong, pixels))
    # The risk j pixels into a bin is (wrong_before + j·rate) / (before + j), whose sum over j has a closed form.
    harmonic = np.diff(torch.digamma(torch.from_numpy(before + 1)).numpy())
    risks = wrong + (wrong_before[:-1] - wrong / pixels * before[:-1]) * harmonic
    kept = _COVERAGES * before[-1]
    curve = {"coverage": _COVERAGES, "risk": ratio(np.interp(kept, before, wrong_before), kept)}
    return {"aurc": ratio(risks.sum(), before[-1]), "risk_coverage": curve}


SCORES: tuple[Score[Any], ...] = (
    Score("auroc", "higher", entries=lambda totals: {"auroc": auroc(totals.ranks)}, ranked=True),
    Score("aupr", "higher", entries=_aupr, ranked=True),
    Score("aurc", "lower", entries=_aurc, ranked=True),
)
