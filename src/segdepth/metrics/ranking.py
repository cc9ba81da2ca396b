"""AUROC, AUPR and AURC: how well an uncertainty ranks the errors of either task. What is undefined is NaN."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.metrics.order import Selection
from segdepth.metrics.pixels import add_at, constant, on_host, pixel_chunks
from segdepth.metrics.rows import Array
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
        # These stay on the device, so that the bins follow the data without a word to the host.
        self._span = torch.tensor([2**31 - 1, 1 - 2**31], device="cpu")  # the least and the greatest key
        self._layout = torch.zeros(3, dtype=torch.int64, device="cpu")  # shift, first bin and knee
        self._counts = torch.zeros(2, 0, dtype=torch.int64, device="cpu")  # all pixels, and the wrong ones

    @property
    def span(self) -> tuple[int, int] | None:
        """The least and the greatest key, if any pixel was counted."""
        low, high = self._span.tolist()
        return (low, high) if low <= high else None

    def add(self, valid: Selection, wrong: Selection) -> None:
        """Count the valid pixels of a batch by their float32 uncertainty. `wrong` repeats the wrong ones."""
        if on_host(valid.values.device) and not valid.extremes[0, 0] <= valid.extremes[0, 1]:
            return  # there is no pixel, or a NaN, which the caller refuses
        device, keys = valid.values.device, _keys(valid.extremes)
        self._span, self._layout, self._counts = (each.to(device) for each in (self._span, self._layout, self._counts))
        self._extend(keys[:, 0].amin(), keys[:, 1].amax())
        for counts, selection in zip(self._counts, (valid, wrong), strict=True):
            maps = [selection.values] if selection.mask is None else [selection.values, selection.mask]
            for values, *mask in pixel_chunks(*maps):
                add_at(counts, self._bins(_keys(values)), *mask)

    def filled(self) -> tuple[Tensor, Tensor]:
        """Return the bins in use, ascending: their least keys, int64 (N,), and right and wrong pixels, int64 (N, 2)."""
        return self._content(self._counts[0].nonzero()[:, 0])

    def ranks(self) -> Tensor:
        """Return the counts of `filled` as float64."""
        return self._right_and_wrong(self._counts[0].nonzero()[:, 0]).double()

    def merge(self, span: tuple[int, int], keys: Tensor, counts: Tensor) -> None:
        """Add what `filled` returned for another histogram with that span."""
        device = self._counts.device
        self._extend(*constant(span, torch.int64, device))
        self._put(keys.to(device), counts.to(device))

    def _extend(self, low: Tensor, high: Tensor) -> None:
        """Widen the span, and move the counts to the bins that it calls for. Keys from the knee up are not merged."""
        device = self._counts.device
        low, high = self._span[0].minimum(low), self._span[1].maximum(high)
        self._span, shifts = torch.stack([low, high]), torch.arange(32, device=device)
        shift = ((high >> shifts) - (low >> shifts) >= _MAX_BINS).sum()
        knee = (high - _EXACT_KEYS) // _WIDEST_BIN * _WIDEST_BIN
        first = low.minimum(knee) >> shift
        layout = torch.stack([shift, first, knee])
        if not on_host(device):
            earlier, merged_bins = self._content(torch.arange(self._counts.shape[1], device=device)), _MAX_BINS
        elif self._counts.numel() == 0 or not layout.equal(self._layout):
            earlier, merged_bins = self.filled(), int((knee >> shift) - first)
        else:
            return
        self._layout, self._counts = layout, self._counts.new_zeros(2, merged_bins + _EXACT_KEYS + _WIDEST_BIN)
        self._put(*earlier)

    def _content(self, bins: Tensor) -> tuple[Tensor, Tensor]:
        shift, first, knee = self._layout
        merged = bins.minimum((knee >> shift) - first)
        return (merged + first) * (1 << shift) + (bins - merged), self._right_and_wrong(bins)

    def _right_and_wrong(self, bins: Tensor) -> Tensor:
        pixels, wrong = (counts.index_select(0, bins) for counts in self._counts)
        return torch.stack([pixels - wrong, wrong]).T

    def _put(self, keys: Tensor, counts: Tensor) -> None:
        bins, (right, wrong) = self._bins(keys), counts.T
        add_at(self._counts[0], bins, right + wrong)
        add_at(self._counts[1], bins, wrong)

    def _bins(self, keys: Tensor) -> Tensor:
        shift, first, knee = self._layout
        merged = keys.minimum(knee)
        bins = (keys - merged).add_(merged >> shift).sub_(first)
        # In fixed shapes, keys outside the span come too. They weigh nothing, so any bin will do.
        return bins if on_host(keys.device) else bins.remainder_(self._counts.shape[1])


def auroc(counts: Tensor) -> Array:
    """Return the AUROC of counts as in `Totals.ranks`. Leading axes are kept."""
    right, wrong = counts.unbind(-1)
    beaten = right.cumsum(-1).sub_(right, alpha=0.5)
    return (beaten.mul_(wrong).sum(-1) / (right.sum(-1) * wrong.sum(-1))).cpu().numpy()


def _aupr(totals: Totals) -> dict[str, Any]:
    right, wrong = (counts.flip(0) for counts in totals.ranks.unbind(1))
    precision = wrong.cumsum(0).div_(right.add_(wrong).cumsum_(0))
    return {"aupr": float(precision @ wrong / wrong.sum())}


def _aurc(totals: Totals) -> dict[str, Any]:
    """Return the AURC and its curve: the error rate of the most certain 1 %, 2 %, … of the pixels."""
    right, wrong = totals.ranks.unbind(1)
    pixels = right + wrong
    if len(pixels) == 0:
        return {"aurc": np.nan, "risk_coverage": {"coverage": _COVERAGES, "risk": _COVERAGES * np.nan}}
    rate, before = wrong / pixels, F.pad(pixels.cumsum(0), (1, 0))
    # The risk j pixels into a bin is rate + excess / (before + j), whose sum over j has a closed form.
    excess = wrong.cumsum(0).addcmul_(rate, before[1:], value=-1)
    total = wrong.sum() + excess @ (before + 1).digamma_().diff()
    kept = torch.from_numpy(_COVERAGES).to(before.device) * before[-1]
    bins = torch.searchsorted(before[1:], kept)
    risk = (rate[bins] + excess[bins] / kept).clamp_(0, 1).cpu().numpy()
    return {"aurc": float(total / before[-1]), "risk_coverage": {"coverage": _COVERAGES, "risk": risk}}


SCORES: tuple[Score[Any], ...] = (
    Score("auroc", "higher", entries=lambda totals: {"auroc": auroc(totals.ranks)}, ranked=True),
    Score("aupr", "higher", entries=_aupr, ranked=True),
    Score("aurc", "lower", entries=_aurc, ranked=True),
)
