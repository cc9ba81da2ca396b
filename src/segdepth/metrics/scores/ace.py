"""Nixon's adaptive calibration error, from a histogram of each class's probability."""

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.pixels import add_at
from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Counted, Counts, Score

_RANGES = 15
# The odds p / (1 − p) are binned by their leading bits, which resolves the crowds near 0 and near 1 alike.
_LEAST_ODDS, _OCTAVES = 2.0**-40, 64
_LEAST_BITS = int(np.float32(_LEAST_ODDS).view(np.int32))
_MANTISSA = 23


def _count(pixels: ClassPixels, counts: Counts) -> None:
    """For each class and bin: all pixels, and those whose label is that class."""
    # The bins' width adds an error that falls as 1 / classes, so many classes need fewer.
    bins = _OCTAVES << min(10, 14 - (pixels.classes - 1).bit_length())
    every, labelled = counts.table("odds", (2, pixels.classes, bins), torch.int64)
    for band in pixels.bands():
        cells = _odds_bin(pixels.probs[:, band], bins).long()
        every.scatter_add_(1, cells, pixels.weights[band].expand_as(cells))
    add_at(labelled, _odds_bin(pixels.of_label, bins).add_(pixels.labels, alpha=bins), pixels.weights)


def _odds_bin(probs: Tensor, bins: int) -> Tensor:
    """int32, the bin of each float32 probability."""
    rest = (1 - probs).clamp_(min=2.0**-24)
    bits = torch.div(probs, rest, out=rest).view(torch.int32)
    greatest = _LEAST_BITS + (_OCTAVES << _MANTISSA) - 1
    return bits.clamp_(_LEAST_BITS, greatest).sub_(_LEAST_BITS).bitwise_right_shift_(_dropped_bits(bins))


def _dropped_bits(bins: int) -> int:
    return _MANTISSA - (bins // _OCTAVES - 1).bit_length()


def _ace(counted: Counted) -> Array:
    pixels, labelled = counted.tally.array("odds")
    classes, bins = pixels.shape
    middles = ((2 * np.arange(bins) + 1) << (_dropped_bits(bins) - 1)) + _LEAST_BITS
    odds = middles.astype(np.int32).view(np.float32).astype(np.float64)
    probs = odds / (1 + odds)
    edges = np.round(np.arange(_RANGES + 1) * counted.pixels / _RANGES)
    gap = 0.0
    for of_class, hits in zip(pixels, labelled, strict=True):
        # A bin that straddles two ranges is shared in proportion.
        below = np.interp(edges, np.append(0, of_class.cumsum()), np.append(0, (hits - of_class * probs).cumsum()))
        gap += np.abs(np.diff(below)).sum()
    return ratio(gap, classes * counted.pixels)


ACE = Score("ace", "lower", _count, entries=lambda counted: {"ace": _ace(counted)})
