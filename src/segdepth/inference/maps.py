"""A prediction's maps as PNG files. They are rounded on their device; compressing them is left to `Png.write`."""

import math
from dataclasses import dataclass, field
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
