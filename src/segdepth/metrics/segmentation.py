"""The scores of class probabilities: accuracy, proper scores and calibration errors."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.prediction import Prediction
from segdepth.core.sample import TINY, top_class
from segdepth.metrics import ranking
from segdepth.metrics.order import select
from segdepth.metrics.pixels import (
    VALUES_PER_PIXEL,
    BackgroundWorker,
    add_at,
    chunks,
    class_chunks,
    compare,
    count_by_class,
    dot,
    log_,
    on_host,
    sum_at,
    sum_in_float64,
)
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counts, Formula, PixelErrors, Score, Totals, count_scores, finish_scores, per_pixel
from segdepth.metrics.validation import check_class_count

_LEAST_PROBABILITY = 1e-12
_SMECE_BINS = 2**13
_ACE_RANGES = 15
# ACE bins the odds p / (1 − p) by their leading bits, which resolves probabilities near 0 and near 1 alike.
_LEAST_ODDS_BITS = int(np.float32(2.0**-40).view(np.int32))
_OCTAVES = 64
_MANTISSA = 23


class ClassPixels:
    """A chunk of each image of a batch. Derived values are computed on first use; modify none in place.

    Void pixels are included, since removing them costs more than counting them with the weight 0.

    Attributes:
        classes: The number of classes, C.
        bins: The number of ECE's bins.
        probs: float32 (B, C, N).
        valid: bool (B, N), the pixels that have a label.
        labels: int32 (B, N), and 0 where void.
        confidence: float32 (B, N), the highest probability.
        predicted: int32 (B, N), the first class that has it.
        wrong: bool (B, N), the valid pixels whose predicted class is not their label.
    """

    def __init__(self, probs: Tensor, labels: Tensor, bins: int) -> None:
        """Take probabilities (B, C, rows, W), and integer labels (B, rows, W) that are negative where void."""
        if on_host(probs.device):  # rows as a batch, which threads share
            confidence, predicted = top_class(probs[0].transpose(0, 1)[:, :, None])
        else:
            confidence, predicted = probs.max(1)
        labels = labels.flatten(1)
        self.confidence, self.predicted = confidence.reshape(labels.shape), predicted.reshape(labels.shape).int()
        self.classes, self.bins, self.probs = probs.shape[1], bins, probs.flatten(2)
        self.valid, self.labels = compare(labels, operator.ge, 0), labels.int().clamp(min=0)
        self.wrong = compare(self.predicted, operator.ne, self.labels) & self.valid

    @cached_property
    def weights(self) -> Tensor:
        """int32 (B, N), 1 where valid and 0 where void."""
        return self.valid.view(torch.uint8).int()

    @cached_property
    def weights64(self) -> Tensor:
        """`weights` as float64."""
        return self.valid.view(torch.uint8).double()

    @cached_property
    def confidence64(self) -> Tensor:
        """`confidence` as float64."""
        return self.confidence.double()

    @cached_property
    def outcome(self) -> Tensor:
        """int32 (B, N), an index into (C, bins, 3): predicted class, confidence bin, and void, right or wrong."""
        group = self.predicted
        if self.bins > 1:
            group = self.confidence_bin(self.bins).add_(self.predicted, alpha=self.bins)
        return (self.valid.view(torch.uint8) + self.wrong.view(torch.uint8)).int().add_(group, alpha=3)

    @cached_property
    def label_prob(self) -> Tensor:
        """float32 (B, N), the probability of the label."""
        return self.probs.gather(1, self.labels.long()[:, None])[:, 0]

    def confidence_bin(self, bins: int) -> Tensor:
        """Return new int32 (B, N) bins. They are equal and include their lower edge; the last also includes 1."""
        return (self.confidence64 * bins).int().clamp_(0, bins - 1)

    def over_classes(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce the probabilities to (B, N), in slices that fit the cache, by a function from (B, C, n) to (B, n)."""
        parts = chunks(self.labels.shape[1], len(self.labels) * self.classes, self.probs.device)
        return torch.cat([reduce(self.probs[..., part]) for part in parts], 1)

    def total(self, values: Tensor) -> Tensor:
        """Return the float64 (B,) sums of finite (B, N) values over the valid pixels."""
        return dot(values.double(), self.weights64)


