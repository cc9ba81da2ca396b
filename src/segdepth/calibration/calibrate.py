"""Calibrating a predictor on held-out frames."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segdepth.calibration.ood import REFERENCE_FRAMES, fit_ood
from segdepth.calibration.scaling import fit_scales
from segdepth.calibration.thresholds import fit_pixels
from segdepth.core.calibration import Calibration, CalibrationTargets
from segdepth.core.devices import choose_device
from segdepth.core.domain import Domain, check_classes
from segdepth.core.errors import SegdepthError
from segdepth.core.example import image_digest
from segdepth.core.progress import track
from segdepth.data.check import quick_check
from segdepth.data.dataset import Dataset, Split
from segdepth.data.layouts import open_dataset
from segdepth.inference.cache import FeatureCache
from segdepth.inference.ensemble import join
from segdepth.inference.predictor import Predictor, describe, models_of, with_calibration
from segdepth.models.folder import MODEL_FILE, finish_model, has_member, open_model, write_member
from segdepth.models.model import Model, frame_uses
from segdepth.storage.fingerprint import fingerprint, json_digest, tensors_digest
from segdepth.storage.run_dir import open_run_dir, require_apart

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    """
    Attributes:
        digests: Of each frame's pixels, by its id.
        content: Changes with any pixel of any frame, truth included.
    """

    frames: Split
    digests: dict[str, str]
    content: str


def held_out(model: Model, frames: Split, *, refuse: bool) -> HeldOut:
    """Each distinct frame once. Those that the model was trained on are refused, or else left out."""
    uses, content = frame_uses([model.frames]), repr((frames.domain.classes, frames.domain.depth_range))
    first: dict[str, int] = {}
    trained = []
    for index, scene in enumerate(track(frames, "Reading the frames")):
        if uses.get(digest := scene.digest()) == "training":
            trained.append(scene.id)
        elif first.setdefault(digest, index) == index:
            truths = {key: truth for key in ("labels", "depth") if (truth := getattr(scene, key)) is not None}
            content = tensors_digest(truths, [content, scene.id, digest])
    if trained and refuse:
        raise SegdepthError(
            f"{model.name} was trained on {len(trained)} of the {len(frames)} frames of the split {frames.name!r}, "
            f"such as {trained[0]!r}, so it would be calibrated too confident. Name a --split that it has not seen"
            + (", or none for its own calibration frames." if model.frames.calibration else ".")
        )
    if trained:
        log.warning("%d calibration frames were also trained on, and are left out.", len(trained))
    if repeats := len(frames) - len(trained) - len(first):
        log.warning("%d calibration frames repeat the image of another, and are left out.", repeats)
    if validated := sum(uses.get(digest) == "validation" for digest in first):
        log.warning(
            "%d calibration frames served for validation. If anything was chosen by them, the promises are too good.",
            validated,
        )
    digests = {frames.ids[index]: digest for digest, index in first.items()}
    return HeldOut(frames.subset(first.values()), digests, content[:20])


def find_recorded(dataset: Dataset, record: Mapping[str, str]) -> Split | None:
    """The frames with a record's ids and pixels, from the split that has most of them. None if none has any."""
    best, wanted = None, set(record.values())
    for name in sorted(dataset.splits, key=lambda name: name != "train") if record else ():
        if len(best or ()) == len(record):
            break
        try:
            split = dataset.split(name)
        except SegdepthError:  # an empty or incomplete split is no obstacle to finding them in another
            continue
        named = split.subset(index for index, id in enumerate(split.ids) if id in record)
        frames = enumerate(track(named.frames(), "Looking for the model's frames", len(named)))
        found = [index for index, frame in frames if image_digest(frame.image.read(frame.image.path)) in wanted]
        if len(found) > len(best or ()):
            best = named.subset(found)
    return best


def own_frames(model: Model, dataset: Dataset) -> Split:
    """The model's calibration part."""
    record, remedy = model.frames.calibration, f"Name a --split that it was not trained on: {', '.join(dataset.splits)}"
    if not record:
        raise SegdepthError(f"{model.name} has no calibration frames of its own. {remedy}.")
    frames = find_recorded(dataset, record)
    if frames is None:
        raise SegdepthError(f"{dataset.root} has none of the calibration frames of {model.name}. {remedy}.")
    if len(frames) < len(record):
        log.warning("Only %d of the %d calibration frames of %s are there.", len(frames), len(record), model.name)
    return frames


