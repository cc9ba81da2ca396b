"""The scores of class probabilities: accuracy, proper scores and calibration errors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.pixels import add_at, sum_at
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import ClassPixels, Counted, Counts, Formula, Score, per_pixel


def _finish(counts: Counts) -> None:
    """Leaves (2, C): the intersection and the union."""
    _, right, wrong = counts.row["outcomes"].sum(1).T
    counts.add("overlap", torch.stack([right, right + wrong + counts.row["missed"]]))


def _miou(rows: Rows, pool: Pool) -> Array:
    shared, either = pool.total(rows["overlap"]).swapaxes(0, 1)
    return ratio(np.nansum(ratio(shared, either), -1), (either > 0).sum(-1))


def _per_class(counted: Counted) -> dict[str, Any]:
    return {"per_class": {"iou": ratio(*counted.rows["overlap"].sum(0, dtype=np.int64))}}


MIOU: Score[ClassPixels] = Score("miou", "higher", None, _finish, Formula("overlap", _miou), _per_class)
PIXEL_ACCURACY: Score[ClassPixels] = Score("pixel_accuracy", "higher", formula=per_pixel("right"))


_LEAST_PROBABILITY = 1e-12


def _count_brier(pixels: ClassPixels, counts: Counts) -> None:
    squares = pixels.over_classes(lambda probs: (probs * probs).sum(0)).double()
    counts.add("brier", pixels.total(squares.sub_(pixels.of_label.double(), alpha=2).add_(1).clamp_(min=0)))


def _count_nll(pixels: ClassPixels, counts: Counts) -> None:
    counts.add("nll", pixels.total(pixels.of_label.double().clamp_(min=_LEAST_PROBABILITY).log_().neg_()))


BRIER = Score("brier", "lower", _count_brier, formula=per_pixel("brier"))
NLL = Score("nll", "lower", _count_nll, formula=per_pixel("nll"))


def _count(pixels: ClassPixels, counts: Counts) -> None:
    sums = counts.column("confidence", (pixels.classes, pixels.bins, 3), torch.float64)
    sum_at(sums, pixels.outcome, pixels.exact_confidence)


def _finish_ece(counts: Counts) -> None:
    """Leaves (3, bins) as `_ece` takes it. Only the table keeps the predicted classes apart."""
    outcomes, confidence = counts.row["outcomes"][..., 1:].double(), counts.row.pop("confidence")[..., 1:]
    by_class = torch.stack([outcomes.sum(2), outcomes[..., 0], confidence.sum(2)], 1)
    counts.table("reliability", by_class.shape, torch.float64).add_(by_class)
    counts.add("reliability", by_class.sum(0))


def _ece(table: Array) -> Array:
    """From float64 (..., 3, bins): the pixels, the right ones and the summed confidence of each bin."""
    return ratio(np.abs(table[..., 1, :] - table[..., 2, :]).sum(-1), table[..., 0, :].sum(-1))


def _curves(counted: Counted) -> dict[str, Any]:
    pixels, right, confidence = counted.rows["reliability"].sum(0)
    reliability = {
        "edges": np.arange(len(pixels) + 1) / len(pixels),
        "pixels": pixels.astype(np.int64),
        "accuracy": ratio(right, pixels),
        "confidence": ratio(confidence, pixels),
    }
    return {"reliability": reliability, "per_class": {"ece": _ece(counted.tally.array("reliability"))}}


_FORMULA = Formula("reliability", lambda rows, pool: _ece(pool.total(rows["reliability"])))
ECE = Score("ece", "lower", _count, _finish_ece, _FORMULA, _curves)


_BINS = 2**13


def _count_smece(pixels: ClassPixels, counts: Counts) -> None:
    """Sums confidence minus correctness in equal bins of confidence."""
    right = (pixels.valid ^ pixels.wrong).view(torch.uint8).double()
    residuals = (pixels.exact_confidence * pixels.exact_weights).sub_(right)
    add_at(counts.table("residuals", (_BINS,), torch.float64), pixels.confidence_bin(_BINS), residuals)


def _smece(counted: Counted) -> float:
    if counted.pixels == 0:
        return np.nan
    # Beside its mirror image the signal has period 2, and a circular convolution applies the reflected kernel.
    residuals = counted.tally.array("residuals")
    spectrum = np.fft.rfft(np.concatenate([residuals, residuals[::-1]]) / counted.pixels)
    frequencies = np.pi * np.arange(len(spectrum))

    def error(width: float) -> float:
        return float(np.abs(np.fft.irfft(spectrum * np.exp(-0.5 * (frequencies * width) ** 2))).sum() / 2)

    low, high = 0.0, 1.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle) > middle else (low, middle)
    return error(high)


SMECE = Score("smece", "lower", _count_smece, entries=lambda counted: {"smece": _smece(counted)})


_RANGES = 15
# The odds p / (1 − p) are binned by their leading bits, which resolves the crowds near 0 and near 1 alike.
_LEAST_ODDS, _OCTAVES = 2.0**-40, 64
_LEAST_BITS = int(np.float32(_LEAST_ODDS).view(np.int32))
_MANTISSA = 23


def _count_ace(pixels: ClassPixels, counts: Counts) -> None:
    """For each class and bin: all pixels, and those whose label is that class."""
    # The bins' width adds an error that falls as 1 / classes, so many classes need fewer.
    bins = _OCTAVES << min(10, 14 - (pixels.classes - 1).bit_length())
    every, labelled = counts.table("odds", (2, pixels.classes, bins), torch.int64)
    for band in pixels.row_chunks():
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


ACE = Score("ace", "lower", _count_ace, entries=lambda counted: {"ace": _ace(counted)})