def count_segmentation(
    prediction: Prediction,
    labels: Tensor,
    counts: Counts,
    *,
    scores: Sequence[Score[ClassPixels]],
    classes: int,
    bins: int,
    measure: str | None,
    worker: BackgroundWorker,
    source: str,
) -> PixelErrors | None:
    """Count a batch in a single pass. Return its errors if an uncertainty `measure` is given.

    `labels` is integer (B, H, W), and negative where void. `source` names the images in messages.
    """
    slow, fast = [each for each in scores if each is ACE], [each for each in scores if each is not ACE]
    given = prediction.class_uncertainty if measure == "own" else prediction.entropy_epistemic
    errors = None
    if measure is not None:
        valid, wrong = (labels.new_empty(labels.shape, dtype=torch.bool) for _ in range(2))
        errors = PixelErrors(labels.new_empty(labels.shape, dtype=torch.float32), valid, wrong)
    for rows, probs in probability_chunks(prediction, classes, labels.device, source):
        pixels = ClassPixels(probs, labels[:, rows], bins if ECE in scores else 1)
        wait = worker.submit(partial(count_scores, slow, pixels, counts))
        # Scores may read these two columns until the image is finished. "missed" has the wrong pixels by their label.
        sum_at(counts.column("outcomes", (classes, pixels.bins, 3), torch.int64), pixels.outcome)
        missed = select(pixels.labels, pixels.wrong)
        sum_at(counts.column("missed", (classes,), torch.int64), missed.values, missed.mask)
        count_scores(fast, pixels, counts)
        if errors is not None:
            part = None if given is None else given[:, rows].flatten(1).to(labels.device)
            errors.uncertainty[:, rows].flatten(1).copy_(_uncertainty(measure, pixels, part))
            errors.valid[:, rows].flatten(1).copy_(pixels.valid)
            errors.wrong[:, rows].flatten(1).copy_(pixels.wrong)
        wait()
    finish_scores(scores, counts)
    # Every row has these, whichever scores are wanted. Comparisons tell from them whether two truths are the same.
    right = counts.row.pop("outcomes")[..., 1].sum(2)
    truth = right + counts.row.pop("missed")
    counts.row |= {"pixels": truth.sum(1), "right": right.sum(1), "truth": truth}
    if errors is None:
        return None
    # However small an entropy is, most of it comes from the small probabilities, and they keep their digits.
    return errors.without_rounding_noise(0 if measure == "own" else 1, 0.5 if measure == "total" else math.inf)


def probability_chunks(
    prediction: Prediction, classes: int, device: torch.device, source: str
) -> Iterator[tuple[slice, Tensor]]:
    """Yield rows of a batch with their float32 (B, C, rows, W) probabilities. Labels without any are made one-hot."""
    if not prediction.has_classes and (labels := prediction.labels) is not None:
        indices = torch.arange(classes, device=device)[:, None, None]
        for rows in class_chunks((len(labels), classes, *labels.shape[1:]), device):
            yield rows, (labels[:, None, rows].to(device) == indices).float()
    top = 0
    for chunk in prediction.prob_chunks():
        check_class_count(tuple(chunk.shape[1:]), classes, source)
        for rows in class_chunks(chunk.shape, device):
            yield slice(top + rows.start, top + rows.stop), chunk[:, :, rows].to(device)
        top += chunk.shape[2]


