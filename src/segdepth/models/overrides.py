"""Changing how a model is run: its working size, its number of samples, and its flips and scales."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from segdepth.core.config import parse
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.limits import MAX_SAMPLES
from segdepth.models.model import Model
from segdepth.models.preprocess import FlipsAndScales, Preprocess

log = logging.getLogger(__name__)

WorkingSize = tuple[int, int] | Literal["whole"]


def with_samples(models: Sequence[Model], samples: int) -> list[Model]:
    """Return the models with another number of MC dropout passes."""
    given = argument("samples", samples)
    if not isinstance(samples, int) or not 1 <= samples <= MAX_SAMPLES:
        raise SegdepthError(f"{given}: give a whole number from 1 to {MAX_SAMPLES:,}.")
    if not any(model.is_stochastic for model in models):
        raise SegdepthError(
            f"{given} asks for MC dropout, but the dropout rate of {models[0].name} is 0, "
            "so all samples would be equal. Leave it out, or train with mc_dropout = 0.2."
        )
    return [
        _uncalibrated(replace(model, samples=samples), given) if samples != model.samples else model for model in models
    ]


def with_size(model: Model, size: WorkingSize | None) -> Model:
    """Return the model at another working size. One that took images whole now resizes them; others keep their mode."""
    if size is None:
        return model
    settings = model.preprocess.model_dump() | {"size": size}
    if size == "whole":
        settings = {}
    elif model.preprocess.mode == "whole":
        settings["mode"] = "resize"
    preprocess = parse(Preprocess, settings, "The working size")
    if preprocess == model.preprocess:
        return model
    return _uncalibrated(replace(model, preprocess=preprocess), argument("size"))


def with_augmentation(model: Model, flips: bool | None, scales: Sequence[float] | None) -> Model:
    """Return the model with other flips or scales at test time. None keeps what it has."""
    changes = {name: value for name, value in (("flips", flips), ("scales", scales)) if value is not None}
    augmentation = parse(FlipsAndScales, model.augmentation.model_dump() | changes, "Test-time augmentation")
    if augmentation == model.augmentation:
        return model
    changed = "scales" if augmentation.flips == model.augmentation.flips else "flips"
    return _uncalibrated(replace(model, augmentation=augmentation), argument(changed))


def _uncalibrated(model: Model, change: str) -> Model:
    """Drop a calibration that was fitted to other outputs than the model now gives."""
    if model.calibration:
        log.warning(
            "%s changes the outputs of %s, so its calibration is dropped. Calibrate it again with that setting.",
            change,
            model.name,
        )
    return replace(model, calibration=None, detector=None)
