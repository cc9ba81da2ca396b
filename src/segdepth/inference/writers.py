"""The files that are written for one prediction."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.inference.predictor import Predictor, calibration_of
from segdepth.storage.arrays import prediction_arrays, write_arrays
from segdepth.storage.files import atomic
from segdepth.viz.overview import draw_overview

FORMAT = 1
_LARGEST = 2**16 - 1


@dataclass(frozen=True)
class Png:
    picture: Image.Image
    texts: dict[str, str] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        info = PngInfo()
        for key, text in {"segdepth format": str(FORMAT), **self.texts}.items():
            info.add_text(key, text)
        with atomic(path) as temporary:
            self.picture.save(temporary, pnginfo=info, compress_level=1)


def labels_png(labels: Tensor, domain: Domain) -> Png:
    """Integer (H, W) with a palette; above 255 classes, as 16-bit grey."""
    if len(domain.classes) > 255:
        return Png(_sixteen_bits(labels))
    picture = Image.fromarray(labels.to(torch.uint8).cpu().numpy())
    colours = [channel for colour in domain.colours for channel in colour]
    picture.putpalette(colours + [0] * (768 - len(colours)))  # a short palette would shrink the bit depth
    return Png(picture)


def mask_png(mask: Tensor) -> Png:
    """Bool (H, W) as 8-bit grey, with 255 for true and 0 for false."""
    return Png(Image.fromarray(mask.to(torch.uint8).mul_(255).cpu().numpy()))


def measure_png(values: Tensor, unit: str, step: float) -> Png:
    """Float (H, W) in `unit` as 16-bit grey, in which one stored value is `step` units."""
    return Png(_sixteen_bits((values / step).round_().clamp_(0, _LARGEST)), {"unit": unit, "step": f"{step:g}"})


def step_for(largest: float, finest: float) -> float:
    """The finest power of ten, from `finest` on, with which 16 bits reach `largest`."""
    return max(finest, 10.0 ** math.ceil(math.log10(max(largest, finest) / _LARGEST)))


def _sixteen_bits(values: Tensor) -> Image.Image:
    return Image.fromarray(values.to(torch.int32).cpu().numpy().astype(np.uint16))


@dataclass(frozen=True)
class Output:
    """
    Attributes:
        write: Takes the file's path. It touches no tensor, so any thread may call it.
        size: The bytes of memory that it holds until then.
        about: What predictions.json says of the file, besides its name.
    """

    write: Callable[[Path], None]
    size: int
    about: dict[str, Any] = field(default_factory=dict)


def kinds_of(predictor: Predictor, *, overview: bool, arrays: bool) -> list[str]:
    """The keys of `naming.ENDINGS` for which each image gets a file."""
    domain = predictor.domain
    kinds = ["labels", "entropy"] * bool(domain.classes) + ["depth", "depth_std"] * domain.has_depth
    if fitted := calibration_of(predictor):
        kinds += ["labels_trusted"] * bool(fitted.class_trust and domain.classes)
        kinds += ["depth_trusted"] * bool(fitted.depth_trust and domain.has_depth)
    return kinds + ["overview"] * overview + ["arrays"] * arrays


def make_outputs(
    id: str, image: Tensor, prediction: Prediction, domain: Domain, kinds: Collection[str]
) -> dict[str, Output]:
    """By kind, for a uint8 (H, W, 3) image and its unbatched prediction."""
    outputs = {}
    if prediction.labels is not None and prediction.entropy is not None:
        outputs["labels"] = _picture(labels_png(prediction.labels, domain))
        outputs["entropy"] = _measure(f"The entropy of the image {id}", prediction.entropy, "nat", 1e-4)
    if domain.depth_range and prediction.depth is not None and prediction.depth_var is not None:
        for kind, values in (("depth", prediction.depth), ("depth_std", prediction.depth_var.sqrt())):
            outputs[kind] = _measure(f"The {kind} of the image {id}", values, "m", 1e-3, domain.depth_range[1])
    for kind in ("labels_trusted", "depth_trusted"):
        if kind in kinds:
            outputs[kind] = _picture(mask_png(getattr(prediction, kind)))
    if "overview" in kinds:
        outputs["overview"] = _picture(Png(draw_overview(image, prediction, domain)))
    if "arrays" in kinds:
        arrays = prediction_arrays(prediction)
        outputs["arrays"] = Output(partial(write_arrays, arrays=arrays), sum(each.nbytes for each in arrays.values()))
    return outputs


def _measure(name: str, values: Tensor, unit: str, finest: float, room: float = 0) -> Output:
    """The step holds `room` and every value, so that nothing is clipped and most images have the same one."""
    largest = float(values.max())  # NaN if any value is
    if not math.isfinite(largest):
        raise SegdepthError(f"{name} is not finite: the model's weights may be damaged.")
    step = step_for(max(largest, room if math.isfinite(room) else 0), finest)
    return _picture(measure_png(values, unit, step), unit=unit, step=step)


def _picture(png: Png, **about: Any) -> Output:
    return Output(png.write, 4 * png.picture.width * png.picture.height, about)  # Pillow's widest pixel
