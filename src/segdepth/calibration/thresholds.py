"""The thresholds of conformal prediction and of selective prediction.

The unit is the image, since the pixels of an image are far from independent.
"""

import logging
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.core.calibration import (
    LEAST_DEPTH,
    CalibrationTargets,
    ConformalThreshold,
    TrustThreshold,
    relative_deviation,
)
from segdepth.core.domain import ANY_DEPTH
from segdepth.core.example import VOID, valid_depth
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
from segdepth.metrics.depth import fails_delta1

log = logging.getLogger(__name__)

# Scores are rounded up to these, by under 0.5 %, so a threshold errs on the safe side.
EDGES = torch.logspace(-5, 5, 5001, dtype=torch.float32)
ROUNDING = 1e-9  # in floating point, 1 − 0.9 is less than 0.1
# Below this share, the risk rests on the pixels of too few images, and the mask would be of no use.
LEAST_KEPT = 0.01


def frames_needed(rate: float) -> int:
    """Return the least n with 1 / (n + 1) ≤ rate. With fewer frames, no threshold can guarantee that error rate."""
    return max(1, math.ceil(1 / rate - ROUNDING) - 1)


def frames_needed_for(targets: CalibrationTargets) -> list[int]:
    """Return the least number of frames for each of the targets."""
    rates = 1 - targets.level, targets.class_risk, targets.depth_risk, targets.false_alarms
    return [frames_needed(rate) for rate in rates]


def histogram(scores: Tensor) -> NDArray[np.int64]:
    """Count the float32 scores (N,) that round up to each of `EDGES` and, last, those that are higher or NaN."""
    cells = torch.bucketize(scores, EDGES.to(scores.device))
    return torch.bincount(cells, minlength=len(EDGES) + 1).cpu().numpy()


class MiscoverageCurve:
    """For every threshold, the sum over images of the share of pixels whose score is above it."""

    def __init__(self) -> None:
        self.frames = 0
        self.total = np.zeros(len(EDGES))

    def add(self, counts: NDArray[np.int64]) -> None:
        """Add one image's `histogram`. An image without pixels does not count."""
        if pixels := counts.sum():
            self.frames += 1
            self.total += (pixels - counts.cumsum()[:-1]) / pixels

    def threshold(self, level: float) -> float | None:
        """Return the least threshold with (n·R + 1) / (n + 1) ≤ 1 − level, for the mean miscoverage R, or None."""
        enough = np.flatnonzero(self.total + 1 <= (1 - level) * (self.frames + 1) + ROUNDING)
        return float(EDGES[enough[0]]) if len(enough) else None


def frame_threshold(scores: Tensor, rate: float) -> float:
    """Return the conformal quantile of per-frame scores: a new frame exceeds it with a chance of at most `rate`."""
    rank = math.ceil((1 - rate) * (len(scores) + 1) - ROUNDING)
    return float(scores.sort().values[max(rank, 1) - 1])


class RiskCurve:
    """For every threshold, sums over images of the pixels kept, of the wrong ones among them, and of their products."""

    def __init__(self) -> None:
        self.frames = self.pixels = 0
        self.sums = np.zeros((5, len(EDGES)))

    def add(self, counts: NDArray[np.int64], wrong_counts: NDArray[np.int64]) -> None:
        """Add one image's `histogram` of uncertainties: for all its pixels with a truth, and for the wrong ones."""
        if pixels := int(counts.sum()):
            kept, wrong = (each.cumsum()[:-1].astype(np.float64) for each in (counts, wrong_counts))
            self.frames, self.pixels = self.frames + 1, self.pixels + pixels
            self.sums += kept, wrong, kept * kept, kept * wrong, wrong * wrong

    def bound(self) -> NDArray[np.float64]:
        """Return each threshold's risk plus one standard error over images; inf where too few pixels are kept."""
        kept, wrong, kept_kept, kept_wrong, wrong_wrong = self.sums
        divisor = kept.clip(min=1)
        risk = wrong / divisor
        residuals = (wrong_wrong - 2 * risk * kept_wrong + risk**2 * kept_kept).clip(min=0)
        error = np.sqrt(residuals * self.frames / max(1, self.frames - 1)) / divisor
        return np.where(kept >= LEAST_KEPT * self.pixels, risk + error, np.inf)

    def threshold(self, risk: float) -> tuple[float | None, float]:
        """Return the highest threshold whose `bound` is within `risk`, or None, and the share of pixels it keeps."""
        met = np.flatnonzero(self.bound() <= risk)
        if not len(met):
            return None, 0.0
        # Past the highest uncertainty that was seen nothing is known, so the threshold stops there.
        kept = self.sums[0]
        index = int(np.searchsorted(kept, kept[met[-1]]))
        return float(EDGES[index]), float(kept[index] / self.pixels)


