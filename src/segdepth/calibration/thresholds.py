"""Fitting conformal class sets and depth intervals, and the thresholds for selective prediction."""

import logging
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.calibration.conformal import EDGES, Misses, frames_needed, histogram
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
from segdepth.inference.predictor import Predictor, predict_batch
from segdepth.metrics.counting import fails_delta1

# Below this share, the risk rests on the pixels of too few images, and the mask would be of no use.
LEAST_KEPT = 0.01


class Risks:
    """For every threshold, sums over images of the pixels kept, of the wrong ones among them, and of their products."""

    def __init__(self) -> None:
        self.frames = self.pixels = 0
        self.sums = np.zeros((5, len(EDGES)))

    def add(self, counts: NDArray[np.int64], wrong_counts: NDArray[np.int64]) -> None:
        """One image's `histogram` of uncertainties: for all its pixels with a truth, and for the wrong ones."""
        if pixels := int(counts.sum()):
            kept, wrong = (each.cumsum()[:-1].astype(np.float64) for each in (counts, wrong_counts))
            self.frames, self.pixels = self.frames + 1, self.pixels + pixels
            self.sums += kept, wrong, kept * kept, kept * wrong, wrong * wrong

    def bound(self) -> NDArray[np.float64]:
        """For every threshold, the share wrong among the kept plus its standard error over images; inf if few are."""
        kept, wrong, kept_kept, kept_wrong, wrong_wrong = self.sums
        divisor = kept.clip(min=1)
        risk = wrong / divisor
        residuals = (wrong_wrong - 2 * risk * kept_wrong + risk**2 * kept_kept).clip(min=0)
        error = np.sqrt(residuals * self.frames / max(1, self.frames - 1)) / divisor
        return np.where(kept >= LEAST_KEPT * self.pixels, risk + error, np.inf)

    def threshold(self, risk: float) -> tuple[float | None, float]:
        """The highest whose `bound` is within `risk`, or None, and the share of the pixels that it keeps."""
        met = np.flatnonzero(self.bound() <= risk)
        if not len(met):
            return None, 0.0
        # Past the highest uncertainty that was seen nothing is known, so the threshold stops there.
        kept = self.sums[0]
        index = int(np.searchsorted(kept, kept[met[-1]]))
        return float(EDGES[index]), float(kept[index] / self.pixels)


log = logging.getLogger(__name__)


@dataclass
class Evidence:
    """What the frames have shown of one task."""

    misses: Misses = field(default_factory=Misses)
    risks: Risks = field(default_factory=Risks)

    def add_classes(self, prediction: Prediction, labels: Tensor) -> None:
        """For an unbatched prediction and integer labels (H, W) with `VOID`."""
        assert prediction.labels is not None and prediction.entropy is not None
        labels = labels.to(prediction.labels.device).long()
        reach, top = torch.empty_like(prediction.entropy), 0
        for strip in prediction.prob_chunks():
            rows = slice(top, top := top + strip.shape[1])
            # A temperature only scales this, so the sets do not depend on one that was fitted on the same frames.
            reach[rows] = strip.amax(0).log() - strip.gather(0, labels[None, rows].clamp(min=0))[0].log()
        self._add(labels != VOID, reach, prediction.entropy, prediction.labels != labels)

    def add_depth(self, prediction: Prediction, truth: Tensor, depth_range: tuple[float, float]) -> None:
        """For an unbatched prediction and float32 metres (H, W)."""
        assert prediction.depth is not None and prediction.depth_var is not None
        depth, truth = prediction.depth, truth.to(prediction.depth.device)
        deviation = relative_deviation(depth, prediction.depth_var)
        reach = (truth / depth.clamp(min=LEAST_DEPTH)).log_().abs_().div_(deviation)  # likewise for the variance's
        self._add(valid_depth(truth, depth_range), reach, deviation, fails_delta1(depth, truth))

    def cover(self, level: float, name: str) -> ConformalThreshold | None:
        frames, needed, reach = self.misses.frames, frames_needed(1 - level), self.misses.threshold(level)
        if reach is not None:
            return ConformalThreshold(level=level, frames=frames, reach=reach)
        if 0 < frames < needed:
            log.warning(
                "Too few frames for %s: the level %g needs at least %d with a truth, and there are %d. "
                "The model gives none. Calibrate on more frames, or lower the level.",
                *(name, level, needed, frames),
            )
        elif frames:
            log.warning(
                "No %s reach the level %g: the model rules the truth out too often. It gives none.", name, level
            )
        return None

    def trust(self, risk: float, name: str) -> TrustThreshold | None:
        frames, needed = self.risks.frames, frames_needed(risk)
        if not frames:
            return None
        threshold, kept = self.risks.threshold(risk) if frames >= needed else (None, 0.0)
        if frames < needed:
            log.warning(
                "Too few frames to trust any %s: the risk %g needs at least %d with a truth, and there are %d. "
                "The mask keeps nothing. Calibrate on more frames, or raise the risk.",
                *(name, risk, needed, frames),
            )
        elif threshold is None:
            least = float(self.risks.bound().min())
            log.warning(
                "The risk %g cannot be met for %s, not even by keeping %g %% of the pixels%s. The mask keeps nothing. "
                "Raise the risk, or train a better model.",
                *(risk, name, 100 * LEAST_KEPT, f"; {math.ceil(1000 * least) / 1000:g} could" if least < 0.99 else ""),
            )
        return TrustThreshold(risk=risk, frames=frames, threshold=threshold, kept=kept)

    def _add(self, valid: Tensor, reach: Tensor, uncertainty: Tensor, wrong: Tensor) -> None:
        self.misses.add(histogram(reach[valid]))
        self.risks.add(histogram(uncertainty[valid]), histogram(uncertainty[valid & wrong]))


def fit_pixels(
    predictor: Predictor, frames: Split, targets: CalibrationTargets, cache: FeatureCache | None
) -> dict[str, ConformalThreshold | TrustThreshold | None]:
    """Those four parts of a `Calibration`, by their names. What cannot be had is logged as a warning."""
    classes, depth = Evidence(), Evidence()
    for scene in track(frames, "Fitting sets, intervals and masks"):
        prediction = predict_batch(predictor, scene.image[None], cache)[0]
        if prediction.labels is not None and scene.labels is not None:
            classes.add_classes(prediction, scene.labels)
        if prediction.depth is not None and scene.depth is not None:
            depth.add_depth(prediction, scene.depth, frames.domain.depth_range or ANY_DEPTH)
    domain = predictor.domain
    for name, predicted, evidence in (("labels", domain.classes, classes), ("depths", domain.has_depth, depth)):
        if predicted and not evidence.misses.frames:
            log.warning("No calibration frame has true %s, so the model's %s stay uncalibrated.", name, name)
    return {
        "class_sets": classes.cover(targets.level, "class sets"),
        "depth_interval": depth.cover(targets.level, "depth intervals"),
        "class_trust": classes.trust(targets.class_risk, "labels"),
        "depth_trust": depth.trust(targets.depth_risk, "depths"),
    }
