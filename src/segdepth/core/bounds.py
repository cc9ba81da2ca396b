"""From fused, calibrated maps to sets, intervals and masks. No branch depends on a value, so all can be traced."""

import math

import torch
from torch import Tensor

from segdepth.core.calibration import ConformalThreshold, TrustThreshold

LEAST_DEPTH = 1e-3  # metres: the floor under a logarithm or a division
_WIDEST = 30  # the largest logarithm of an interval's factor: finite in float32, and beyond any depth


def relative_deviation(depth: Tensor, depth_var: Tensor) -> Tensor:
    """Deviation ÷ depth, from metres and square metres of one shape."""
    return depth_var.sqrt() / depth.clamp(min=LEAST_DEPTH)


def class_sets(probs: Tensor, cover: ConformalThreshold) -> Tensor:
    """bool (..., C, H, W) from probabilities of that shape. The most probable class is always in."""
    return probs >= probs.amax(-3, keepdim=True) * math.exp(-cover.reach)


def set_size(probs: Tensor, cover: ConformalThreshold) -> Tensor:
    """int32 (..., H, W) from probabilities (..., C, H, W)."""
    return class_sets(probs, cover).sum(-3, dtype=torch.int32)


def depth_interval(depth: Tensor, depth_var: Tensor, cover: ConformalThreshold) -> tuple[Tensor, Tensor]:
    """The lower and upper ends in metres, shaped as `depth`. They lie the same factor below and above it."""
    factor = (relative_deviation(depth, depth_var) * cover.reach).clamp(max=_WIDEST).exp()
    depth = depth.clamp(min=LEAST_DEPTH)
    return depth / factor, depth * factor


def labels_trusted(entropy: Tensor, trust: TrustThreshold) -> Tensor:
    """bool, shaped as `entropy` (nats)."""
    return _kept(entropy, trust)


def depth_trusted(depth: Tensor, depth_var: Tensor, trust: TrustThreshold) -> Tensor:
    """bool, shaped as `depth` (metres) and `depth_var` (square metres)."""
    return _kept(relative_deviation(depth, depth_var), trust)


def _kept(uncertainty: Tensor, trust: TrustThreshold) -> Tensor:
    return uncertainty <= (-1.0 if trust.threshold is None else trust.threshold)
