"""Fitting the out-of-distribution detector and its threshold."""

import logging

import torch
from torch import Tensor

from segdepth.calibration.conformal import frame_threshold, frames_needed
from segdepth.core.calibration import OodThreshold
from segdepth.core.ood import MahalanobisDetector
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, signatures

log = logging.getLogger(__name__)

REFERENCE_FRAMES = 250  # more would cost a pass of the encoder each, and gain little
_LEAST_FRAMES = 4  # on either side: with fewer, over a fifth of all ordinary frames would be flagged
_SHRINKAGE = 0.01  # added to each standardised variance, for the directions that the frames do not span


def spread(frames: Split) -> Split:
    """At most `REFERENCE_FRAMES` of them, evenly spaced."""
    count = min(len(frames), REFERENCE_FRAMES)
    return frames.subset(index * len(frames) // count for index in range(count))


def fit_detector(points: Tensor) -> MahalanobisDetector:
    """From signatures (N, C) on the host."""
    points = points.double()
    mean, deviation = points.mean(0), points.std(0)
    deviation = deviation.clamp(min=max(1e-3 * float(deviation.mean()), 1e-6))  # a channel may be dead
    standard = (points - mean) / deviation
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(points))
    whitening = axes / (variances.clamp(min=0) + _SHRINKAGE).sqrt() / deviation[:, None]
    return MahalanobisDetector(mean.float(), whitening.float().contiguous())


def fit_ood(
    predictor: Predictor, frames: Split, training: Split | None, false_alarms: float, cache: FeatureCache | None
) -> tuple[OodThreshold, MahalanobisDetector] | tuple[None, None]:
    """The reference is from `training`, or else from the first half of `frames`; the threshold from the rest."""
    halved = training is None or len(training) < _LEAST_FRAMES
    if halved:
        half = min(len(frames) // 2, REFERENCE_FRAMES)
        training, frames = frames[:half], frames[half:]
    assert training is not None
    needed = frames_needed(false_alarms)
    lack = (
        f"Too few frames for false alarms at {false_alarms:g}: that needs at least "
        f"{max(needed, _LEAST_FRAMES) * (1 + halved)}, and there are {len(frames) + halved * len(training)}."
    )
    if min(len(frames), len(training)) < _LEAST_FRAMES:
        log.warning("%s The model will not tell unfamiliar images.", lack)
        return None, None
    if halved:
        log.info("The training frames are not at hand, so %d calibration frames stand for what is familiar.", half)
    if len(frames) < needed:
        false_alarms = 1 / (len(frames) + 1)
        log.warning("%s The rate is %.3g instead.", lack, false_alarms)

    training = spread(training)
    reference = fit_detector(_signatures(predictor, training, cache, "Learning what is familiar"))
    scores = [reference.unfamiliarity(one) for one in _signatures(predictor, frames, cache, "Fitting alarms").split(1)]
    familiarity = OodThreshold(
        false_alarms=false_alarms,
        frames=len(frames),
        threshold=frame_threshold(torch.cat(scores), false_alarms),
        reference="calibration" if halved else "training",
        reference_frames=len(training),
        sha256=reference.digest(),
    )
    return familiarity, reference


def _signatures(predictor: Predictor, frames: Split, cache: FeatureCache | None, description: str) -> Tensor:
    return torch.cat([signatures(predictor, scene.image[None], cache).cpu() for scene in track(frames, description)])
