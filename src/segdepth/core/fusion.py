"""Samples, and their fusion into one prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.transforms import upsample

TINY = torch.finfo(torch.float32).tiny  # stands in for 0 under a logarithm


def top_class(probs: Tensor) -> tuple[Tensor, Tensor]:
    """The highest of the probabilities (B, C, H, W) and its int64 index, the first among equals; each (B, H, W)."""
    if not probs.is_cpu:
        return probs.amax(1), probs.argmax(1)
    # A CPU's only vectorised way to an index is its pooling with channels last, so the pixels pose as channels.
    batch, classes, height, width = probs.shape
    pixels = probs.contiguous().view(batch, classes, 1, -1).permute(0, 3, 1, 2)
    top, best = F.max_pool2d(pixels, (classes, 1), return_indices=True)
    return top.view(batch, height, width), best.view(batch, height, width)


def entropy(probs: Tensor) -> Tensor:
    """float (B, H, W) in nats, from probabilities (B, C, H, W)."""
    return probs.clamp(min=TINY).log_().mul_(probs).sum(1).neg_()


def temper(probs: Tensor, temperature: float) -> Tensor:
    """Probabilities (B, C, ...) with their logarithms divided by the temperature. The order of classes is kept."""
    return probs.clamp(min=TINY).log_().div_(temperature).softmax(1)


DepthActivation = Literal["none", "relu", "exp"]


@dataclass(frozen=True)
class Sample:
    """Maps at any resolution. They are upsampled first and activated afterwards.

    Attributes:
        logits: float (B, C, h, w).
        probs: float (B, C, h, w), in place of `logits`.
        depth: float (B, h, w); metres once activated.
        depth_var: float (B, h, w); square metres once activated.
        activation: "none" if the depth maps are final; "relu" for the paper's ReLU and Softplus; "exp" if they
            are the logarithms of the depth and of the variance relative to the squared depth.
    """

    logits: Tensor | None = None
    probs: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    activation: DepthActivation = "none"

    @property
    def class_scores(self) -> Tensor | None:
        return self.probs if self.logits is None else self.logits

    @property
    def maps(self) -> dict[str, Tensor]:
        """The tensors that it has, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def probs_at(self, size: tuple[int, int], rows: slice | None = None) -> Tensor:
        """float32 (B, C, H, W) probabilities at `size`, or only some rows of them."""
        assert self.class_scores is not None
        scores = upsample(self.class_scores.float(), size, rows)
        return scores if self.logits is None else scores.softmax(1)

    def depth_at(self, size: tuple[int, int], rows: slice | None = None) -> tuple[Tensor, Tensor | None]:
        """float32 (B, H, W) depth in metres and variance in square metres at `size`, or only some rows of them."""
        assert self.depth is not None
        depth = upsample(self.depth[:, None].float(), size, rows)[:, 0]
        if self.depth_var is None:
            return depth, None
        variance = upsample(self.depth_var[:, None].float(), size, rows)[:, 0]
        if self.activation == "relu":
            return F.relu(depth), F.softplus(variance)
        if self.activation == "exp":
            return torch.exp(depth), torch.exp(variance + 2 * depth)
        return depth, variance


def concatenate(samples: Sequence[Sample]) -> Sample:
    """One sample for all their images."""
    maps: dict[str, Any] = {name: torch.cat([sample.maps[name] for sample in samples]) for name in samples[0].maps}
    return replace(samples[0], **maps)
