"""Pillow's resizing as tensor operations, so that an exported graph can hold it."""

import math

import PIL
import torch
from PIL.Image import Resampling
from torch import Tensor

_ONE = 2**22  # in Pillow's fixed-point weights
_SUPPORT = {
    Resampling.BOX: 0.5,
    Resampling.BILINEAR: 1,
    Resampling.HAMMING: 1,
    Resampling.BICUBIC: 2,
    Resampling.LANCZOS: 3,
}


def resize_like_pillow(images: Tensor, height: int, width: int, resample: Resampling) -> Tensor:
    """Resize int32 images (B, H, W, 3) to exactly the values that Pillow gives."""
    rows, columns = as_double(images.shape[1]), as_double(images.shape[2])
    # Pillow rounds after each axis, so their order counts. From release 13, a tall image has its rows scaled first.
    if int(PIL.__version__.split(".")[0]) >= 13:
        tall = rows - height > (2 * (columns - width)).clamp(min=0)
        images = _resize_axis(images, 1, torch.where(tall, as_double(height), rows), resample)
    return _resize_axis(_resize_axis(images, 2, as_double(width), resample), 1, as_double(height), resample)


def _resize_axis(images: Tensor, axis: int, length: Tensor, resample: Resampling) -> Tensor:
    source, targets = as_double(images.shape[axis]), _arange(length)
    step = source / length
    if resample == Resampling.NEAREST:
        # A running sum, because its rounding decides the pixels on a border between two.
        return images.index_select(axis, torch.where(targets > 0, step, step / 2).cumsum(0).long())
    centres, spread = (targets[:, None] + 0.5) * step, step.clamp(min=1)
    first = (centres - spread * _SUPPORT[resample] + 0.5).floor().clamp(min=0)
    stop = (centres + spread * _SUPPORT[resample] + 0.5).floor().minimum(source)
    places = first + _arange((stop - first).amax(0))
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
        cosine = ((x + 0.5) * as_double(math.pi)).sin()  # older runtimes have no Cos in float64
        weights = _sinc(x) * (torch.tensor([0.54]).double() + torch.tensor([0.46]).double() * cosine)
    else:
        weights = _sinc(x) * _sinc(x / 3)
    return weights * (x < _SUPPORT[resample]).double()


def _sinc(x: Tensor) -> Tensor:
    angle = x * as_double(math.pi)
    return torch.where(x > 0, angle.sin() / angle, as_double(1))


def _arange(length: Tensor) -> Tensor:
    return torch.arange(length.long()[0]).double()  # type: ignore[call-overload]


def as_double(value: float | Tensor) -> Tensor:
    """Return a number or a traced size as float64 (1,). Without the axis, arithmetic would turn it into float32."""
    return value.double()[None] if isinstance(value, Tensor) else torch.tensor([value], dtype=torch.float64)
