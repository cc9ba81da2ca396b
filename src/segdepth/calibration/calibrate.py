"""From models and held-out frames to one calibrated model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segdepth.calibration.familiarity import REFERENCE_FRAMES, fit_ood
from segdepth.calibration.frames import find_recorded, held_out, own_frames
from segdepth.calibration.pixels import fit_pixels
from segdepth.calibration.scales import fit_scales
from segdepth.core.calibration import Calibration, CalibrationTargets
from segdepth.core.devices import choose_device
from segdepth.core.digests import json_digest
from segdepth.core.domain import Domain, check_classes
from segdepth.core.errors import SegdepthError
from segdepth.core.essence import fingerprint
from segdepth.core.output import open_run_dir, require_apart
from segdepth.data.check import quick_check
from segdepth.data.dataset import Split
from segdepth.data.layouts import open_dataset
from segdepth.inference.cache import FeatureCache
from segdepth.inference.joining import join
from segdepth.inference.predictor import Predictor, describe, models_of, with_calibration
from segdepth.models.folder import MODEL_FILE, finish_model, open_model
from segdepth.models.members import has_member, write_member
from segdepth.models.model import Model

log = logging.getLogger(__name__)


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
