"""How a model takes an image."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor

from segdepth.core.config import Settings

MIN_SIDE = 32  # the coarsest stage of a pyramid has one cell for this many pixels
Side = Annotated[int, Field(ge=MIN_SIDE, le=8192)]


class Preprocess(Settings):
    """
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

    def working_size(self, height: int, width: int, multiple: int) -> tuple[int, int]:
        """The size at which the network sees an image; in windows, the size of what they slide over."""
        if self.size is not None and self.mode == "stretch":
            height, width = self.size
        scale = math.sqrt(math.prod(self.size) / (height * width)) if self.size and self.mode == "resize" else 1
        return round_side(height * scale, multiple), round_side(width * scale, multiple)

    def prepare(self, images: Tensor, multiple: int) -> Tensor:
        """uint8 (B, H, W, 3) to float32 (B, 3, h, w) from 0 to 1, at the working size."""
        height, width = self.working_size(images.shape[1], images.shape[2], multiple)
        if self.mode == "stretch":
            # Only Pillow itself gives the very pixels that such a checkpoint was tested on.
            resized = [Image.fromarray(image).resize((width, height), self.resample) for image in images.cpu().numpy()]
            images = torch.from_numpy(np.stack([np.asarray(image) for image in resized])).to(images.device)
        pixels = to_pixels(images)
        if pixels.shape[-2:] == (height, width):
            return pixels
        return F.interpolate(pixels, (height, width), mode="bilinear", align_corners=False, antialias=True)


def to_pixels(images: Tensor) -> Tensor:
    """uint8 (B, H, W, 3) to float32 (B, 3, H, W) from 0 to 1."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def round_side(side: float, multiple: int) -> int:
    """The nearest length that an encoder takes."""
    return multiple * max(round(side / multiple), math.ceil(MIN_SIDE / multiple))
