"""Verdicts on patches of 4×4 pixels."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.bands import row_chunks
from segdepth.metrics.pixels import VALUES_PER_PIXEL, holds
from segdepth.metrics.verdicts import PixelErrors

_SIDE = 4


def patches(verdicts: PixelErrors) -> PixelErrors:
    """A patch has the mean uncertainty of its valid pixels, and is wrong unless more than half of them are right."""
    # The grid starts at the first row and column with a valid pixel, so that a void border does not move it.
    flags = verdicts.valid.view(torch.uint8)
    top, left = (int(flags.amax(axis).argmax()) for axis in (1, 0))
    verdicts = verdicts[slice(top, None), slice(left, None)]
    height, width = verdicts.valid.shape
    parts = []
    for band in row_chunks(-(-height // _SIDE), _SIDE * width * VALUES_PER_PIXEL, flags.device):
        part = verdicts[slice(band.start * _SIDE, band.stop * _SIDE), slice(None)]
        counted = part.valid.view(torch.uint8)
        total = _sums((part.uncertainty * counted.float()).double())
        valid, wrong = _sums(counted), _sums(part.wrong.view(torch.uint8))
        used = holds(valid, operator.gt, 0)
        parts.append(((total / valid).float(), used, holds(wrong + wrong, operator.ge, valid) & used))
    return PixelErrors(*(torch.cat(maps) for maps in zip(*parts, strict=True)))


def _sums(values: Tensor) -> Tensor:
    """Over each patch of (H, W), in the same type. Patches at the far edges may be incomplete."""
    for axis in (0, 1):
        if missing := -values.shape[axis] % _SIDE:
            values = F.pad(values, (0, missing) if axis else (0, 0, 0, missing))
        first, second, *others = values.unflatten(axis, (-1, _SIDE)).unbind(axis + 1)
        values = first + second  # a CPU is slow to reduce an axis as short as this
        for other in others:
            values += other
    return values
