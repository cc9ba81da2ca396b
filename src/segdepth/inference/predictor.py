"""`Predictor`, and loading one."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.chunked_fusion import fuse
from segdepth.core.devices import choose_device, derive_seed
from segdepth.core.errors import SegdepthError
from segdepth.core.fusion import Sample
from segdepth.core.limits import MAX_SAMPLES
from segdepth.core.prediction import Prediction
from segdepth.data.images import ImageSource, read_image
from segdepth.inference.cache import FeatureCache
from segdepth.inference.ensemble import joint_calibration, joint_domain, share_frozen_encoders, warn_of_twins
from segdepth.inference.samplers import DeepEnsemble, EveryHead, Inputs, McDropout, Sampler, Windows, tiles
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.models.network import Network, predicting
from segdepth.models.preprocess import Preprocess
from segdepth.storage.fingerprint import fingerprint, json_digest
from segdepth.storage.resources import DEFAULT_MODEL

_TURN = RLock()  # one for all, as torch's random state is


@contextmanager
def inference_lock(networks: Iterable[Network]) -> Iterator[None]:
    """One thread at a time, if predicting has to switch the networks' modes or to seed torch."""
    with _TURN:  # also while asking, since another thread's turn makes a network look as if it were in evaluation mode
        if any(one.architecture.mc_dropout or any(module.training for module in one.modules()) for one in networks):
            yield
            return
    yield


log = logging.getLogger(__name__)

# Attention grows with the square of the pixels, so beyond this an image cannot be taken whole.
MAX_WHOLE_PIXELS = 2**24
_FALLBACK = Preprocess(mode="windows", size=(1024, 1024), overlap=0.125)


class Predictor:
    """Gives every pixel of an image a class, a depth and their uncertainties.

    Args:
        models: Networks from `segdepth.build`; several make a deep ensemble. They run on the device that they are
            on, and are left in the mode that they were in. Several threads may share a predictor.
        samples: How many passes a network with MC dropout makes. Default: ten, or what its model records.
        seed: For MC dropout.

    Attributes:
        domain: The names and colours of the classes, and the range of depths that was trained on.
    """

    def __init__(self, *models: Network | Model, samples: int | None = None, seed: int = 0) -> None:
        if not models or not all(isinstance(model, Network | Model) for model in models):
            raise SegdepthError("Predictor takes networks from segdepth.build. For a saved model, use segdepth.load.")
        self._models = [Model.of(model) if isinstance(model, Network) else model for model in models]
        if samples is not None:
            _check_samples(samples, self._models)
            self._models = [replace(model, samples=samples) for model in self._models]
        _check_precision(self._models)
        self._seed = seed
        self.domain = joint_domain(self._models)
        self._calibration = joint_calibration(self._models)
        self._reference = self._models[0].reference if self._calibration and self._calibration.familiarity else None
        warn_of_twins(self._models)

    @property
    def device(self) -> torch.device:
        return self._models[0].members[0].encoder.mean.device

    def __call__(self, image: ImageSource) -> Prediction:
        """Maps at the image's size, on the predictor's device, for a path, a PIL image or a uint8 array (H, W, 3)."""
        return predict_batch(self, read_image(image)[None])[0]

    def batch(self, images: Tensor | np.ndarray) -> Prediction:
        """As a call, with a leading batch axis, for uint8 RGB images (B, H, W, 3). They stay on the device."""
        if not isinstance(images, Tensor | np.ndarray) or images.ndim != 4 or not len(images):
            found = f"the shape {tuple(images.shape)}" if hasattr(images, "shape") else f"a {type(images).__name__}"
            raise SegdepthError(f"batch takes one uint8 tensor or array of shape (B, H, W, 3), and got {found}.")
        return predict_batch(self, torch.stack([read_image(image) for image in images]))

    def _sampler(self, inputs: Inputs) -> Sampler:
        members: list[Sampler] = []
        for model in self._models:
            intake = _intake(model, inputs)
            if intake != model.intake:
                log.warning("%s takes images whole up to 16 megapixels, so this one is taken in windows.", model.name)
            for network in model.members:
                seed = derive_seed(self._seed, len(members))
                members.append(_member_sampler(network, intake, model.samples, seed))
        return DeepEnsemble(members)

    def _signature(self, inputs: Inputs) -> Tensor:
        intake, encoder = _intake(self._models[0], inputs), self._models[0].members[0].encoder
        with predicting(encoder):
            if intake.mode != "windows":
                return inputs.pooled_features(intake, encoder)
            assert intake.size is not None
            windows = (inputs.window(*tile) for tile in tiles(inputs, intake.size, intake.overlap))
            return torch.stack([window.pooled_features(Preprocess(), encoder) for window in windows]).mean(0)