def _uncertainty(measure: str | None, pixels: ClassPixels, given: Tensor | None) -> Tensor:
    """Return the float32 (B, N) uncertainty. `given` (B, N) is the user's own measure or the epistemic entropy."""
    if measure == "confidence":
        return 1 - pixels.confidence
    if measure == "total":
        return pixels.over_classes(_entropy)
    assert given is not None
    return (pixels.over_classes(_entropy) - given).clamp_(min=0) if measure == "aleatoric" else given


def _entropy(probs: Tensor) -> Tensor:
    # Summed in float32, the same probabilities in another order or place would differ in the last bit and not tie.
    return sum_in_float64(log_(probs.clamp(min=TINY)).mul_(probs)).neg_().float()


def _finish_miou(counts: Counts) -> None:
    """Add the column "overlap" (2, C): the intersection and the union of each class."""
    _, right, wrong = counts.row["outcomes"].sum(2).unbind(2)
    counts.add("overlap", torch.stack([right, right + wrong + counts.row["missed"]], 1))


def _miou(rows: Rows, pool: Pool) -> Array:
    intersection, union = pool.total(rows["overlap"]).swapaxes(0, 1)
    return ratio(np.nansum(ratio(intersection, union), -1), (union > 0).sum(-1))


def _iou_per_class(totals: Totals) -> dict[str, Any]:
    return {"per_class": {"iou": ratio(*totals.rows["overlap"].sum(0, dtype=np.int64))}}


def _count_brier(pixels: ClassPixels, counts: Counts) -> None:
    squares = pixels.over_classes(lambda probs: (probs * probs).sum(1)).double()
    counts.add("brier", pixels.total(squares.sub_(pixels.label_prob.double(), alpha=2).add_(1).clamp_(min=0)))


def _count_nll(pixels: ClassPixels, counts: Counts) -> None:
    counts.add("nll", pixels.total(pixels.label_prob.double().clamp_(min=_LEAST_PROBABILITY).log_().neg_()))


def _count_ece(pixels: ClassPixels, counts: Counts) -> None:
    sums = counts.column("confidence", (pixels.classes, pixels.bins, 3), torch.float64)
    sum_at(sums, pixels.outcome, pixels.confidence64)


def _finish_ece(counts: Counts) -> None:
    """Add the column "reliability" (3, bins), as `_ece` takes it, and a table that has the same by predicted class."""
    outcomes, confidence = counts.row["outcomes"][..., 1:].double(), counts.row.pop("confidence")[..., 1:]
    by_class = torch.stack([outcomes.sum(3), outcomes[..., 0], confidence.sum(3)], 2)
    counts.table("reliability", by_class.shape[1:], torch.float64).add_(by_class.sum(0))
    counts.add("reliability", by_class.sum(1))


def _ece(table: Array) -> Array:
    """Return the ECE from float64 (..., 3, bins): the pixels, the right ones and the summed confidence of each bin."""
    return ratio(np.abs(table[..., 1, :] - table[..., 2, :]).sum(-1), table[..., 0, :].sum(-1))


def _reliability(totals: Totals) -> dict[str, Any]:
    pixels, right, confidence = totals.rows["reliability"].sum(0)
    reliability = {
        "edges": np.arange(len(pixels) + 1) / len(pixels),
        "pixels": pixels.astype(np.int64),
        "accuracy": ratio(right, pixels),
        "confidence": ratio(confidence, pixels),
    }
    return {"reliability": reliability, "per_class": {"ece": _ece(totals.tables["reliability"])}}


def _count_smece(pixels: ClassPixels, counts: Counts) -> None:
    """Sum confidence minus correctness in equal bins of confidence."""
    right = (pixels.valid ^ pixels.wrong).view(torch.uint8).double()
    residuals = (pixels.confidence64 * pixels.weights64).sub_(right)
    add_at(counts.table("residuals", (_SMECE_BINS,), torch.float64), pixels.confidence_bin(_SMECE_BINS), residuals)


