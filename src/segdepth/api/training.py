"""`train`, `calibrate` and `distill`: the public functions that return a new predictor."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from segdepth.calibration.calibrate import calibrate_model, find_frames, kept_calibration
from segdepth.core.calibration import CalibrationTargets
from segdepth.core.config import as_changes
from segdepth.core.devices import choose_device
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.limits import check_class_limit
from segdepth.data.layouts import Data, open_dataset
from segdepth.inference.engine import Engine
from segdepth.inference.predictor import Predictor
from segdepth.models.ensemble import join
from segdepth.models.folder import MODEL_FILE, open_model, save_model
from segdepth.models.model import Model
from segdepth.storage.fingerprint import fingerprint, json_digest
from segdepth.storage.run_dir import open_run_dir, require_apart
from segdepth.training.distillation.distill import distill as distill_model
from segdepth.training.recipe import read_recipe
from segdepth.training.run import holds_model
from segdepth.training.train import train as train_model

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def train(
    recipe: PathLike,
    data: Data,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    *,
    split: str = "train",
    classes: int | Sequence[str] | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Predictor:
    """Train a model or an ensemble, and return its predictor.

    Args:
        recipe: A TOML file, or the name of a shipped recipe such as "own-data".
        data: A dataset's folder, or a sequence of dicts with `image` and any of `labels` (void is 255), `depth` in
            metres and `id`.
        settings: Overrides of the recipe's keys, dotted or nested: `{"epochs": 2, "optimizer.clip": 1}`.
        out: A folder for the model, its log and its checkpoints. The same call then resumes the work. Without it,
            nothing is written outside the feature cache.
        split: The split of a dataset's folder to train on.
        classes: The names or the number of the classes of a sequence. Default: those of the recipe's `init` model,
            or else numbers up to the highest label.
        device: auto, cpu, cuda, cuda:N or mps.
        overwrite: Whether to replace another model in `out`, once the new one is complete.
    """
    model = train_model(
        read_recipe(_path(recipe, "recipe"), _changes(settings)),
        data,
        _out(out),
        split=split,
        classes=_class_names(classes),
        device=device,
        overwrite=overwrite,
    )
    return _predictor(model, choose_device(device))


def calibrate(
    predictor: Predictor,
    data: Data,
    split: str | None = None,
    level: float = 0.9,
    risk: float = 0.1,
    per_class: bool = False,
    *,
    class_risk: float | None = None,
    depth_risk: float | None = None,
    zoom_risk: float | None = None,
    false_alarms: float = 0.05,
    cache: bool = True,
    check: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Predictor:
    """Return a calibrated predictor with the same weights. A task without truth in `data` keeps its calibration.

    Args:
        predictor: It is not changed, and the work runs on its device.
        data: As for `train`.
        split: A split that the model was not trained on. Default: the model's own calibration frames, or all of a
            sequence.
        level: The share of an image's pixels that class sets and depth intervals cover, on average.
        risk: The share of the trusted pixels that may be wrong: of the depths, and of each predicted class.
        per_class: Whether the class sets reach `level` for each true class, and not only over all pixels.
        class_risk, depth_risk: `risk` for one task alone.
        zoom_risk: A higher risk for longer lenses through which few depths would be trusted otherwise.
        false_alarms: The share of ordinary images that may be called unfamiliar.
        cache: Whether a frozen encoder's features are kept in the feature cache.
        check: False calibrates a depth that is clearly not in metres, instead of refusing it.
        out, overwrite: As for `train`.
    """
    engine, destination = _engine(predictor), _out(out)
    _check_shares(level=level, false_alarms=false_alarms)
    _check_shares(risk=risk, class_risk=class_risk, depth_risk=depth_risk, zoom_risk=zoom_risk)
    targets = CalibrationTargets(
        level=level,
        class_risk=class_risk or risk,
        depth_risk=depth_risk or risk,
        zoom_risk=zoom_risk or 0,
        false_alarms=false_alarms,
        per_class=bool(per_class),
    )
    if destination:
        require_apart(destination, [model.source for model in engine.models])
    uncalibrated = join(engine.models)
    model = engine.models[0] if len(engine.models) == 1 else uncalibrated
    held, training = find_frames(model, open_dataset(data, domain=model.domain), split)
    log.info("Calibrating on %d frames.", len(held.frames))
    if model.recipe.get("calibrate"):
        model = replace(model, recipe={**model.recipe, "calibration": targets.model_dump()})
    fit = partial(calibrate_model, model, held, training, targets, seed=engine.seed, cache=cache, check=check)
    if destination is None:
        return _predictor(fit(), engine.device, engine.seed)

    settings = {
        "model": Engine([uncalibrated], seed=engine.seed).describe()["digest"],
        "frames": held.content,
        "training frames": json_digest(training.ids if training else None),
        **fingerprint(targets),
    }
    # Asked before the key below is added: a model that segdepth 0.1 stored lacks it, and counts as done.
    if overwrite or not holds_model(destination, "calibrate", settings):
        if kept := kept_calibration(model, held):
            settings["the kept calibration's digest"] = json_digest(fingerprint(kept))
        with open_run_dir(destination, "calibrate", settings, overwrite=overwrite) as folder:
            if not folder.has(MODEL_FILE):
                save_model(fit(), folder)
    return _predictor(open_model(destination, model.members), engine.device, engine.seed)


def distill(
    predictor: Predictor,
    data: Data,
    out: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    split: str = "train",
    unlabelled: PathLike | Sequence[PathLike] = (),
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Predictor:
    """Train one network to predict in a single pass what `predictor` does, and return its predictor.

    Args:
        predictor: The teacher. It is not changed.
        data, out, split, overwrite: As for `train`. Examples need no ground truth.
        recipe: The student's. Default: the teacher's.
        settings: Overrides of that recipe's keys, and of those under `distill`.
        unlabelled: Further image files to learn from, or folders of them.
        device: Default: the teacher's.
    """
    engine = _engine(predictor)
    target = engine.device if device is None else choose_device(device)
    sources = [unlabelled] if isinstance(unlabelled, str | os.PathLike) else unlabelled
    model = distill_model(
        engine.models,
        data,
        _out(out),
        recipe=None if recipe is None else _path(recipe, "recipe"),
        changes=_changes(settings),
        split=split,
        unlabelled=[_path(source, "unlabelled") for source in sources],
        device=target,
        overwrite=overwrite,
    )
    return _predictor(model, target)


def _predictor(model: Model, device: torch.device, seed: int = 0) -> Predictor:
    return Predictor.from_engine(Engine([model], seed=seed).to(device))


def _engine(predictor: object) -> Engine:
    """Return a predictor's engine, and refuse anything that is not a `Predictor`."""
    if not isinstance(predictor, Predictor):
        raise SegdepthError(
            f"`predictor` is a {type(predictor).__name__}. Give a Predictor from segdepth.load or segdepth.wrap."
        )
    return predictor.engine


