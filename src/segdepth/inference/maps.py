"""A prediction's maps as PNG files."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.files import atomic

FORMAT = 1
_LARGEST = 2**16 - 1


def write_labels(path: Path, labels: Tensor, domain: Domain) -> None:
    """Integer (H, W) as a palette PNG; above 255 classes, as 16-bit grey."""
    if len(domain.classes) > 255:
        picture = Image.fromarray(labels.to(torch.int32).cpu().numpy().astype(np.uint16))
    else:
        picture = Image.fromarray(labels.to(torch.uint8).cpu().numpy())
        colours = [channel for colour in domain.colours for channel in colour]
        picture.putpalette(colours + [0] * (768 - len(colours)))  # a short palette would shrink the bit depth
    _save(path, picture, {})


def write_mask(path: Path, mask: Tensor) -> None:
    """Bool (H, W) as an 8-bit grey PNG with 255 for true and 0 for false."""
    _save(path, Image.fromarray(mask.to(torch.uint8).mul_(255).cpu().numpy()), {})


def write_measure(path: Path, values: Tensor, unit: str, finest: float, room: float = 0) -> float:
    """Float (H, W) as a 16-bit PNG. Returns the step: how many `unit`s one stored value is.

    The step is the finest power of ten, from `finest` on, that holds `room` and every value, so nothing is clipped.
    """
    largest = max(float(values.max()), room if math.isfinite(room) else 0, finest)
    step = max(finest, 10.0 ** math.ceil(math.log10(largest / _LARGEST)))
    stored = (values / step).round_().clamp_(0, _LARGEST).to(torch.int32).cpu().numpy().astype(np.uint16)
    _save(path, Image.fromarray(stored), {"unit": unit, "step": f"{step:g}"})
    return step


def _save(path: Path, picture: Image.Image, texts: dict[str, str]) -> None:
    info = PngInfo()
    for key, text in {"segdepth format": str(FORMAT), **texts}.items():
        info.add_text(key, text)
    with atomic(path) as temporary:
        picture.save(temporary, pnginfo=info, compress_level=1)
