"""Fitting the out-of-distribution detector and its threshold."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from segdepth.calibration.conformal import frame_threshold, frames_needed
from segdepth.calibration.lenses import BORDERLESS_ZOOM, zoomed
from segdepth.core.calibration import OodThreshold
from segdepth.core.example import Example
from segdepth.core.ood import MahalanobisDetector
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.data.loader import batches, read_ahead
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
from segdepth.models.model import Model
from segdepth.storage.fingerprint import tensors_digest

log = logging.getLogger(__name__)

REFERENCE_VIEWS = 500  # more would cost a pass of the encoder each, and gain little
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

    Without training frames, the first half of `frames` stands in for them. Both are also seen without their border
    and, if the model was trained for that, through longer lenses. The false alarms hold for each of those views.
    """
    needed, available = max(frames_needed(false_alarms), _LEAST_FRAMES), len(frames)
    reference: Literal["training", "calibration"] = "training"
    if training is None or len(training) < _LEAST_FRAMES:
        half = min(len(frames) // 2, REFERENCE_VIEWS)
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
    zooms = _zooms(engine.models[0])
    views = [
        (index, zooms[(index + turn) % len(zooms)]) for turn in range(len(zooms)) for index in range(len(training))
    ]
    features = _pooled_features(
        engine, training, views[:REFERENCE_VIEWS], cache, "Fitting the detector of unfamiliar images"
    )
    if not features:
        return None
    detector = fit_detector(torch.cat(features))
    views = [(index, zoom) for zoom in zooms for index in range(len(frames))]
    scores = torch.cat(
        [*map(detector.unfamiliarity, _pooled_features(engine, frames, views, cache, "Fitting its threshold"))]
    )
    threshold = OodThreshold(
        false_alarms=false_alarms,
        frames=len(frames),
        threshold=max(frame_threshold(each, false_alarms) for each in scores.view(len(zooms), -1)),
        reference=reference,
        reference_frames=len(training),
        sha256=tensors_digest(vars(detector)),
        features="last",
        clears_masks=True,
    )
    return threshold, detector


def unfamiliar_share(model: Model, engine: Engine, frames: Split, cache: FeatureCache | None) -> float:
    """Return the share of the frames whose masks the model's detector clears. `engine` has the model's members."""
    alarm = model.calibration and model.calibration.familiarity
    if not (alarm and alarm.clears_masks and model.detector):
        return 0
    views = [(index, 1.0) for index in range(len(frames))]
    features = torch.cat(_pooled_features(engine, frames, views, cache, "Looking for unfamiliar frames"))
    return float((model.detector.unfamiliarity(features) > alarm.threshold).float().mean())


def _evenly_spaced(frames: Split) -> Split:
    """Return at most `REFERENCE_VIEWS` of the frames."""
    count = min(len(frames), REFERENCE_VIEWS)
    return frames.subset(index * len(frames) // count for index in range(count))


def _zooms(model: Model) -> list[float]:
    """Return the zooms at which a frame is familiar: as it is, without its border, and those of training."""
    zooms = [1, BORDERLESS_ZOOM]
    if trained := model.members[0].focal_range:
        zooms += [(trained[1] / trained[0]) ** power for power in (1 / 3, 2 / 3)]
    return zooms


def _pooled_features(
    engine: Engine, frames: Split, views: Sequence[tuple[int, float]], cache: FeatureCache | None, description: str
) -> list[Tensor]:
    """Return the features (1, C) of each frame's index and zoom on the CPU, or none for a model without features."""

    def read(view: tuple[int, float]) -> Example:
        index, zoom = view
        example = replace(frames[index], labels=None, depth=None)
        return example if zoom == 1 else zoomed(example, zoom, turned=index >= len(frames) / 2)

    examples = track(read_ahead(read, views), description, len(views))
    features: list[Tensor] = []
    for batch in batches(examples, engine.device):
        if (pooled := engine.pooled_features(batch, cache)) is None:
            break
        features += pooled.cpu().split(1)
    return features