def _smece(totals: Totals) -> dict[str, Any]:
    """Find by bisection the kernel width that equals the smoothed calibration error."""
    if totals.pixels == 0:
        return {"smece": np.nan}
    # Beside its mirror image the signal has period 2, and a circular convolution applies the reflected kernel.
    residuals = totals.tables["residuals"]
    spectrum = np.fft.rfft(np.concatenate([residuals, residuals[::-1]]) / totals.pixels)
    frequencies = np.pi * np.arange(len(spectrum))

    def error(width: float) -> float:
        return float(np.abs(np.fft.irfft(spectrum * np.exp(-0.5 * (frequencies * width) ** 2))).sum() / 2)

    low, high = 0.0, 1.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle) > middle else (low, middle)
    return {"smece": error(high)}


def _count_ace(pixels: ClassPixels, counts: Counts) -> None:
    """Count, for each class and bin of its odds, all pixels and those whose label is that class."""
    # The bins' width adds an error that falls as 1 / classes, so many classes need fewer.
    bins = _OCTAVES << min(10, 14 - (pixels.classes - 1).bit_length())
    every, labelled = counts.table("odds", (2, pixels.classes, bins), torch.int64)
    for some in chunks(pixels.classes, VALUES_PER_PIXEL * pixels.labels.numel(), every.device):
        count_by_class(every[some], _odds_bin(pixels.probs[:, some], bins), pixels.weights)
    add_at(labelled, _odds_bin(pixels.label_prob, bins).add_(pixels.labels, alpha=bins), pixels.weights)


def _odds_bin(probs: Tensor, bins: int) -> Tensor:
    """Return the int32 bin of each float32 probability."""
    rest = (1 - probs).clamp_(min=2.0**-24)
    bits = torch.div(probs, rest, out=rest).view(torch.int32)
    greatest = _LEAST_ODDS_BITS + (_OCTAVES << _MANTISSA) - 1
    return bits.clamp_(_LEAST_ODDS_BITS, greatest).sub_(_LEAST_ODDS_BITS).bitwise_right_shift_(_dropped_bits(bins))


def _dropped_bits(bins: int) -> int:
    return _MANTISSA - (bins // _OCTAVES - 1).bit_length()


def _ace(totals: Totals) -> dict[str, Any]:
    pixels, labelled = totals.tables["odds"]
    classes, bins = pixels.shape
    middles = ((2 * np.arange(bins) + 1) << (_dropped_bits(bins) - 1)) + _LEAST_ODDS_BITS
    odds = middles.astype(np.int32).view(np.float32).astype(np.float64)
    probs = odds / (1 + odds)
    edges = np.round(np.arange(_ACE_RANGES + 1) * totals.pixels / _ACE_RANGES)
    gap = 0.0
    for of_class, hits in zip(pixels, labelled, strict=True):
        # A bin that straddles two ranges is shared in proportion.
        below = np.interp(edges, np.append(0, of_class.cumsum()), np.append(0, (hits - of_class * probs).cumsum()))
        gap += np.abs(np.diff(below)).sum()
    return {"ace": ratio(gap, classes * totals.pixels)}


_ECE_FORMULA = Formula("reliability", lambda rows, pool: _ece(pool.total(rows["reliability"])))
ECE = Score("ece", "lower", _count_ece, finish=_finish_ece, formula=_ECE_FORMULA, entries=_reliability)
ACE = Score("ace", "lower", _count_ace, entries=_ace)
# In the order of the report.
SCORES: tuple[Score[ClassPixels], ...] = (
    Score("miou", "higher", finish=_finish_miou, formula=Formula("overlap", _miou), entries=_iou_per_class),
    Score("pixel_accuracy", "higher", formula=per_pixel("right")),
    ECE,
    ACE,
    Score("smece", "lower", _count_smece, entries=_smece),
    Score("brier", "lower", _count_brier, formula=per_pixel("brier")),
    Score("nll", "lower", _count_nll, formula=per_pixel("nll")),
    *ranking.SCORES,
)
