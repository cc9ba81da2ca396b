"""Preprocessing: the size at which a network sees an image, and the flips and scales at test time."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from segdepth.core.config import Settings
from segdepth.core.devices import is_tracing
from segdepth.models.pillow_resize import resize_like_pillow

MIN_SIDE = 32  # the coarsest stage of a pyramid has one cell for this many pixels
MAX_SIDE = 8192
Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
Scales = Annotated[tuple[Annotated[float, Field(ge=0.25, le=4)], ...], Field(max_length=16)]


class Preprocess(Settings):
    """How an image is resized for the network.

    Attributes:
        mode: `whole` keeps the image's size. `resize` scales it to the area of `size` and keeps its shape.
            `windows` slides a window of `size` over it. `stretch` scales it to exactly `size` with the Pillow filter
            `resample`, as the image processors of transformers do.
        size: Height and width in pixels.
        overlap: The share of a window that the next one covers too.
    """

    mode: Literal["whole", "resize", "windows", "stretch"] = "whole"
    size: tuple[Side, Side] | None = None
    overlap: float = Field(0.25, ge=0, le=0.9)
    resample: int = Field(Image.Resampling.BILINEAR.value, ge=0, le=5)

    @model_validator(mode="after")
    def _has_a_size(self) -> "Preprocess":
        if self.size is None and self.mode != "whole":
            raise ValueError(f"the mode {self.mode!r} needs a size = [height, width]")
        return self

    def working_size(self, height: int, width: int, multiple: int, scale: float = 1) -> tuple[int, int]:
        """Return the size at which the network sees an image. In windows, it is what they slide over."""
        if self.size is not None and self.mode == "stretch":
            height, width = self.size
        if self.size and self.mode == "resize":
            scale *= torch.sym_sqrt(math.prod(self.size) / (height * width))
        return round_side(height * scale, multiple), round_side(width * scale, multiple)

    def prepare(self, images: Tensor, multiple: int, scale: float = 1) -> Tensor:
        """Convert uint8 (B, H, W, 3) to float32 (B, 3, h, w) from 0 to 1, at the working size times `scale`."""
        size = images.shape[1], images.shape[2]
        target = self.working_size(*size, multiple, scale)
        if self.mode == "stretch":
            return to_pixels(self._stretch(images, *target))
        if not isinstance(size[0], torch.SymInt) and target == size:  # an export for any size always resizes
            return to_pixels(images)
        return F.interpolate(to_pixels(images), target, mode="bilinear", align_corners=False, antialias=True)

    def describe(self) -> str:
        """Return the working size in words."""
        if self.size is None or self.mode == "whole":
            return "at the image's own size"
        wording = {"resize": "scaled to the area of", "windows": "in windows of", "stretch": "stretched to"}
        return f"{wording[self.mode]} {self.size[0]}x{self.size[1]} pixels"

    def _stretch(self, images: Tensor, height: int, width: int) -> Tensor:
        """Resize with Pillow's arithmetic, which gives the pixels that such a checkpoint was tested on."""
        resample = Image.Resampling(self.resample)
        if is_tracing() or images.is_cuda:
            return resize_like_pillow(images.int(), height, width, resample)
        resized = [Image.fromarray(image).resize((width, height), resample) for image in images.cpu().numpy()]
        return torch.from_numpy(np.stack([np.asarray(image) for image in resized])).to(images.device)


class FlipsAndScales(Settings):
    """Test-time augmentation. Each pass is one more sample of every member.

    Attributes:
        flips: Whether each pass is repeated on the image mirrored from left to right.
        scales: There is a pass at each of these multiples of the working size.
    """

    flips: bool = False
    scales: Scales = (1.0,)

    @field_validator("scales")
    @classmethod
    def _ascending(cls, scales: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(scales))) or (1.0,)

    @property
    def cost(self) -> float:
        """The pixels of all its passes, relative to those of a single one."""
        return sum(scale**2 for scale in self.scales) * (2 if self.flips else 1)

    def describe(self) -> str:
        """Return the augmentation in words; empty if there is none."""
        parts = ["flips"] if self.flips else []
        if self.scales != (1,):
            parts.append("scales " + ", ".join(f"{scale:g}" for scale in self.scales))
        return " and ".join(parts)


def to_pixels(images: Tensor) -> Tensor:
    """Convert uint8 (B, H, W, 3) to float32 (B, 3, H, W) from 0 to 1."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def round_side(side: float, multiple: int) -> int:
    """Return the nearest length that an encoder takes."""
    return multiple * torch.sym_max(round(side / multiple), math.ceil(MIN_SIDE / multiple))
