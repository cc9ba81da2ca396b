"""The output of one member, head or dropout pass, and the arithmetic of class probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import is_tracing
from segdepth.core.transforms import upsample, upsample_channels_last

TINY = torch.finfo(torch.float32).tiny  # stands in for 0 under a logarithm
LOWEST_LOGIT = -1e30  # stands in for −∞, which interpolation would turn into NaN


def top_class(probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top probability of (B, C, H, W) and its int64 index (the first of equals), each (B, H, W)."""
    if not probs.is_cpu or is_tracing():
        return probs.amax(1), probs.argmax(1)
    # argmax is not vectorised on a CPU, but channels-last max pooling is. So treat the pixels as channels.
    batch, classes, height, width = probs.shape
    pixels = probs.contiguous().view(batch, classes, 1, -1).permute(0, 3, 1, 2)
    top, best = F.max_pool2d(pixels, (classes, 1), return_indices=True)
    return top.view(batch, height, width), best.view(batch, height, width)


def entropy(probs: Tensor, axis: int = 1) -> Tensor:
    """Return the entropy in nats of float probabilities, without their class `axis`."""
    return probs.clamp(min=TINY).log_().mul_(probs).sum(axis).neg_()


def softmax_with_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of finite logits (..., C) and their entropy in nats (...), with no logarithm of each."""
    probs = logits.softmax(-1)
    return probs, (logits.amax(-1) - (probs * logits).sum(-1) - probs.amax(-1).log()).clamp(min=0)


def temper(probs: Tensor, temperature: float) -> Tensor:
    """Apply temperature scaling to probabilities (B, C, ...)."""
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
        count: How many samples are stacked on the batch axis: the first one's B images, then the second one's.
    """

    logits: Tensor | None = None
    probs: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    activation: DepthActivation = "none"
    count: int = 1

    @property
    def class_scores(self) -> Tensor | None:
        return self.probs if self.logits is None else self.logits

    @property
    def maps(self) -> dict[str, Tensor]:
        """The tensors that are not None, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def split(self, most: int = 1) -> Iterator["Sample"]:
        """Yield its samples in order, in stacks of at most that many."""
        if self.count <= most:
            yield self
            return
        for start in range(0, self.count, most):
            maps: dict[str, Any] = {
                name: maps.unflatten(0, (self.count, -1))[start : start + most].flatten(0, 1)
                for name, maps in self.maps.items()
            }
            yield replace(self, **maps, count=min(most, self.count - start))

    def classes_at(self, size: tuple[int, int], rows: slice | None = None) -> tuple[Tensor, Tensor]:
        """Return float32 probabilities (B, H, W, C) and their entropy in nats (B, H, W), at `size` or its `rows`."""
        if self.logits is None:
            assert self.probs is not None
            probs = upsample_channels_last(self.probs.float(), size, rows)
            return probs, entropy(probs, -1)
        logits = self.logits.float().clamp(min=LOWEST_LOGIT)
        logits = logits - logits.amax(1, keepdim=True)  # the entropy is precise for logits near 0
        return softmax_with_entropy(upsample_channels_last(logits, size, rows))

    def depth_at(self, size: tuple[int, int], rows: slice | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the depth in metres and its variance in square metres at `size`, each float32 (B, H, W)."""
        assert self.depth is not None
        depth = upsample(self.depth[:, None].float(), size, rows)[:, 0]
        variance = None if self.depth_var is None else upsample(self.depth_var[:, None].float(), size, rows)[:, 0]
        if self.activation == "relu":
            return F.relu(depth), None if variance is None else F.softplus(variance)
        if self.activation == "exp":
            return torch.exp(depth), None if variance is None else torch.exp(variance + 2 * depth)
        return depth, variance


def concatenate(samples: Sequence[Sample]) -> Sample:
    """Join samples along the batch axis."""
    maps: dict[str, Any] = {name: torch.cat([sample.maps[name] for sample in samples]) for name in samples[0].maps}
    return replace(samples[0], **maps)
