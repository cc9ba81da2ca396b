"""What follows from maps of class probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
