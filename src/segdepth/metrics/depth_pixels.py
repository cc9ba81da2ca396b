"""What the scores of depth are counted from."""

import operator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from segdepth.metrics.pixels import holds

DELTA = 1.25


@dataclass(frozen=True)
class DepthPixels:
    """Some valid pixels of one image. What not every score needs is computed on first use. Change nothing in place.

    Attributes:
        depth: float (N,), metres, as predicted.
        truth: float (N,), metres.
        factor: float (N,), the larger of their two ratios.
        variance: float (N,), square metres; None if the prediction has none.
    """

    depth: Tensor
    truth: Tensor
    factor: Tensor
    variance: Tensor | None

    @cached_property
    def error(self) -> Tensor:
        """float64 (N,), metres, without its sign."""
        return (self.depth.double() - self.exact_truth).abs_()

    @cached_property
    def squared(self) -> Tensor:
        """float64 (N,), the error's square."""
        return self.error * self.error

    @cached_property
    def relative(self) -> Tensor:
        """float64 (N,), the error ÷ the truth."""
        return self.error / self.exact_truth

    @cached_property
    def exact_truth(self) -> Tensor:
        """float64 (N,), metres."""
        return self.truth.double()


def factor(depth: Tensor, truth: Tensor) -> Tensor:
    """The larger of the two ratios. It keeps the inputs' precision, in which 1 / 0.8 is 1.25 as its author meant."""
    return torch.maximum(depth, truth).div_(torch.minimum(depth, truth).clamp_(min=0).abs_())


def within(factors: Tensor, power: int = 1) -> Tensor:
    """bool, shaped as `factors`: where δ of that power is met."""
    return holds(factors, operator.lt, DELTA**power)
