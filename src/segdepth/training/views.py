"""Random scale, crop and flip."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.scene import VOID, Example


@dataclass(frozen=True)
class View:
    """One way to look at a scene.

    Attributes:
        scale: On the model's working size.
        down, across: From 0 to 1, where the crop lies in the scaled scene, or a smaller scene in the crop.
    """

    scale: float = 1
    down: float = 0.5
    across: float = 0.5
    flip: bool = False

    @classmethod
    def draw(cls, seed: int, scales: tuple[float, float], flip: float) -> "View":
        chance = random.Random(seed)
        return cls(chance.uniform(*scales), chance.random(), chance.random(), chance.random() < flip)


def augment_example(
    scene: Example, view: View, size: tuple[int, int], crop: tuple[int, int], scale_depth: bool = False
) -> Example:
    """The scene at `size` × the view's scale, cropped or padded to `crop`, with both truths; padding is black and void.

    Truth is copied from the nearest pixel, never interpolated, so sparse depth gains no values between its points.
    """
    height, width = scene.image.shape[:2]
    rows = _Axis.of(height, size[0] * view.scale, crop[0], view.down)
    columns = _Axis.of(width, size[1] * view.scale, crop[1], view.across)
    image = torch.zeros(*crop, 3, dtype=torch.uint8)
    labels, depth = torch.full(crop, VOID, dtype=torch.int16), torch.zeros(crop)

    box = columns.begin, rows.begin, columns.end, rows.end
    shown = len(columns.nearest), len(rows.nearest)
    resized = Image.fromarray(scene.image.numpy()).resize(shown, Image.Resampling.BILINEAR, box)
    image[rows.target, columns.target] = torch.from_numpy(np.array(resized))
    for result, truth in ((labels, scene.labels), (depth, scene.depth)):
        if truth is not None:
            result[rows.target, columns.target] = truth.index_select(0, rows.nearest).index_select(1, columns.nearest)
    if scale_depth:
        depth /= view.scale
    if view.flip:
        image, labels, depth = image.flip(1), labels.flip(1), depth.flip(1)
    return Example(scene.id, image, labels, depth)


def shown_part(view: View, size: tuple[int, int], crop: tuple[int, int]) -> tuple[slice, slice]:
    """The rows and columns that `augment_example` fills; the rest is padding."""
    rows = _Axis.of(1, size[0] * view.scale, crop[0], view.down).target
    columns = _Axis.of(1, size[1] * view.scale, crop[1], view.across).target
    return rows, slice(crop[1] - columns.stop, crop[1] - columns.start) if view.flip else columns


@dataclass(frozen=True)
class _Axis:
    """The stretch from `begin` to `end` of the source fills `target` in the crop."""

    begin: float
    end: float
    nearest: Tensor
    target: slice

    @classmethod
    def of(cls, source: int, scaled: float, crop: int, position: float) -> "_Axis":
        length = max(1, round(scaled))
        shown = min(length, crop)
        shift = round(position * abs(length - crop))
        skipped, padding = (shift, 0) if length > crop else (0, shift)
        nearest = (2 * torch.arange(skipped, skipped + shown) + 1) * source // (2 * length)
        begin, end = skipped * source / length, (skipped + shown) * source / length
        return cls(begin, end, nearest, slice(padding, padding + shown))
