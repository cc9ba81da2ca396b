"""Geometry: the transform of an image with its ground truth and camera, and bilinear resizing of predicted maps."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.example import VOID, Example, nearest

BORDER_SHARE = 0.02  # of each side: enough to remove a border or a watermark at the very edge


@dataclass(frozen=True)
class Transform:
    """Resizes an example, then crops or pads it, then flips it. Every pair is (vertical, horizontal), in pixels.

    Before the flip, a point at `p` in the source, measured from the image's corner, lands at `p * scale + offset`.

    Attributes:
        source: The size of the example.
        resized: Its size after resizing.
        size: The size of the result.
        offset: Where the resized image's top left corner lies in the result: negative crops, positive pads.
        flip: Whether the result is mirrored from left to right.
    """

    source: tuple[int, int]
    resized: tuple[int, int]
    size: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    flip: bool = False

    @classmethod
    def resize(cls, source: tuple[int, int], size: tuple[int, int]) -> Self:
        """Return the transform that only resizes."""
        return cls(source, resized=size, size=size)

    @classmethod
    def centre_crop(cls, source: tuple[int, int], size: tuple[int, int]) -> Self:
        """Return the transform that only cuts out the middle."""
        return cls(source, source, size, offset=(-((source[0] - size[0]) // 2), -((source[1] - size[1]) // 2)))

    @property
    def scale(self) -> tuple[float, float]:
        return self.resized[0] / self.source[0], self.resized[1] / self.source[1]

    @property
    def content(self) -> tuple[slice, slice]:
        """The rows and columns of the result that show the image. The rest is padding."""
        rows, columns = self._target(0), self._target(1)
        if self.flip:
            columns = slice(self.size[1] - columns.stop, self.size[1] - columns.start)
        return rows, columns

    def __call__(self, example: Example) -> Example:
        """Return the transformed example. Padding is black, void and of unknown depth.

        The image is resized bilinearly, with antialiasing. Labels and depth are copied from the nearest pixel, so
        sparse depth gains no values between its points.
        """
        labels = None if example.labels is None else self._place(self._resize_truth(example.labels), VOID)
        depth = None if example.depth is None else self._place(self._resize_truth(example.depth), 0)
        image = self._place(self._resize_image(example.image), 0)
        camera = example.camera and self._move_camera(example.camera)
        return replace(example, image=image, labels=labels, depth=depth, camera=camera)

    def _move_camera(self, camera: Camera) -> Camera:
        moved = camera.resized(*self.resized).cropped(-self.offset[0], -self.offset[1], *self.size)
        return moved.flipped() if self.flip else moved

    def _visible(self, axis: int) -> slice:
        """Return the part of the resized image that the crop keeps."""
        return slice(max(0, -self.offset[axis]), min(self.resized[axis], self.size[axis] - self.offset[axis]))

    def _target(self, axis: int) -> slice:
        """Return where that part lies in the result, before the flip."""
        visible = self._visible(axis)
        return slice(visible.start + self.offset[axis], visible.stop + self.offset[axis])

    def _resize_image(self, image: Tensor) -> Tensor:
        rows, columns = self._visible(0), self._visible(1)
        top, bottom = (row * self.source[0] / self.resized[0] for row in (rows.start, rows.stop))
        left, right = (column * self.source[1] / self.resized[1] for column in (columns.start, columns.stop))
        size = columns.stop - columns.start, rows.stop - rows.start
        resized = Image.fromarray(image.numpy()).resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
        return torch.from_numpy(np.array(resized))

    def _resize_truth(self, truth: Tensor) -> Tensor:
        for axis in (0, 1):
            truth = truth.index_select(axis, nearest(self.source[axis], self.resized[axis])[self._visible(axis)])
        return truth

    def _place(self, visible: Tensor, padding: int) -> Tensor:
        """Pad the visible part to the output size, and apply the flip."""
        result = visible.new_full((*self.size, *visible.shape[2:]), padding)
        result[self._target(0), self._target(1)] = visible
        return result.flip(1) if self.flip else result


def upsample(maps: Tensor, size: tuple[int, int], rows: slice | None = None) -> Tensor:
    """Resize float maps (B, C, h, w) bilinearly to `size`, corners not aligned. With `rows`, return only those."""
    if maps.shape[-2:] == size:
        return maps[..., rows or slice(None), :]
    if rows is None or rows.stop - rows.start == size[0]:
        return F.interpolate(maps, size, mode="bilinear", align_corners=False)
    if maps.shape[-2] == size[0]:
        return upsample(maps[..., rows, :], (rows.stop - rows.start, size[1]))
    sources, weights = (part[rows] for part in taps(maps.shape[-2], size[0]))
    first, stop = int(sources[0, 0]), int(sources[-1, 1]) + 1
    part = upsample(maps[..., first:stop, :], (stop - first, size[1]))
    above, below = (part.index_select(2, index) for index in (sources - first).to(maps.device).unbind(1))
    return above.lerp_(below, weights[:, 1:].to(maps.device, maps.dtype))


def upsample_channels_last(maps: Tensor, size: tuple[int, int], rows: slice | None = None) -> Tensor:
    """Return what `upsample` does, as (B, H, W, C)."""
    if not torch.compiler.is_exporting():
        return upsample(maps.contiguous(memory_format=torch.channels_last), size, rows).movedim(1, -1)
    # One axis at a time, with no transpose at full size: ONNX runtimes would move the channels back to the front.
    batch, channels = maps.shape[:2]
    wide = upsample(maps.movedim(1, -1), (size[1], channels)).flatten(2)
    return upsample(wide[:, None], (size[0], wide.shape[2]), rows).reshape(batch, -1, size[1], channels)


@lru_cache(64)
@torch.inference_mode(False)  # the cached tensors may be used under autograd later
def taps(length: int, resized: int) -> tuple[Tensor, Tensor]:
    """Return each output position's two inputs (int64) and their weights (float32): both (resized, 2), on the CPU."""
    centres = torch.arange(resized, dtype=torch.float64, device="cpu") + 0.5
    positions = (centres * (length / resized) - 0.5).clamp(min=0)
    before, share = positions.long(), positions.frac().float()
    return torch.stack([before, (before + 1).clamp(max=length - 1)], 1), torch.stack([1 - share, share], 1)
