"""The losses against a teacher, in float32. Each is a sum, and counts only where bool `shown` (B, H, W) is true."""

import torch
from torch import Tensor

from segdepth.core.bounds import LEAST_DEPTH
from segdepth.core.probabilities import TINY
from segdepth.training.losses import VARIANCE_FLOOR


def kl_divergence(logits: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """Σ q ln(q / p) in nats, summed over pixels, for the student's logits and the teacher's q, each (B, C, H, W)."""
    surprise = target.clamp(min=TINY).log() - logits.float().log_softmax(1)
    return (target * surprise).sum(1).where(shown, 0).sum()


def rmsle(variance: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """√mean((ln(1 + s²) − ln(1 + target))²) of each image, summed over images, for maps (B, H, W) in m².

    A root over the whole batch could not be added up from the batch's pieces.
    """
    error = (variance.float().log1p() - target.log1p()).where(shown, 0)
    # The norm's gradient at 0 is 0, where that of a square root would be infinite.
    return (torch.linalg.vector_norm(error, dim=(1, 2)) / shown.sum((1, 2)).clamp(min=1).sqrt()).sum()


def gaussian_mean_loss(mean: Tensor, target: Tensor, target_variance: Tensor, shown: Tensor) -> Tensor:
    """½(μ − target)² / target variance, summed over pixels, for maps (B, H, W) in m and m²."""
    return (0.5 * (mean.float() - target).square() / target_variance.clamp(min=VARIANCE_FLOOR)).where(shown, 0).sum()


def log_mean_loss(mean: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """|ln μ − ln target|, summed over pixels, for maps (B, H, W) in m."""
    return (mean.float().clamp(min=LEAST_DEPTH) / target.clamp(min=LEAST_DEPTH)).log().abs().where(shown, 0).sum()
