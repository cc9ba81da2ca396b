"""Calibrating a model, and finding the held-out frames to calibrate it on."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from segdepth.calibration.fit import fit_calibration
from segdepth.calibration.ood import REFERENCE_VIEWS, fit_ood, unfamiliar_share
from segdepth.core.calibration import Calibration, CalibrationTargets, DepthCalibration
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import VOID, Example, image_digest, valid_depth
from segdepth.core.progress import track
from segdepth.data.check import open_split
from segdepth.data.dataset import Dataset, Split, match_classes
from segdepth.data.loader import read_ahead
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
from segdepth.models.model import Model, frame_uses
from segdepth.storage.fingerprint import json_digest, tensors_digest

log = logging.getLogger(__name__)

_TASK_PARTS = {
    "segmentation": ("temperature", "class_sets", "class_trust"),
    "depth": (*DepthCalibration.model_fields, "lenses"),
}


@dataclass(frozen=True)
class HeldOut:
    """The distinct frames of a split that a model was neither trained nor validated on.

    Attributes:
        digests: Of each one's pixels, by its id.
        content: A digest of all their images and ground truth.
        tasks: Those for which they have ground truth.
        trained_on: The ids of the frames that are left out because the model was trained on them.
        relative_focals: Of those that have a true depth and a camera.
    """

    frames: Split
    digests: dict[str, str]
    content: str
    tasks: frozenset[str]
    trained_on: tuple[str, ...]
    relative_focals: tuple[float, ...]

    @classmethod
    def of(cls, model: Model, frames: Split) -> "HeldOut":
        uses, content = frame_uses([model.frames]), repr((frames.domain.classes, frames.domain.depth_range))
        first: dict[str, int] = {}
        trained_on, tasks, focals = [], set(), []
        examples = track(read_ahead(frames.__getitem__, range(len(frames))), "Reading the frames", len(frames))
        for index, example in enumerate(examples):
            digest = example.digest()
            if uses.get(digest) == "training":
                trained_on.append(example.id)
            elif uses.get(digest) != "validation" and first.setdefault(digest, index) == index:
                content = tensors_digest(example.truth(), [content, example.id, digest])
                tasks |= _tasks_with_truth(example, frames.domain)
                if model.uses_camera and example.camera and example.depth is not None:
                    focals.append(example.camera.relative_focal)
                    content = json_digest([content, round(focals[-1], 5)], 64)
        digests = {frames.ids[index]: digest for digest, index in first.items()}
        return cls(
            frames.subset(first.values()), digests, content[:20], frozenset(tasks), tuple(trained_on), tuple(focals)
        )


def calibrate_model(
    model: Model,
    held: HeldOut,
    training: Split | None,
    targets: CalibrationTargets,
    *,
    seed: int = 0,
    cache: bool = True,
    check: bool = False,
) -> Model:
    """Return the model with a new calibration. A task without ground truth in `held` keeps the one that it has.

    Args:
        training: Those of its training frames that are at hand, as the reference of out-of-distribution detection.
        cache: Whether a frozen encoder's features go through the feature cache.
        check: Whether to refuse predicted depth that is evidently not in metres.
    """
    kept = kept_calibration(model, held)
    for task in _predicted_tasks(model):
        if task not in held.tasks:
            if _is_calibrated(model, task):
                log.info("No calibration frame has truth for %s, so that task keeps its calibration.", task)
            else:
                log.warning("No calibration frame has truth for %s, so that task stays uncalibrated.", task)
    features = FeatureCache(len(held.frames) + min(len(training or ()), REFERENCE_VIEWS)) if cache else None
    engine = Engine([replace(model, calibration=None, detector=None)], seed=seed)
    if not (parts := fit_calibration(engine, held.frames, held.relative_focals, targets, features, check)):
        return model
    if kept and unfamiliar_share(model, engine, held.frames, features) > 0.5:
        # The new detector takes such frames for familiar, which would bring back a trust that was fitted on others.
        log.warning(
            "Most of these frames were unfamiliar to the model, so no pixel is trusted in the task that they have no "
            "truth for. To trust it, calibrate on frames with both labels and depth."
        )
        kept = kept.without_trust()
    calibration, detector = (kept or Calibration()).model_copy(update=parts), model.detector
    if ood := fit_ood(engine, held.frames, training, targets.false_alarms, features):
        calibration, detector = calibration.model_copy(update={"familiarity": ood[0]}), ood[1]
    record = merge_records(held.digests, model.frames.calibration) if kept else held.digests
    seen = model.frames.model_copy(update={"calibration": record})
    weights = model.weights_digests()
    return replace(model, calibration=calibration, detector=detector, frames=seen, calibrated_weights=weights)


def kept_calibration(model: Model, held: HeldOut) -> Calibration | None:
    """Return the model's calibration of the task that these frames have no ground truth for, if there is one."""
    for task in _TASK_PARTS:
        if model.calibration and task not in held.tasks and _is_calibrated(model, task):
            return task_calibration(model.calibration, task)
    return None