@dataclass
class TaskCurves:
    """The miscoverage and the risk of one task at every threshold, over the frames so far."""

    miscoverage: MiscoverageCurve = field(default_factory=MiscoverageCurve)
    risks: RiskCurve = field(default_factory=RiskCurve)

    def add_classes(self, prediction: Prediction, labels: Tensor) -> None:
        """Add an unbatched prediction and its integer labels (H, W) with `VOID`."""
        assert prediction.labels is not None and prediction.entropy is not None
        labels = labels.to(prediction.labels.device).long()
        scores, top = torch.empty_like(prediction.entropy), 0
        for chunk in prediction.prob_chunks():
            rows = slice(top, top := top + chunk.shape[1])
            # A temperature only scales this, so the sets do not depend on one that was fitted on the same frames.
            scores[rows] = chunk.amax(0).log() - chunk.gather(0, labels[None, rows].clamp(min=0))[0].log()
        self._add(labels != VOID, scores, prediction.entropy, prediction.labels != labels)

    def add_depth(self, prediction: Prediction, truth: Tensor, depth_range: tuple[float, float]) -> None:
        """Add an unbatched prediction and its float32 metres (H, W)."""
        assert prediction.depth is not None and prediction.depth_var is not None
        depth, truth = prediction.depth, truth.to(prediction.depth.device)
        deviation = relative_deviation(depth, prediction.depth_var)
        # Likewise, the scale of the variance only scales this.
        scores = (truth / depth.clamp(min=LEAST_DEPTH)).log_().abs_().div_(deviation)
        self._add(valid_depth(truth, depth_range), scores, deviation, fails_delta1(depth, truth))

    def conformal_threshold(self, level: float, name: str) -> ConformalThreshold | None:
        """Return the threshold that covers `level` of the pixels, or None after a warning about `name`."""
        frames, needed = self.miscoverage.frames, frames_needed(1 - level)
        if (reach := self.miscoverage.threshold(level)) is not None:
            return ConformalThreshold(level=level, frames=frames, reach=reach)
        if frames < needed:
            log.warning(
                f"Too few frames for {name}: the level {level:g} needs at least {needed} with a truth, and there are "
                f"{frames}. The model gives none. Calibrate on more frames, or lower the level."
            )
        else:
            log.warning(f"No {name} reach the level {level:g}, so the model gives none. Lower the level.")
        return None

    def trust_threshold(self, risk: float, name: str) -> TrustThreshold:
        """Return the threshold that meets `risk`, or one that keeps nothing after a warning about `name`."""
        frames, needed = self.risks.frames, frames_needed(risk)
        threshold, kept = self.risks.threshold(risk) if frames >= needed else (None, 0.0)
        if frames < needed:
            log.warning(
                f"Too few frames to trust any {name}: the risk {risk:g} needs at least {needed} with a truth, and "
                f"there are {frames}. The mask keeps nothing. Calibrate on more frames, or raise the risk."
            )
        elif threshold is None:
            least = float(self.risks.bound().min())
            possible = f"; {math.ceil(1000 * least) / 1000:g} could" if least < 0.99 else ""
            log.warning(
                f"The risk {risk:g} cannot be met for {name}, not even by keeping {100 * LEAST_KEPT:g} % of the "
                f"pixels{possible}. The mask keeps nothing. Raise the risk, or train a better model."
            )
        return TrustThreshold(risk=risk, frames=frames, threshold=threshold, kept=kept)

    def _add(self, valid: Tensor, nonconformity: Tensor, uncertainty: Tensor, wrong: Tensor) -> None:
        self.miscoverage.add(histogram(nonconformity[valid]))
        self.risks.add(histogram(uncertainty[valid]), histogram(uncertainty[valid & wrong]))


def fit_thresholds(
    engine: Engine, frames: Split, targets: CalibrationTargets, cache: FeatureCache | None
) -> dict[str, ConformalThreshold | TrustThreshold | None]:
    """Return the thresholds of the tasks that have ground truth, by their names in a `Calibration`."""
    classes, depth = TaskCurves(), TaskCurves()
    predictions = engine.predict_each(frames, cache)
    for example, prediction in track(predictions, "Fitting sets, intervals and masks", len(frames)):
        if prediction.labels is not None and example.labels is not None:
            classes.add_classes(prediction, example.labels)
        if prediction.depth is not None and prediction.depth_var is not None and example.depth is not None:
            depth.add_depth(prediction, example.depth, frames.domain.depth_range or ANY_DEPTH)
    thresholds: dict[str, ConformalThreshold | TrustThreshold | None] = {}
    if classes.risks.frames:
        thresholds["class_sets"] = classes.conformal_threshold(targets.level, "class sets")
        thresholds["class_trust"] = classes.trust_threshold(targets.class_risk, "labels")
    if depth.risks.frames:
        thresholds["depth_interval"] = depth.conformal_threshold(targets.level, "depth intervals")
        thresholds["depth_trust"] = depth.trust_threshold(targets.depth_risk, "depths")
    return thresholds
