"""`Preprocess.prepare` in a form that can be traced.

The original works its size out in Python and may call Pillow, and a trace would record neither.
"""

import math
from typing import Any

import PIL
import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor

from segdepth.models.intake import Preprocess, round_side, to_pixels

_ONE = 2**22  # in Pillow's fixed-point weights
_REACH = {
    Resampling.BOX: 0.5,
    Resampling.BILINEAR: 1,
    Resampling.HAMMING: 1,
    Resampling.BICUBIC: 2,
    Resampling.LANCZOS: 3,
}


def prepare(images: Tensor, intake: Preprocess, multiple: int, fixed: tuple[int, int] | None) -> Tensor:
    """uint8 (B, H, W, 3) to float32 (B, 3, h, w) from 0 to 1. `fixed` is (H, W) if no other size will come."""
    if fixed and intake.working_size(*fixed, multiple) == fixed:
        return to_pixels(images)
    if intake.mode == "stretch":
        return to_pixels(_stretch(images.int(), *intake.working_size(1, 1, multiple), Resampling(intake.resample)))
    size: Any = intake.working_size(*fixed, multiple) if fixed else _working_size(images, intake, multiple)
    return F.interpolate(to_pixels(images), size, mode="bilinear", align_corners=False, antialias=True)


def _working_size(images: Tensor, intake: Preprocess, multiple: int) -> tuple[Tensor, ...]:
    # In float64 and in the original's order, so that a side half way between two multiples goes the same way.
    sides = torch.cat([_double(images.shape[1]), _double(images.shape[2])])
    if intake.size and intake.mode == "resize":
        sides = sides * (_double(math.prod(intake.size)) / (sides[:1] * sides[1:])).sqrt()
    return ((sides / multiple).round() * multiple).clamp(min=round_side(0, multiple)).long().unbind()


def _stretch(images: Tensor, height: int, width: int, resample: Resampling) -> Tensor:
    """int32 (B, H, W, 3) to that size, with the very values that Pillow gives."""
    rows, columns = _double(images.shape[1]), _double(images.shape[2])
    # Pillow rounds after each axis, so their order counts. From release 13, a tall image has its rows scaled first.
    if int(PIL.__version__.split(".")[0]) >= 13:
        tall = rows - height > (2 * (columns - width)).clamp(min=0)
        images = _scale(images, 1, torch.where(tall, _double(height), rows), resample)
    return _scale(_scale(images, 2, _double(width), resample), 1, _double(height), resample)


def _scale(images: Tensor, axis: int, length: Tensor, resample: Resampling) -> Tensor:
    source, targets = _double(images.shape[axis]), _count(length)
    step = source / length
    if resample == Resampling.NEAREST:
        # A running sum, because its rounding decides the pixels on a border between two.
        return images.index_select(axis, torch.where(targets > 0, step, step / 2).cumsum(0).long())
    centres, spread = (targets[:, None] + 0.5) * step, step.clamp(min=1)
    first = (centres - spread * _REACH[resample] + 0.5).floor().clamp(min=0)
    stop = (centres + spread * _REACH[resample] + 0.5).floor().minimum(source)
    places = first + _count((stop - first).amax(0))
    weights = _filter((places - centres + 0.5) * spread.reciprocal(), resample) * (places < stop).double()
    weights = (weights / weights.sum(1, keepdim=True) * _ONE + 0.5).floor().int()
    lines = images.transpose(0, axis)
    total = weights[:, None] @ lines.flatten(1)[places.minimum(source - 1).long()] + _ONE // 2
    scaled = total.clamp(0, 255 * _ONE).div(_ONE, rounding_mode="floor")
    return scaled.reshape(-1, lines.shape[1], lines.shape[2], 3).transpose(0, axis)


def _filter(offsets: Tensor, resample: Resampling) -> Tensor:
    x = offsets.abs()
    if resample == Resampling.BOX:
        return ((offsets > -0.5) & (offsets <= 0.5)).double()
    if resample == Resampling.BILINEAR:
        weights = 1 - x
    elif resample == Resampling.BICUBIC:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    elif resample == Resampling.HAMMING:
        cosine = ((x + 0.5) * _double(math.pi)).sin()  # older runtimes have no Cos in float64
        weights = _sinc(x) * (torch.tensor([0.54]).double() + torch.tensor([0.46]).double() * cosine)
    else:
        weights = _sinc(x) * _sinc(x / 3)
    return weights * (x < _REACH[resample]).double()


def _sinc(x: Tensor) -> Tensor:
    angle = x * _double(math.pi)
    return torch.where(x > 0, angle.sin() / angle, _double(1))


def _count(length: Tensor) -> Tensor:
    return torch.arange(length.long()[0]).double()  # type: ignore[call-overload]


def _double(value: float | Tensor) -> Tensor:
    """float64 (1,), also from a side under a trace, which is a tensor. Without the axis, it would become float32."""
    return value.double()[None] if isinstance(value, Tensor) else torch.tensor([value], dtype=torch.float64)
