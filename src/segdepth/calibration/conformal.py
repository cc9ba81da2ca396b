"""Conformal risk control with the image as the unit, since the pixels of an image are far from independent."""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.core.calibration import CalibrationTargets, ConformalThreshold
from segdepth.core.devices import derive_seed

log = logging.getLogger(__name__)

# Scores are rounded up to these, by under 0.5 %, so a threshold errs on the safe side.
EDGES = torch.logspace(-5, 5, 5001, dtype=torch.float32)
ROUNDING = 1e-9  # in floating point, 1 − 0.9 is less than 0.1
MAX_SAMPLED_PIXELS = 2**22  # of all frames together, so that memory does not grow with their number or size


def frames_needed(rate: float) -> int:
    """Return the least n with 1 / (n + 1) ≤ rate. With fewer frames, no threshold can guarantee that error rate."""
    return max(1, math.ceil(1 / rate - ROUNDING) - 1)


def frames_needed_for(targets: CalibrationTargets) -> list[int]:
    """Return the least number of frames for each of the targets."""
    rates = 1 - targets.level, targets.class_risk, targets.depth_risk, targets.false_alarms
    return [frames_needed(rate) for rate in rates]


def histogram(scores: Tensor) -> NDArray[np.int64]:
    """Count the float32 scores (N,) that round up to each of `EDGES` and, last, those that are higher or NaN."""
    return torch.bincount(torch.bucketize(scores, EDGES), minlength=len(EDGES) + 1).numpy()


def sample_pixels(valid: Tensor, id: str, count: int) -> tuple[Tensor, float]:
    """Draw at most `count` of a frame's `valid` pixels. Return their flat indices, and how many each stands for."""
    pixels = valid.flatten().nonzero()[:, 0]
    if len(pixels) <= count:
        return pixels, 1.0
    chosen = np.random.default_rng(derive_seed(id)).choice(len(pixels), count, replace=False, shuffle=False)
    return pixels[np.sort(chosen)], len(pixels) / count


class MiscoverageCurve:
    """For every threshold, the sum over images of the share of pixels whose score is above it."""

    def __init__(self, scores: Iterable[Tensor] = ()) -> None:
        """`scores` has the float32 nonconformity scores (N,) of each image."""
        self.frames = 0
        self.total = np.zeros(len(EDGES))
        for each in scores:
            self.add(histogram(each))

    def add(self, counts: NDArray[np.int64]) -> None:
        """Add one image's `histogram`. An image without pixels does not count."""
        if pixels := counts.sum():
            self.frames += 1
            self.total += (pixels - counts.cumsum()[:-1]) / pixels

    def threshold(self, level: float) -> float | None:
        """Return the least threshold with (n·R + 1) / (n + 1) ≤ 1 − level, for the mean miscoverage R, or None."""
        enough = np.flatnonzero(self.total + 1 <= (1 - level) * (self.frames + 1) + ROUNDING)
        return float(EDGES[enough[0]]) if len(enough) else None


def conformal_threshold(curves: Sequence[MiscoverageCurve], level: float, name: str) -> ConformalThreshold | None:
    """Return the least threshold that covers `level` of the pixels on every curve, or None after a warning."""
    frames, needed = min(curve.frames for curve in curves), frames_needed(1 - level)
    found = [threshold for curve in curves if (threshold := curve.threshold(level)) is not None]
    if len(found) == len(curves):
        return ConformalThreshold(level=level, frames=frames, reach=max(found))
    if frames < needed:
        log.warning(
            f"Too few frames for {name}: the level {level:g} needs at least {needed} with a truth, and there are "
            f"{frames}. The model gives none. Calibrate on more frames, or lower the level."
        )
    else:
        log.warning(f"No {name} reach the level {level:g}, so the model gives none. Lower the level.")
    return None


def frame_threshold(scores: Tensor, rate: float) -> float:
    """Return the conformal quantile of per-frame scores: a new frame exceeds it with a chance of at most `rate`."""
    rank = math.ceil((1 - rate) * (len(scores) + 1) - ROUNDING)
    return float(scores.sort().values[max(rank, 1) - 1])