def _path(value: object, name: str) -> Path:
    """Convert the argument `name` to a `Path`, and refuse any other type."""
    if not isinstance(value, str | os.PathLike):
        raise SegdepthError(f"{argument(name)} takes a name or a path, and got a {type(value).__name__}.")
    return Path(value)


def _out(out: object) -> Path | None:
    return None if out is None else _path(out, "out")


def _changes(settings: object) -> list[str]:
    """Convert the argument `settings` to a list of `key=value` overrides."""
    if settings is not None and not isinstance(settings, Mapping):
        raise SegdepthError(f'settings= takes a dict such as {{"epochs": 2}}, and got a {type(settings).__name__}.')
    return list(as_changes(settings or {}))


def _class_names(classes: object) -> tuple[str, ...]:
    if classes is None:
        return ()
    if isinstance(classes, int):
        check_class_limit(classes, argument("classes"))
        classes = [str(index) for index in range(classes)]
    names = tuple(map(str, classes)) if isinstance(classes, list | tuple) else ()
    if len(names) < 2 or len(set(names)) < len(names):
        raise SegdepthError(f"{argument('classes')} takes a count of two or more, or a list of as many distinct names.")
    return names


def _check_shares(**shares: object) -> None:
    for name, share in shares.items():
        if share is not None and not (isinstance(share, Real) and 0 < float(share) < 1):
            raise SegdepthError(f"{argument(name, share)} is not a share. Give a number between 0 and 1.")
