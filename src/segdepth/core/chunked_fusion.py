"""Fusion in chunks of rows, which is faster on a CPU and bounds memory."""

import math
from collections.abc import Container, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.devices import empty_float, row_chunks
from segdepth.core.fusion import TINY, Sample, entropy, top_class
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.core.transforms import RowChunk

_LARGER_BANDS = 2  # the work on a band is many small operations, whose calls would add up
_LEAST_BITS = -100  # keeps the products clear of slow subnormal numbers


class EnsembleAccumulator:
    """For `rows` of an image of `size`. Their memory does not depend on how many samples are added."""

    def __init__(self, size: tuple[int, int], rows: slice) -> None:
        self.classes, self.depth = _ClassAccumulator(size, rows), _DepthAccumulator(size, rows)

    def add(self, sample: Sample) -> None:
        if sample.class_scores is not None:
            self.classes.add(sample)
        if sample.depth is not None:
            self.depth.add(sample)

    def finish(self, calibration: Calibration) -> Prediction:
        """Uses the totals up."""
        classes, depth = self.classes.finish(calibration.temperature), self.depth.finish(calibration.variance_scale)
        return Prediction(**classes, **depth)


class _ClassAccumulator:
    """Sums of probabilities and of entropies over some rows of the image."""

    def __init__(self, size: tuple[int, int], rows: slice) -> None:
        self.size, self.rows, self.count = size, rows, 0

    def add(self, sample: Sample) -> None:
        if self.count == 0:
            scores = sample.class_scores
            assert scores is not None
            batch, classes = scores.shape[:2]
            height, width = self.rows.stop - self.rows.start, self.size[1]
            self.probs = empty_float((batch, classes, height, width), scores.device).zero_()
            self.entropy = self.probs.new_zeros(batch, height, width)
            self.bands = list(row_chunks(height, batch * classes * width // _LARGER_BANDS, scores.device))
        self.count += 1
        for band in self.bands:
            rows = slice(self.rows.start + band.start, self.rows.start + band.stop)
            if sample.logits is None:
                probs = sample.probs_at(self.size, rows)
                self.probs[:, :, band] += probs
                self.entropy[:, band] += entropy(probs)
            else:
                weights, factor, nats = _softmax(self._bits(sample.logits, rows))
                self.probs[:, :, band].addcmul_(weights, factor)
                self.entropy[:, band] += nats

    def _bits(self, logits: Tensor, rows: slice) -> Tensor:
        """Some rows of the upsampled logits in base 2, each pixel's moved to lie between `_LEAST_BITS` and 0."""
        band = RowChunk(logits.shape[2], self.size, rows)
        part = logits[:, :, band.source].float().contiguous()
        part = (part - part.amax(1, keepdim=True)).mul_(1 / math.log(2)).clamp_(min=-1e30)  # or 0 × −∞ is NaN
        bits = band.resize(part)
        if part.is_cpu and part.amin() >= _LEAST_BITS:  # interpolation stays within its sources' range
            return bits
        return _lowered(bits)

    def finish(self, temperature: float) -> dict[str, Any]:
        if self.count == 0:
            return {}
        total = self.entropy.div_(self.count)
        epistemic = torch.zeros_like(total)
        labels = torch.empty_like(total, dtype=torch.int64)
        for band in self.bands:
            probs = self.probs[:, :, band]
            if self.count > 1:
                fused = entropy(probs.div_(self.count))
                epistemic[:, band] = (fused - total[:, band]).clamp_(min=0)
                total[:, band] = fused
            if temperature != 1:
                share = epistemic[:, band] / total[:, band].clamp(min=TINY)
                weights, factor, total[:, band] = _softmax(_lowered(probs.clamp(min=TINY).log2_().div_(temperature)))
                torch.mul(weights, factor, out=probs)
                epistemic[:, band] = share.clamp_(max=1) * total[:, band]
            labels[:, band] = top_class(probs)[1]
        return {"labels": labels, "entropy": total, "entropy_epistemic": epistemic, "_probs": self.probs.detach}


def _lowered(bits: Tensor) -> Tensor:
    return bits.sub_(bits.amax(1, keepdim=True)).clamp_(min=_LEAST_BITS)


def _softmax(bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Uses up logits in base 2, (B, C, H, W) from `_LEAST_BITS` to 0, at one exponential and no logarithm each.

    Gives weights (B, C, H, W), the factor (B, 1, H, W) that makes them probabilities, and their entropy (B, H, W).
    """
    weights = bits.exp2()
    total = weights.sum(1, keepdim=True)
    spread = total.log2() - bits.mul_(weights).sum(1, keepdim=True) / total
    return weights, total.reciprocal(), spread[:, 0].clamp_(min=0).mul_(math.log(2))


class _DepthAccumulator:
    """Welford's running mean and spread: a sum of squares would lose millimetres at 80 m in float32."""

    def __init__(self, size: tuple[int, int], rows: slice) -> None:
        self.size, self.rows, self.count = size, rows, 0

    def add(self, sample: Sample) -> None:
        depth, variance = sample.depth_at(self.size, self.rows)
        if self.count == 0:
            self.mean, self.spread, self.variance = (torch.zeros_like(depth) for _ in range(3))
            self.has_variance = variance is not None
        self.count += 1
        step = depth - self.mean
        self.mean.add_(step, alpha=1 / self.count)
        self.spread.addcmul_(step, step, value=(self.count - 1) / self.count)
        if variance is not None:
            self.variance += variance

    def finish(self, scale: float) -> dict[str, Any]:
        if self.count == 0:
            return {}
        if self.count == 1 and not self.has_variance:
            return {"depth": self.mean}
        epistemic = self.spread.mul_(scale / self.count)
        total = self.variance.mul_(scale / self.count).add_(epistemic)
        return {"depth": self.mean, "depth_var": total, "depth_var_epistemic": epistemic}


# Above this many classes × pixels, the samples at their own resolution are kept rather than one full-size total.
_MAX_RUNNING_TOTAL = 2**27


def fuse(samples: Iterable[Sample], size: tuple[int, int], calibration: Calibration | None = None) -> Prediction:
    """Upsamples, activates and averages samples into a batched prediction at `size`.

    A calibration's temperature acts on the mean probabilities; the epistemic part keeps its share of the entropy.
    """
    stream, calibration = iter(samples), calibration or Calibration()
    first = next(stream)
    scores = first.class_scores
    if scores is not None and scores.shape[1] * size[0] * size[1] > _MAX_RUNNING_TOTAL:
        return _fuse_in_strips([first, *stream], size, calibration)
    return _fuse_rows(chain([first], stream), size, slice(0, size[0]), calibration)


def fuse_growing(samples: Iterable[Sample], size: tuple[int, int], counts: Container[int]) -> Iterator[Prediction]:
    """What `fuse` gives for the first n samples, for each n in `counts`, from one pass over them."""
    totals = EnsembleAccumulator(size, slice(0, size[0]))
    for count, sample in enumerate(samples, 1):
        totals.add(sample)
        if count in counts:
            yield deepcopy(totals).finish(Calibration())


def _fuse_rows(samples: Iterable[Sample], size: tuple[int, int], rows: slice, calibration: Calibration) -> Prediction:
    totals = EnsembleAccumulator(size, rows)
    for sample in samples:
        totals.add(sample)
    return totals.finish(calibration)


def _fuse_in_strips(samples: list[Sample], size: tuple[int, int], calibration: Calibration) -> Prediction:
    scores = samples[0].class_scores
    assert scores is not None
    batch, classes = scores.shape[:2]
    step = max(1, _MAX_RUNNING_TOTAL // (4 * classes * size[1]))
    strips = [slice(start, min(start + step, size[0])) for start in range(0, size[0], step)]

    maps: dict[str, Any] = {}
    for rows in strips:
        for name, strip in vars(_fuse_rows(samples, size, rows, calibration)).items():
            if isinstance(strip, Tensor):
                if name not in maps:
                    maps[name] = strip.new_empty(batch, *size)
                maps[name][:, rows] = strip

    def prob_chunks() -> Iterator[Tensor]:
        for rows in strips:
            yield from _fuse_rows(samples, size, rows, calibration).prob_chunks()

    def probs() -> Tensor:
        check_probabilities(classes, *size, "this image")
        full = torch.empty(batch, classes, *size, dtype=torch.float32, device=scores.device)
        for rows, strip in zip(strips, prob_chunks(), strict=True):
            full[:, :, rows] = strip
        return full

    return Prediction(**maps, _probs=probs, _chunks=prob_chunks)