def task_calibration(calibration: Calibration, task: str) -> Calibration:
    """Return a calibration with the parts of one task, and the out-of-distribution threshold."""
    return Calibration(**{name: getattr(calibration, name) for name in (*_TASK_PARTS[task], "familiarity")})


def merge_records(new: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Join two records of digests by id. An earlier frame whose id is taken by another image is renamed."""
    renamed = {
        id if new.get(id, digest) == digest else f"{id} ({digest[:8]})": digest for id, digest in earlier.items()
    }
    return renamed | dict(new)


def find_frames(model: Model, dataset: Dataset, split: str | None) -> tuple[HeldOut, Split | None]:
    """Return the checked frames to calibrate on, and the model's training frames that the dataset has.

    Without `split`, they are the model's own calibration part in a folder, and all unseen frames in a sequence.
    """
    if model.domain.has_depth and model.depth_kind != "metric":
        problem = f"{model.name} predicts {model.depth_kind} depth, not metres, so its depth cannot be calibrated."
        if not model.domain.classes:
            raise SegdepthError(
                f"{problem} Give it metres with {argument('known_depth')}, or score it with {argument('align')}. If "
                'it does give metres, wrap it with depth="metric", or put "depth_estimation_type": "metric" into '
                "its config.json."
            )
        log.warning("%s Only its classes are.", problem)
    own = None
    if split is None and not dataset.single and not (own := _recorded_frames(dataset, model.frames.calibration)):
        raise SegdepthError(
            f"{dataset.root} has none of the calibration frames of {model.name}. "
            f"Pass {argument('split')} with a split that it was not trained on: {', '.join(dataset.splits)}."
        )
    frames = match_classes(open_split(dataset, own.name if own else split), model.domain, model.name)
    held = HeldOut.of(model, replace(frames, ids=own.ids) if own else frames)
    has_own = split is None and not set(held.digests.values()).isdisjoint(model.frames.calibration.values())
    if held.trained_on and not has_own:
        remedy = "Choose frames that it has not seen"
        if split and model.frames.calibration:
            remedy += f", or leave {argument('split')} out for its own calibration frames"
        raise SegdepthError(
            f"{model.name} was trained on {len(held.trained_on)} of the {len(frames)} frames of the split "
            f"{frames.name!r}, such as {held.trained_on[0]!r}, so its calibration would be too confident. {remedy}."
        )
    if not held.frames:
        raise SegdepthError(f"{model.name} was validated on all these frames. Choose frames that it has not seen.")
    if held.tasks.isdisjoint(_predicted_tasks(model)):
        raise SegdepthError(
            f"{model.name} predicts {model.domain.tasks}, and no frame of the split {frames.name!r} of "
            f"{frames.domain.name} has a truth for that. Calibrate on other frames."
        )
    if not model.frames.train:
        log.warning(
            "%s has no record of its training frames. The calibration holds only if none of these is among them.",
            model.name,
        )
    if dataset.single:
        return held, replace(frames, ids=held.trained_on)
    return held, _recorded_frames(dataset, model.frames.train)


def _recorded_frames(dataset: Dataset, record: Mapping[str, str]) -> Split | None:
    """Return the frames that have a record's ids and pixels, from the split with most of them, or None."""
    best, digests = None, set(record.values())
    for name in sorted(dataset.splits, key=lambda name: name != "train"):
        if len(best or ()) == len(record):
            break
        try:
            split = dataset.split(name)
        except SegdepthError:  # an empty or incomplete split does not keep them from being found in another
            continue
        named = split.subset(index for index, id in enumerate(split.ids) if id in record)
        read = track(read_ahead(partial(_image_digest, named), named.ids), "Looking for the model's frames", len(named))
        found = [index for index, digest in enumerate(read) if digest in digests]
        if len(found) > len(best or ()):
            best = named.subset(found)
    return best


def _image_digest(split: Split, id: str) -> str:
    image = split.locate(id).read("image")
    assert image is not None
    return image_digest(image)


def _tasks_with_truth(example: Example, domain: Domain) -> set[str]:
    tasks = set()
    if example.labels is not None and (example.labels != VOID).any():
        tasks.add("segmentation")
    if example.depth is not None and valid_depth(example.depth, domain.depth_range or ANY_DEPTH).any():
        tasks.add("depth")
    return tasks


def _predicted_tasks(model: Model) -> list[str]:
    predicts = {
        "segmentation": bool(model.domain.classes),
        "depth": model.domain.has_depth and model.depth_kind == "metric",
    }
    return [task for task in predicts if predicts[task]]


def _is_calibrated(model: Model, task: str) -> bool:
    fitted = model.calibration.model_dump(exclude_defaults=True) if model.calibration else {}
    return any(part in fitted for part in _TASK_PARTS[task])
