"""Predicting held-out frames, with and without their camera, and fitting each task's calibration to that."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from segdepth.calibration.classes import MAX_SAMPLED_VALUES, ClassPixels, fit_classes
from segdepth.calibration.conformal import MAX_SAMPLED_PIXELS, frames_needed_for
from segdepth.calibration.depth import DepthPixels, fit_depth
from segdepth.calibration.lenses import lenses_for, through_lens
from segdepth.core.calibration import CalibrationTargets, LensCalibration
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.settings import Scoring
from segdepth.models.member import FeatureSource

log = logging.getLogger(__name__)


def fit_calibration(
    engine: Engine,
    frames: Split,
    relative_focals: Sequence[float],
    targets: CalibrationTargets,
    cache: FeatureSource | None,
    check: bool,
) -> dict[str, Any]:
    """Return the parts of a `Calibration`, by name, for each task that has ground truth.

    A model that uses the camera gets a calibration of depth for each of several lenses, from crops of the frames.
    That for an unknown camera is fitted to hold through every one of those lenses.

    Args:
        engine: Uncalibrated.
        relative_focals: Of the frames that have a true depth and a camera.
        check: Whether to refuse predicted depth that is evidently not in metres.
    """
    lenses = lenses_for(engine.models[0], relative_focals)
    classes, depth = _sample_frames(engine, frames, cache, with_depth=not lenses and engine.depth_kind == "metric")
    parts = fit_classes(classes, targets) if classes else {}
    if depth:
        if check:
            _check_metres(depth, frames.domain)
        parts |= dict(fit_depth([depth], targets, "depths"))
        if engine.models[0].uses_camera:
            log.info(
                "The frames have no camera, so the calibrated model is for their lens only, and ignores any other."
            )
    if lenses:
        parts |= _fit_lenses(engine, frames, lenses, targets, cache, check)
    return parts


def _sample_frames(
    engine: Engine, frames: Split, cache: FeatureSource | None, with_depth: bool
) -> tuple[list[ClassPixels], list[DepthPixels]]:
    """Predict the frames as they are, and sample the pixels of each that has ground truth."""
    with_classes = bool(engine.domain.classes and frames.domain.classes)
    if not with_classes and not with_depth:
        return [], []
    count = max(1, MAX_SAMPLED_PIXELS // len(frames))
    class_count = max(1, min(count, MAX_SAMPLED_VALUES // (len(frames) * max(1, len(engine.domain.classes)))))
    classes, depth = [], []
    for example, prediction in track(engine.predict_each(frames, cache), "Calibrating", len(frames)):
        if with_classes and example.labels is not None:
            classes.append(ClassPixels.of(example, prediction, class_count))
        if with_depth and prediction.depth is not None and example.depth is not None:
            depth.append(DepthPixels.of(example, prediction, frames.domain.depth_range or ANY_DEPTH, count))
    return [each for each in classes if len(each.labels)], [each for each in depth if len(each.truth)]


def _check_metres(frames: Sequence[DepthPixels], domain: Domain) -> None:
    """Refuse the predictions that scoring would refuse, such as inverse depth."""
    metrics = MetricCollection(domain, Scoring(scores=("rmse",)))
    for index, frame in enumerate(frames):
        metrics.add(str(index), Prediction(depth=frame.depth[None]), None, frame.truth[None])
    metrics.compute()


def _fit_lenses(
    engine: Engine,
    frames: Split,
    lenses: Sequence[float],
    targets: CalibrationTargets,
    cache: FeatureSource | None,
    check: bool,
) -> dict[str, Any]:
    known: dict[float, list[DepthPixels]] = defaultdict(list)
    unknown: dict[float, list[DepthPixels]] = defaultdict(list)
    count = max(1, MAX_SAMPLED_PIXELS // (len(frames) * len(lenses)))
    for lens in lenses:
        for pixels, tells_camera in ((known, True), (unknown, False)):
            views = _lens_views(frames, lens, tells_camera, f"Calibrating depth at {lens / lenses[0]:.2g}× zoom")
            for example, prediction in engine.predict_each(views, cache):
                sampled = DepthPixels.of(example, prediction, frames.domain.depth_range or ANY_DEPTH, count)
                if len(sampled.truth):
                    pixels[lens].append(sampled)
    if not known:
        return {}
    # With frames of several cameras, the widest lenses may have too few frames to be calibrated by themselves.
    enough = min(max(map(len, known.values())), max(frames_needed_for(targets)[:3]))
    usable = [lens for lens, pixels in known.items() if len(pixels) >= enough]
    if check:
        _check_metres(known[usable[0]], frames.domain)
    fitted: list[LensCalibration] = []
    for lens in usable:
        own_lens = fitted[0].depth_trust if fitted else None
        parts = fit_depth([known[lens]], targets, _lens_name(lens / lenses[0]), own_lens, _all_trust(fitted))
        fitted.append(LensCalibration(relative_focal=lens, **dict(parts)))
    groups = [unknown[lens] for lens in usable]
    without_camera = fit_depth(groups, targets, "depths from an unknown camera", warn=_all_trust(fitted))
    return {**dict(without_camera), "lenses": tuple(fitted)}


def _all_trust(lenses: Sequence[LensCalibration]) -> bool:
    """Return whether each lens trusts some depths. Once one does not, harder cases need no warning of their own."""
    return all(lens.depth_trust and lens.depth_trust.kept for lens in lenses)


def _lens_views(frames: Split, lens: float, tells_camera: bool, description: str) -> Iterator[Example]:
    """Yield centre crops that simulate a longer lens, of the frames with a depth and a camera. Half are portraits."""

    def read(index: int) -> Example | None:
        example = frames[index]
        if example.camera is None or example.depth is None:
            return None
        view = through_lens(replace(example, labels=None), lens, turned=index >= len(frames) / 2)
        return view if view is None or tells_camera else replace(view, camera=None)

    return filter(None, track(read_ahead(read, range(len(frames))), description, len(frames)))


def _lens_name(zoom: float) -> str:
    return "depths" if zoom == 1 else f"depths at {zoom:.2g}× zoom"
