"""`Predictor`, the public face of a model, and `load`."""

import os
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
from segdepth.data.images import ImageSource, read_image
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine, WorkingSize, open_engine
from segdepth.models.ensemble import join
from segdepth.models.folder import MODEL_FILE, save_model
from segdepth.models.member import Member
from segdepth.models.model import Model
from segdepth.storage.run_dir import open_run_dir


class Predictor:
    """Gives every pixel of an image a class, a depth and their uncertainties.

    Args:
        models: Networks from `segdepth.build`; several make a deep ensemble. They run on the device that they are
            on, and are left in the mode that they were in. Several threads may share a predictor.
        samples: How many passes a network with MC dropout makes. Default: ten, or what its model records.
        seed: For MC dropout.

    Attributes:
        engine: Internal. It does the work.
    """

    def __init__(self, *models: Member | Model, samples: int | None = None, seed: int = 0) -> None:
        if not models or not all(isinstance(model, Member | Model) for model in models):
            raise SegdepthError("Predictor takes networks from segdepth.build. For a saved model, use segdepth.load.")
        self.engine = Engine([Model.of(each) if isinstance(each, Member) else each for each in models], samples, seed)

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
    def __call__(self, image: ImageSource, *, bits: int | None = None) -> Prediction: ...
    @overload
    def __call__(
        self, image: list[ImageSource] | tuple[ImageSource, ...], *, bits: int | None = None
    ) -> list[Prediction]: ...
    def __call__(self, image: Any, *, bits: int | None = None) -> Prediction | list[Prediction]:
        """Predict an image, or each of a list of images. The maps have the image's size.

        Args:
            image: A path, an open file, a PIL image, or an array or tensor shaped (H, W, 3), (3, H, W) or (H, W).
            bits: How many bits the camera fills, if it stores fewer than 16 in a 16-bit image.
        """

        def read(source: ImageSource) -> Example:
            return Example("", read_image(source) if bits is None else read_image(source, bits=bits))

        if not isinstance(image, list | tuple):
            return self.engine.predict(Batch.of([read(image)]))[0]
        examples = track(read_ahead(read, image), "Predicting", len(image))
        return [prediction for _, prediction in self.engine.predict_each(examples)]

    def batch(self, images: Tensor | np.ndarray) -> Prediction:
        """Predict uint8 RGB images (B, H, W, 3) at once. The maps have a leading batch axis."""
        if not isinstance(images, Tensor | np.ndarray) or images.ndim != 4 or not len(images):
            found = f"the shape {tuple(images.shape)}" if hasattr(images, "shape") else f"a {type(images).__name__}"
            raise SegdepthError(f"batch takes one uint8 tensor or array of shape (B, H, W, 3), and got {found}.")
        return self.engine.predict(Batch(torch.stack([read_image(image) for image in images])))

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


def load(
    *models: str | os.PathLike[str],
    device: str | torch.device = "auto",
    samples: int | None = None,
    seed: int = 0,
    size: WorkingSize | None = None,
) -> Predictor:
    """Return a predictor for saved models. Several make a deep ensemble.

    Args:
        models: Each a model folder, a bundled model's name, or a SegFormer checkpoint of transformers (a folder or
            a hub name). Default: the bundled model for indoor scenes.
        device: auto, cpu, cuda, cuda:N or mps.
        samples, seed: As for `Predictor`.
        size: Another working size as (height, width), or "whole" for each image's own. Default: the model's.
    """
    for name in models:
        if not isinstance(name, str | os.PathLike):
            raise SegdepthError(f"load takes a name or a path for each model, and got a {type(name).__name__}.")
    names = [os.fspath(name) for name in models]
    return Predictor.from_engine(open_engine(names, device=device, samples=samples, seed=seed, size=size))
