"""What one task says of each pixel, in the form that the uncertainty scores of both tasks share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from segdepth.metrics.pixels import select, sort_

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
