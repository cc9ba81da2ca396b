"""Fitting the out-of-distribution detector and its threshold."""

import logging
from typing import Literal

import torch
from torch import Tensor

from segdepth.calibration.thresholds import frame_threshold, frames_needed
from segdepth.core.calibration import OodThreshold
from segdepth.core.ood import MahalanobisDetector
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.data.loader import batches, read_ahead
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine

log = logging.getLogger(__name__)

REFERENCE_FRAMES = 250  # more would cost a pass of the encoder each, and gain little
_LEAST_FRAMES = 4  # on either side: with fewer, over a fifth of all ordinary frames would be flagged
_SHRINKAGE = 0.01  # added to each standardised variance, for the directions that the frames do not span


def fit_detector(points: Tensor) -> MahalanobisDetector:
    """Fit a Gaussian to pooled features (N, C) on the CPU."""
    points = points.double()
    mean, deviation = points.mean(0), points.std(0)
    deviation = deviation.clamp(min=max(1e-3 * float(deviation.mean()), 1e-6))  # a channel may be dead
    standard = (points - mean) / deviation
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(points))
    whitening = axes / (variances.clamp(min=0) + _SHRINKAGE).sqrt() / deviation[:, None]
    return MahalanobisDetector(mean.float(), whitening.float().contiguous())


def fit_ood(
    engine: Engine, frames: Split, training: Split | None, false_alarms: float, cache: FeatureCache | None
) -> tuple[OodThreshold, MahalanobisDetector] | None:
    """Fit the detector on `training`, and its threshold on `frames`. Return None if there are too few.

    Without training frames, the first half of `frames` stands in for them.
    """
    needed, available = max(frames_needed(false_alarms), _LEAST_FRAMES), len(frames)
    reference: Literal["training", "calibration"] = "training"
    if training is None or len(training) < _LEAST_FRAMES:
        half = min(len(frames) // 2, REFERENCE_FRAMES)
        training, frames, reference = frames[:half], frames[half:], "calibration"
        needed *= 2
    too_few = f"Too few frames for false alarms at {false_alarms:g}: that needs at least {needed}, and there are"
    if min(len(frames), len(training)) < _LEAST_FRAMES:
        log.warning("%s %d. No detector of unfamiliar images is fitted.", too_few, available)
        return None
    if reference == "calibration":
        log.info("The training frames are not at hand, so %d calibration frames stand in for them.", len(training))
    if len(frames) < frames_needed(false_alarms):
        false_alarms = 1 / (len(frames) + 1)
        log.warning("%s %d. The rate is %.3g instead.", too_few, available, false_alarms)

    training = _evenly_spaced(training)
    if not (features := _pooled_features(engine, training, cache, "Fitting the detector of unfamiliar images")):
        return None
    detector = fit_detector(torch.cat(features))
    scores = map(detector.unfamiliarity, _pooled_features(engine, frames, cache, "Fitting its threshold"))
    threshold = OodThreshold(
        false_alarms=false_alarms,
        frames=len(frames),
        threshold=frame_threshold(torch.cat(list(scores)), false_alarms),
        reference=reference,
        reference_frames=len(training),
        sha256=detector.digest(),
    )
    return threshold, detector


def _evenly_spaced(frames: Split) -> Split:
    """Return at most `REFERENCE_FRAMES` of the frames."""
    count = min(len(frames), REFERENCE_FRAMES)
    return frames.subset(index * len(frames) // count for index in range(count))


def _pooled_features(engine: Engine, frames: Split, cache: FeatureCache | None, description: str) -> list[Tensor]:
    """Return each frame's features (1, C) on the CPU, or none for a model that has no features."""
    examples = track(read_ahead(frames.__getitem__, range(len(frames))), description, len(frames))
    features: list[Tensor] = []
    for batch in batches(examples, engine.device):
        if (pooled := engine.pooled_features(batch, cache)) is None:
            break
        features += pooled.cpu().split(1)
    return features