def load(
    *models: str | Path, device: str | torch.device = "auto", samples: int | None = None, seed: int = 0
) -> Predictor:
    """A predictor for saved models; several make a deep ensemble.

    Args:
        models: Each a model folder, a bundled model's name, or a SegFormer checkpoint of transformers (a folder or
            a hub name). Default: the bundled model for indoor scenes.
        device: auto, cpu, cuda, cuda:N or mps.
        samples, seed: As for `Predictor`.
    """
    for name in models:
        if not isinstance(name, str | Path):
            raise SegdepthError(f"load takes a name or a path for each model, and got a {type(name).__name__}.")
    target = choose_device(device)
    opened = [open_model(name) for name in models or (DEFAULT_MODEL,)]
    if len(opened) > 1:
        share_frozen_encoders(opened)
    predictor = Predictor(*opened, samples=samples, seed=seed)
    for model in opened:
        for member in model.members:
            member.to(target)
    return predictor


# What follows serves the layers above; it is no part of Predictor because that class's surface is public.


@torch.no_grad()
def draw_samples(predictor: Predictor, images: Tensor, cache: FeatureCache | None = None) -> Iterator[Sample]:
    """Every sample for uint8 (B, H, W, 3), one at a time."""
    inputs = Inputs(images.to(predictor.device), cache)
    yield from predictor._sampler(inputs)(inputs)


@torch.no_grad()
def predict_batch(predictor: Predictor, images: Tensor, cache: FeatureCache | None = None) -> Prediction:
    inputs, calibration = Inputs(images.to(predictor.device), cache), predictor._calibration
    unfamiliarity = None
    with inference_lock(member for model in predictor._models for member in model.members):
        fused = fuse(predictor._sampler(inputs)(inputs), (images.shape[1], images.shape[2]), calibration)
        if predictor._reference:
            predictor._reference = predictor._reference.to(predictor.device)  # the networks may have been moved
            unfamiliarity = predictor._reference.unfamiliarity(predictor._signature(inputs))
    return replace(fused, unfamiliarity=unfamiliarity, calibration=calibration)


@torch.no_grad()
def signatures(predictor: Predictor, images: Tensor, cache: FeatureCache | None = None) -> Tensor:
    """float32 (B, C) for uint8 (B, H, W, 3), from the first member's encoder alone and without dropout."""
    return predictor._signature(Inputs(images.to(predictor.device), cache))


def with_calibration(predictor: Predictor, calibration: Calibration) -> Predictor:
    """The same networks under another temperature and variance scale."""
    changed = copy(predictor)
    changed._calibration, changed._reference = calibration, None
    return changed


def calibration_of(predictor: Predictor) -> Calibration | None:
    """The one in force: none for several models."""
    return predictor._calibration


def models_of(predictor: Predictor) -> Sequence[Model]:
    return predictor._models


def describe(predictor: Predictor) -> dict[str, str]:
    """For results: its `name`, its `method` in words, and a `digest` of all that shapes its answers."""
    models, domain = predictor._models, predictor.domain
    methods = ", ".join(dict.fromkeys(model.method for model in models))
    calibration = predictor._calibration and fingerprint(predictor._calibration)
    members = [
        [
            member.digest(),
            fingerprint(model.intake),
            [model.samples, predictor._seed] if member.architecture.mc_dropout else [],
        ]
        for model in models
        for member in model.members
    ]
    return {
        "name": " + ".join(model.name for model in models),
        "method": methods if len(models) == 1 else f"deep ensemble of {len(models)} models ({methods})",
        "digest": json_digest([members, calibration, domain.classes, domain.colours, domain.depth_range], 20),
    }


def _check_samples(samples: object, models: Sequence[Model]) -> None:
    if not isinstance(samples, int) or not 1 <= samples <= MAX_SAMPLES:
        raise SegdepthError(f"samples = {samples!r}: give a whole number from 1 to {MAX_SAMPLES:,}.")
    if not any(member.architecture.mc_dropout for model in models for member in model.members):
        raise SegdepthError(
            f"samples = {samples} asks for MC dropout, but the dropout rate of {models[0].name} is 0, "
            "so all samples would be equal. Leave it out, or train with mc_dropout = 0.2."
        )
    if len(models) == 1 and models[0].calibration and samples != models[0].samples:
        log.warning(
            "%s was calibrated with %d samples, so its promises do not hold for %d. Calibrate it with --samples %d.",
            *(models[0].name, models[0].samples, samples, samples),
        )


def _check_precision(models: Sequence[Model]) -> None:
    for dtype in (member.encoder.mean.dtype for model in models for member in model.members):
        if dtype.itemsize < 4:
            raise SegdepthError(f"The network is in {dtype}. Keep it in float32, and predict inside torch.autocast.")


def _intake(model: Model, inputs: Inputs) -> Preprocess:
    too_large = inputs.images.shape[1] * inputs.images.shape[2] > MAX_WHOLE_PIXELS
    return _FALLBACK if model.intake.mode == "whole" and too_large else model.intake


def _member_sampler(network: Network, intake: Preprocess, samples: int, seed: int) -> Sampler:
    if intake.mode == "windows":
        assert intake.size is not None
        return Windows(_member_sampler(network, Preprocess(), samples, seed), intake.size, intake.overlap)
    if network.architecture.mc_dropout:
        return McDropout(network, intake, samples, seed)
    return EveryHead(network, intake)
