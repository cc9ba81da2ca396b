"""Which pixels and patches are inaccurate and how uncertain they are, in one form for both tasks."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import row_chunks
from segdepth.metrics.pixels import VALUES_PER_PIXEL, holds, select, sort_

_ROUNDING = 1e-6


@dataclass(frozen=True)
class PixelErrors:
    """
    Attributes:
        uncertainty: float32 (H, W), higher where less certain.
        valid: bool (H, W), the pixels that count.
        wrong: bool (H, W), the valid pixels that are inaccurate.
    """

    uncertainty: Tensor
    valid: Tensor
    wrong: Tensor

    @classmethod
    def empty(cls, like: Tensor) -> "PixelErrors":
        """To be filled in, with the shape and the device of a map."""
        return cls(*(like.new_empty(like.shape, dtype=dtype) for dtype in (torch.float32, torch.bool, torch.bool)))

    @cached_property
    def counted(self) -> tuple[Tensor, Tensor]:
        """The uncertainties of the valid pixels and those of the wrong ones, float32 (N,) and (M,), in any order."""
        return select(self.uncertainty, self.valid), select(self.uncertainty, self.wrong)

    @cached_property
    def ascending(self) -> tuple[Tensor, Tensor]:
        """The same tensors, sorted in place."""
        return sort_(self.counted[0]), sort_(self.counted[1])

    def __getitem__(self, window: tuple[slice, slice]) -> "PixelErrors":
        return PixelErrors(self.uncertainty[window], self.valid[window], self.wrong[window])

    def under(self, protocol: str) -> "PixelErrors":
        """The paper's protocol counts every pixel, and one without truth as inaccurate."""
        if protocol == "masked":
            return self
        return PixelErrors(self.uncertainty, torch.ones_like(self.valid), self.wrong | ~self.valid)

    def levelled(self, scale: float, share: float = math.inf) -> "PixelErrors":
        """Makes a map constant if only rounding keeps it from being so; else that noise would rank its pixels.

        `scale` is the size of the numbers that the uncertainty was computed from, where it can be far smaller.
        `share` is the most that rounding can change it by, relative to itself.
        """
        values, _ = self.counted
        if len(values) == 0:
            return self
        low, high = torch.stack(values.aminmax()).tolist()
        rounding = _ROUNDING * (abs(high) + scale)
        if not 0 < high - low <= rounding or (high - low) / share > abs(high):
            return self
        noise = (self.uncertainty - high).abs_() <= rounding
        return replace(self, uncertainty=self.uncertainty.masked_fill(noise, high))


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
