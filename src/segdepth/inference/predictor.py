"""`Predictor`, the public face of a model, and `load`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.cameras import CameraChoice, CameraLike
from segdepth.data.images import ImageSource, read_image, read_photo
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine, open_engine
from segdepth.inference.known_depth import DEFAULT_NOISE, apply_known_depth, apply_to_batch
from segdepth.inference.measurements import KnownDepth
from segdepth.inference.stream import predict_stream
from segdepth.models.ensemble import join
from segdepth.models.folder import MODEL_FILE, save_model
from segdepth.models.member import Member
from segdepth.models.model import Model
from segdepth.models.overrides import WorkingSize, with_augmentation
from segdepth.storage.run_dir import open_run_dir


class Predictor:
    """Gives every pixel of an image a class, a depth and their uncertainties.

    Args:
        models: Networks from `segdepth.build`; several make a deep ensemble. They run on the device that they are
            on, and are left in the mode that they were in. Several threads may share a predictor.
        samples: How many passes a network with MC dropout makes. Default: ten, or what its model records.
        seed: For MC dropout.
        flips: Also predict the mirrored image, as one more sample. Default: what the model records.
        scales: Predict at each of these multiples of the working size, likewise.

    Attributes:
        engine: Internal. It does the work.
    """

    def __init__(
        self,
        *models: Member | Model,
        samples: int | None = None,
        seed: int = 0,
        flips: bool | None = None,
        scales: Sequence[float] | None = None,
    ) -> None:
        if not models or not all(isinstance(model, Member | Model) for model in models):
            raise SegdepthError(
                "Predictor takes networks from segdepth.build. "
                "For a saved model use segdepth.load, and for any other module or function segdepth.wrap."
            )
        whole = [Model.of(each) if isinstance(each, Member) else each for each in models]
        self.engine = Engine([with_augmentation(model, flips, scales) for model in whole], samples, seed)

    @classmethod
    def from_engine(cls, engine: Engine) -> "Predictor":
        """Wrap an engine. Internal."""
        predictor = cls.__new__(cls)
        predictor.engine = engine
        return predictor

    @property
    def domain(self) -> Domain:
        """The model's `classes` (names), `colours` (RGB) and `depth_range` (metres)."""
        return self.engine.domain

    @property
    def device(self) -> torch.device:
        """Where the networks and the predicted maps are."""
        return self.engine.device

    @overload
    def __call__(
        self,
        image: ImageSource,
        *,
        camera: CameraLike | None = None,
        fov: float | None = None,
        known_depth: KnownDepth | None = None,
        known_depth_noise: float = DEFAULT_NOISE,
        bits: int | None = None,
    ) -> Prediction: ...
    @overload
    def __call__(
        self,
        image: list[ImageSource] | tuple[ImageSource, ...],
        *,
        camera: CameraLike | None = None,
        fov: float | None = None,
        known_depth: Sequence[KnownDepth | None] | KnownDepth | None = None,
        known_depth_noise: float = DEFAULT_NOISE,
        bits: int | None = None,
    ) -> list[Prediction]: ...
    def __call__(
        self,
        image: Any,
        *,
        camera: CameraLike | None = None,
        fov: float | None = None,
        known_depth: Any = None,
        known_depth_noise: float = DEFAULT_NOISE,
        bits: int | None = None,
    ) -> Prediction | list[Prediction]:
        """Predict an image, or each of a list of images. The maps have the image's size.

        Args:
            image: A path, an open file, a PIL image, or an array or tensor shaped (H, W, 3), (3, H, W) or (H, W).
            camera: A `Camera`, a camera file or a 3×3 matrix. Default: from `fov`, or else from a photo's EXIF tags.
            fov: The horizontal field of view in degrees.
            known_depth: float (H, W), metres along the optical axis, with 0 or NaN where nothing was measured. The
                depth, its variance and its trust then account for them. For a list of images, one map or None each.
            known_depth_noise: The standard deviation of a measurement, as a share of its depth.
            bits: How many bits the camera fills, if it stores fewer than 16 in a 16-bit image.
        """
        cameras = CameraChoice(camera, fov)

        def read(source: ImageSource) -> Example:
            pixels, exif_camera = read_photo(source, bits)
            return Example("", pixels, camera=cameras.for_image(pixels.shape[0], pixels.shape[1], exif_camera))

        if not isinstance(image, list | tuple):
            prediction = self.engine.predict(Batch.of([read(image)]))[0]
            return prediction if known_depth is None else apply_known_depth(prediction, known_depth, known_depth_noise)
        _check_one_map_each(known_depth, len(image))
        examples = track(read_ahead(read, image), "Predicting", len(image))
        predictions = (prediction for _, prediction in self.engine.predict_each(examples))
        return list(_with_known_depths(predictions, known_depth, known_depth_noise))

    def batch(
        self,
        images: Tensor | np.ndarray,
        *,
        camera: CameraLike | None = None,
        fov: float | None = None,
        known_depth: KnownDepth | None = None,
        known_depth_noise: float = DEFAULT_NOISE,
    ) -> Prediction:
        """Predict uint8 RGB images (B, H, W, 3) of one camera at once. The maps have a leading batch axis.

        The other arguments are as for one image, but `known_depth` is (B, H, W).
        """
        if not isinstance(images, Tensor | np.ndarray) or images.ndim != 4 or not len(images):
            found = f"the shape {tuple(images.shape)}" if hasattr(images, "shape") else f"a {type(images).__name__}"
            raise SegdepthError(f"batch takes one uint8 tensor or array of shape (B, H, W, 3), and got {found}.")
        _check_one_map_each(known_depth, len(images))
        pixels = torch.stack([read_image(image) for image in images])
        chosen = CameraChoice(camera, fov).for_image(pixels.shape[1], pixels.shape[2])
        prediction = self.engine.predict(Batch(pixels, camera=chosen))
        return prediction if known_depth is None else apply_to_batch(prediction, list(known_depth), known_depth_noise)

    def stream(
        self,
        source: str | os.PathLike[str] | Iterable[ImageSource],
        *,
        camera: CameraLike | None = None,
        fov: float | None = None,
        known_depth: Iterable[KnownDepth | None] | None = None,
        known_depth_noise: float = DEFAULT_NOISE,
        bits: int | None = None,
    ) -> Iterator[Prediction]:
        """Yield the prediction for each frame of a video file, or of any iterable of images, such as a live camera.

        Memory does not grow with the length. A video's frames carry their timestamp in `seconds`. The other arguments
        are as for one image, but `known_depth` is an iterable with one map or None for each frame.
        """
        if known_depth is not None and (not isinstance(known_depth, Iterable) or getattr(known_depth, "ndim", 3) != 3):
            raise SegdepthError(
                "stream takes an iterable for known_depth=, with one map (H, W) or None for each frame."
            )
        predictions = predict_stream(self.engine, source, CameraChoice(camera, fov), bits)
        return _with_known_depths(predictions, known_depth, known_depth_noise)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a model folder that `segdepth.load` and every command read, with the calibration if there is one.

        Args:
            overwrite: Replace another model in `folder`. It stays whole until this one is complete.
        """
        models = self.engine.models
        model = models[0] if len(models) == 1 else join(models)
        with open_run_dir(
            Path(folder), "save", {"model": self.engine.describe()["digest"]}, overwrite=overwrite
        ) as out:
            if not out.has(MODEL_FILE):
                save_model(model, out)

    def __repr__(self) -> str:
        models, state = self.engine.models, "calibrated" if self.engine.calibration else "not calibrated"
        names, methods = " + ".join(model.name for model in models), ", ".join({model.method: 0 for model in models})
        return f"Predictor({names}: {self.domain.tasks}, {methods}, {state}, on {self.device})"


def _check_one_map_each(known_depth: Any, images: int) -> None:
    is_stack = isinstance(known_depth, list | tuple) or getattr(known_depth, "ndim", None) == 3
    if known_depth is not None and not (is_stack and len(known_depth) == images):
        raise SegdepthError(f"known_depth= needs one map (H, W) for each of the {images} images, in a list or stacked.")


def _with_known_depths(
    predictions: Iterable[Prediction], known_depth: Iterable[KnownDepth | None] | None, noise: float
) -> Iterator[Prediction]:
    maps = repeat(None) if known_depth is None else iter(known_depth)
    for index, prediction in enumerate(predictions):
        try:
            known = next(maps)
        except StopIteration:
            raise SegdepthError(f"known_depth= ended after {index} frames. Give a map or None for each.") from None
        yield prediction if known is None else apply_known_depth(prediction, known, noise)


def load(
    *models: str | os.PathLike[str],
    device: str | torch.device = "auto",
    samples: int | None = None,
    seed: int = 0,
    size: WorkingSize | None = None,
    flips: bool | None = None,
    scales: Sequence[float] | None = None,
    fast: bool = False,
) -> Predictor:
    """Return a predictor for saved models. Several make a deep ensemble.

    Args:
        models: Each a model folder, a bundled model's name, or a transformers checkpoint for segmentation or depth (a
            folder or a hub name). Default: the bundled model for indoor scenes.
        device: auto, cpu, cuda, cuda:N or mps.
        samples, seed: As for `Predictor`.
        size: Another working size as (height, width), or "whole" for each image's own. Default: the model's.
        flips, scales: As for `Predictor`. Changing them, the size or the samples drops a calibration.
        fast: On a GPU, predict in float16. On CUDA, also compile each image size that repeats, in a minute or more.
    """
    for name in models:
        if not isinstance(name, str | os.PathLike):
            raise SegdepthError(f"load takes a name or a path for each model, and got a {type(name).__name__}.")
    names = [os.fspath(name) for name in models]
    engine = open_engine(
        names, device=device, samples=samples, seed=seed, size=size, flips=flips, scales=scales, fast=fast
    )
    return Predictor.from_engine(engine)
