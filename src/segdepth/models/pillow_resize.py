"""Pillow's resizing as tensor operations, so that an exported or captured graph can hold it."""

import math

import numpy as np
import PIL
import torch
from PIL.Image import Resampling
from torch import Tensor

_ONE = 2**22  # in Pillow's fixed-point weights
_PI_IN_FLOAT32 = float(np.float32(math.pi))
_HAMMING = float(np.float32(0.54)), float(np.float32(0.46))
_SUPPORT = {
    Resampling.BOX: 0.5,
    Resampling.BILINEAR: 1,
    Resampling.HAMMING: 1,
    Resampling.BICUBIC: 2,
    Resampling.LANCZOS: 3,
}


def resize_like_pillow(images: Tensor, height: int, width: int, resample: Resampling) -> Tensor:
    """Resize int32 images (B, H, W, 3) to exactly the values that Pillow gives."""

    def columns_then_rows(images: Tensor) -> Tensor:
        return _resize_axis(_resize_axis(images, 2, width, resample), 1, height, resample)

    def rows_then_columns(images: Tensor) -> Tensor:
        return _resize_axis(_resize_axis(images, 1, height, resample), 2, width, resample)

    # Pillow rounds after each axis, so their order counts. From release 13, a tall image has its rows scaled first.
    if int(PIL.__version__.split(".")[0]) < 13:
        return columns_then_rows(images)
    excess = images.shape[1] - height - torch.sym_max(2 * (images.shape[2] - width), 0)
    if isinstance(excess, torch.SymInt):  # an export for any size cannot branch
        is_tall = images.new_full((1,), excess) > 0  # type: ignore[arg-type]
        return torch.where(is_tall, rows_then_columns(images), columns_then_rows(images))
    return rows_then_columns(images) if excess > 0 else columns_then_rows(images)


def _resize_axis(images: Tensor, axis: int, length: int, resample: Resampling) -> Tensor:
    source, device = images.shape[axis], images.device
    targets = torch.arange(length, device=device).double()
    end = images.new_full((1,), source).double()
    step = end / images.new_full((1,), length).double()  # a GPU would multiply by the reciprocal of a plain number
    if resample == Resampling.NEAREST:
        # A running sum, because its rounding decides the pixels on a border between two.
        return images.index_select(axis, torch.where(targets > 0, step, step / 2).cumsum(0).long())
    centres, spread = (targets[:, None] + 0.5) * step, step.clamp(min=1)
    first = (centres - spread * _SUPPORT[resample] + 0.5).floor().clamp(min=0)
    stop = (centres + spread * _SUPPORT[resample] + 0.5).floor().minimum(end)
    most_taps = int(2 * _SUPPORT[resample]) * ((source + length - 1) // length) + 1
    places = first + torch.arange(most_taps, device=device).double()
    weights = _filter((places - centres + 0.5) * spread.reciprocal(), resample) * (places < stop).double()
    weights = (weights / weights.sum(1, keepdim=True) * _ONE + 0.5).floor().int()
    lines = images.transpose(0, axis)[places.minimum(end - 1).long()]  # (length, taps, ...)
    total = (lines * weights[..., None, None, None]).sum(1, dtype=torch.int32) + _ONE // 2
    return (total.double() / _ONE).clamp(0, 255).int().transpose(0, axis)  # an integer division exports as float32


def _filter(offsets: Tensor, resample: Resampling) -> Tensor:
    x = offsets.abs()
    if resample == Resampling.BOX:
        return ((offsets > -0.5) & (offsets <= 0.5)).double()
    if resample == Resampling.BILINEAR:
        weights = 1 - x
    elif resample == Resampling.BICUBIC:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    elif resample == Resampling.HAMMING:
        cosine = _times_pi(x + 0.5).sin()  # older runtimes have no Cos in float64
        weights = _sinc(x) * (_HAMMING[0] + _HAMMING[1] * cosine)
    else:
        weights = _sinc(x) * _sinc(x / 3)
    return weights * (x < _SUPPORT[resample]).double()


def _sinc(x: Tensor) -> Tensor:
    angle = _times_pi(x)
    return torch.where(x > 0, angle.sin() / angle, 1)


def _times_pi(x: Tensor) -> Tensor:
    """Multiply by π in float64. The exporter would round a single constant to float32."""
    return x * _PI_IN_FLOAT32 + x * (math.pi - _PI_IN_FLOAT32)
