"""Fusion of a stream of samples into one prediction, in memory that does not grow with their number."""

from collections.abc import Container, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from segdepth.core.calibration import LEAST_DEPTH, Calibration
from segdepth.core.cpu_fusion import ChunkedClassAccumulator
from segdepth.core.devices import is_tracing
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.core.sample import TINY, Sample, softmax_with_entropy

MAX_DENSE_VALUES = 2**27  # classes × pixels


def fuse(
    samples: Iterable[Sample],
    size: tuple[int, int],
    calibration: Calibration | None = None,
    max_dense_values: int = MAX_DENSE_VALUES,
) -> Prediction:
    """Upsample, activate and average samples into a batched prediction at `size`.

    Args:
        calibration: Its temperature and scales are applied to the averages.
        max_dense_values: Above this many classes × pixels, the full-size probabilities are not stored. The samples
            are kept at their own resolution instead, and the probabilities are computed again when they are needed.
    """
    stream, calibration = iter(samples), calibration or Calibration()
    first = next(stream)
    scores = first.class_scores
    if scores is not None and not is_tracing() and scores.shape[1] * size[0] * size[1] > max_dense_values:
        return _fuse_large([first, *stream], size, calibration, max_dense_values // 4)
    return _fuse_rows(chain([first], stream), size, None, calibration)


def fuse_growing(samples: Iterable[Sample], size: tuple[int, int], counts: Container[int]) -> Iterator[Prediction]:
    """Yield the fusion of the first n samples for each n in `counts`, from one pass over them."""
    accumulator = EnsembleAccumulator(size)
    for count, sample in enumerate(samples, 1):
        accumulator.add(sample)
        if count in counts:
            yield deepcopy(accumulator).finish(Calibration())


class EnsembleAccumulator:
    """Running sums over samples, for an image of `size` or only for some `rows` of it."""

    def __init__(self, size: tuple[int, int], rows: slice | None = None) -> None:
        self.size, self.rows = size, rows
        self.classes: ClassAccumulator | ChunkedClassAccumulator | None = None
        self.depth = DepthAccumulator()

    def add(self, sample: Sample) -> None:
        """Add a sample, or a stack of them. A stack is split so that its full-size maps have a bounded size."""
        most = 1
        if sample.count > 1:
            values = sum(maps.shape[:-2].numel() for maps in sample.maps.values()) // sample.count
            most = max(1, MAX_DENSE_VALUES // (values * self.size[0] * self.size[1]))
        for part in sample.split(most):
            self._add(part)

    def _add(self, sample: Sample) -> None:
        if (scores := sample.class_scores) is not None:
            if self.classes is None and scores.is_cpu and not is_tracing():
                self.classes = ChunkedClassAccumulator(sample, self.size, self.rows or slice(0, self.size[0]))
            self.classes = self.classes or ClassAccumulator(self.size, self.rows)
            self.classes.add(sample)
        if sample.depth is not None:
            self.depth.add(*sample.depth_at(self.size, self.rows), sample.count)

    def finish(self, calibration: Calibration) -> Prediction:
        """Return the fused prediction. The accumulator is modified in place."""
        maps: dict[str, Any] = self.depth.finish(calibration) if self.depth.count else {}
        if self.classes:
            probs, maps["labels"], maps["entropy"], maps["entropy_epistemic"] = self.classes.finish(
                calibration.temperature
            )
            maps["_probs"] = probs.detach
        return Prediction(**maps)


class ClassAccumulator:
    """Sums of the samples' probabilities and entropies.

    The classes are on the last axis, along which the runtimes of an exported file reduce fastest.
    """

    def __init__(self, size: tuple[int, int], rows: slice | None = None) -> None:
        self.size, self.rows, self.count = size, rows, 0

    def add(self, sample: Sample) -> None:
        probs, nats = (_sum_stack(maps, sample.count) for maps in sample.classes_at(self.size, self.rows))
        self.probs: Tensor = self.probs + probs if self.count else probs
        self.entropy: Tensor = self.entropy + nats if self.count else nats
        self.count += sample.count

    def finish(self, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the mean probabilities (B, C, H, W), then the labels, the entropy and its epistemic part (B, H, W).

        The temperature acts on the mean probabilities, and the epistemic part keeps its share of the entropy.
        """
        probs, total, epistemic = self.probs, self.entropy, torch.zeros_like(self.entropy)
        if self.count > 1:
            probs = probs * (1 / self.count)
        if self.count > 1 or temperature != 1:
            logits = probs.clamp(min=TINY).log()
        if self.count > 1:
            total = -(probs * logits).sum(-1)
            epistemic = (total - self.entropy / self.count).clamp(min=0)
        if temperature != 1:
            share = (epistemic / total.clamp(min=TINY)).clamp(max=1)
            probs, total = softmax_with_entropy(logits * (1 / temperature))
            epistemic = share * total
        return probs.movedim(-1, 1), probs.argmax(-1), total, epistemic


class DepthAccumulator:
    """Welford's running mean and variance. A plain sum of squares would lose millimetres at 80 m in float32."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, depth: Tensor, variance: Tensor | None, count: int = 1) -> None:
        """Add the depth in metres and variance in square metres of `count` samples, each float32 (count · B, H, W)."""
        earlier, squares = self.count, None
        self.count += count
        if count > 1:
            stack = depth.unflatten(0, (count, -1))
            depth = stack[0] + (stack - stack[0]).mean(0)  # exact if the samples are equal
            squares = (stack - depth).square().sum(0)
            variance = None if variance is None else _sum_stack(variance, count)
        if not earlier:
            self.mean, self.variance = depth, variance
            self.squares = torch.zeros_like(depth) if squares is None else squares
            return
        step = depth - self.mean
        self.mean = self.mean.add(step, alpha=count / self.count)
        self.squares = self.squares.addcmul(step, step, value=earlier * count / self.count)
        if squares is not None:
            self.squares = self.squares + squares
        if variance is not None:
            self.variance = variance if self.variance is None else self.variance + variance

    def finish(self, calibration: Calibration) -> dict[str, Tensor]:
        """Return the depth maps of a `Prediction` by name. One sample without a variance or floor gives only depth."""
        depth = self.mean if calibration.depth_scale == 1 else self.mean * calibration.depth_scale
        if self.count == 1 and self.variance is None and not calibration.variance_floor:
            return {"depth": depth}
        scale = calibration.variance_scale * calibration.depth_scale**2 / self.count
        epistemic = self.squares * scale
        total = epistemic if self.variance is None else self.variance * scale + epistemic
        if calibration.variance_floor:
            total = total + calibration.variance_floor * depth.clamp(min=LEAST_DEPTH).square()
        return {"depth": depth, "depth_var": total, "depth_var_epistemic": epistemic}


def _sum_stack(maps: Tensor, count: int) -> Tensor:
    return maps if count == 1 else maps.unflatten(0, (count, -1)).sum(0)


def _fuse_rows(
    samples: Iterable[Sample], size: tuple[int, int], rows: slice | None, calibration: Calibration
) -> Prediction:
    accumulator = EnsembleAccumulator(size, rows)
    for sample in samples:
        accumulator.add(sample)
    return accumulator.finish(calibration)


def _fuse_large(samples: list[Sample], size: tuple[int, int], calibration: Calibration, values: int) -> Prediction:
    """Fuse in chunks of about `values` classes × pixels, and keep only the maps that have no class axis."""
    scores = samples[0].class_scores
    assert scores is not None
    batch, classes = len(scores) // samples[0].count, scores.shape[1]
    step = max(1, values // (classes * size[1]))
    chunks = [slice(start, min(start + step, size[0])) for start in range(0, size[0], step)]
    maps: dict[str, Any] = {}
    for rows in chunks:
        for name, chunk in vars(_fuse_rows(samples, size, rows, calibration)).items():
            if isinstance(chunk, Tensor):
                if name not in maps:
                    maps[name] = chunk.new_empty(batch, *size)
                maps[name][:, rows] = chunk

    def prob_chunks() -> Iterator[Tensor]:
        for rows in chunks:
            yield from _fuse_rows(samples, size, rows, calibration).prob_chunks()

    def probs() -> Tensor:
        check_probabilities(classes, *size, "this image")
        full = torch.empty(batch, classes, *size, dtype=torch.float32, device=scores.device)
        for rows, chunk in zip(chunks, prob_chunks(), strict=True):
            full[:, :, rows] = chunk
        return full

    return Prediction(**maps, _probs=probs, _chunks=prob_chunks)