def calibrated(
    model: Model,
    frames: Split,
    training: Split | None,
    targets: CalibrationTargets,
    *,
    seed: int = 0,
    cache: bool = True,
) -> Model:
    """The model with a new calibration, or with none if `frames` have no truth for it. It runs where it is.

    Args:
        frames: Distinct, and not trained on: see `held_out`.
        training: Those of its training frames that are at hand.
    """
    model = replace(model, calibration=None, reference=None)
    features = FeatureCache(len(frames) + min(len(training or ()), REFERENCE_FRAMES)) if cache else None
    plain = Predictor(model, seed=seed)
    scales = fit_scales(plain, frames, features)
    if scales is None:
        return model
    parts = fit_pixels(with_calibration(plain, scales), frames, targets, features)
    familiarity, reference = fit_ood(plain, frames, training, targets.false_alarms, features)
    calibration = scales.model_copy(update=parts | {"familiarity": familiarity})
    return replace(model, calibration=calibration, reference=reference)


def calibrate(
    models: Sequence[str | Path],
    data: Path,
    out: Path,
    targets: CalibrationTargets,
    *,
    split: str | None = None,
    device: str = "auto",
    samples: int | None = None,
    seed: int = 0,
    cache: bool = True,
    overwrite: bool = False,
) -> Calibration | None:
    """Writes the models as one folder, calibrated on `split` or on their own calibration part. A finished one stays."""
    target = choose_device(device)
    require_apart(out, models)
    dataset = open_dataset(data)
    opened = [open_model(name) for name in models]
    model = join(opened, samples)
    plain = Predictor(model, samples=samples, seed=seed)
    _check_tasks(model, dataset.domain)
    if split is not None:
        quick_check(dataset, split)
    frames = own_frames(model, dataset) if split is None else dataset.split(split)
    held = held_out(model, frames, refuse=split is not None)
    if not held.frames:
        raise SegdepthError(f"{model.name} was trained on all its calibration frames. Name a --split of other frames.")
    _warn_of_unknown_frames(opened)
    training = find_recorded(dataset, model.frames.train)

    settings = {"model": describe(plain)["digest"], "frames": held.content, **fingerprint(targets)}
    settings["training frames"] = json_digest(training and training.ids)
    with open_run_dir(out, "calibrate", settings, overwrite=overwrite) as folder:
        if folder.has(MODEL_FILE):
            log.info("%s already holds this model.", out)
            return open_model(out).calibration
        for member in model.members:
            member.to(target)
        model = calibrated(models_of(plain)[0], held.frames, training, targets, seed=seed, cache=cache)
        if model.calibration is None:
            raise SegdepthError(f"No frame of the split {frames.name!r} has a truth for {model.name}. Choose another.")
        for index, member in enumerate(model.members):
            if not has_member(folder, index):
                write_member(folder, index, member)
        record = model.frames.model_copy(update={"calibration": held.digests})
        finish_model(folder, replace(model, frames=record), _recipe(model, targets))
    return model.calibration


def _recipe(model: Model, targets: CalibrationTargets) -> dict[str, Any]:
    """The record of a recipe that calibrates names the targets that now hold."""
    return {**model.recipe, **({"calibration": targets.model_dump()} if model.recipe.get("calibrate") else {})}


def _check_tasks(model: Model, data: Domain) -> None:
    ours, remedy = model.domain, "Calibrate on data like those that it was trained on"
    if ours.classes and data.classes:
        check_classes(ours, model.name, data, remedy)
    elif not (ours.has_depth and data.has_depth):
        raise SegdepthError(
            f"{model.name} predicts {ours.tasks}, and {data.name} has {data.tasks or 'no truth'}. {remedy}."
        )


def _warn_of_unknown_frames(models: Sequence[Model]) -> None:
    if names := [model.name for model in models if not model.frames.train]:
        log.warning(
            "There is no record of the frames that %s was trained on. If these are among them, the promises are void.",
            " or ".join(names),
        )
