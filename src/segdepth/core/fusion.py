"""From a stream of samples to one prediction."""

from collections.abc import Container, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample
from segdepth.core.totals import EnsembleAccumulator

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
