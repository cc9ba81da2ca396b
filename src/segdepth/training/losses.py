"""The losses, each summed over the valid pixels and computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.bounds import LEAST_DEPTH
from segdepth.core.scene import VOID

VARIANCE_FLOOR = 1e-6
_VARIANCE_WEIGHT = 1 / 60  # small, so that the layers that both outputs share serve the mean


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """For logits (B, C, H, W), integer labels (B, H, W) with VOID, and one weight per class."""
    return F.cross_entropy(logits.float(), labels.long(), weights, ignore_index=VOID, reduction="sum")


def gaussian_nll(mean: Tensor, variance: Tensor, truth: Tensor) -> Tensor:
    """½((y − μ)² / s² + ln s²) for maps (B, H, W) in m and m², wherever the truth is finite and positive."""
    valid = torch.isfinite(truth) & (truth > 0)
    # Masked before the arithmetic: afterwards, 0 × NaN would still poison the gradient.
    error = mean.float() - truth.where(valid, 0)
    variance = variance.float()
    floored = variance + (VARIANCE_FLOOR - variance).clamp(min=0).detach()  # the gradient can lift it off the floor
    return (0.5 * (error.square() / floored + floored.log())).where(valid, 0).sum()


def log_depth_loss(mean: Tensor, relative_variance: Tensor, truth: Tensor) -> Tensor:
    """|ln y − ln μ|, and a little of the Gaussian NLL of the relative error, which moves only the variance.

    Under the NLL alone, a large variance excuses a pixel from getting its mean right.
    """
    valid = torch.isfinite(truth) & (truth > 0)
    ratio = truth.where(valid, 1) / mean.float().clamp(min=LEAST_DEPTH)
    nll = gaussian_nll(torch.ones_like(ratio), relative_variance, ratio.detach().where(valid, 0))
    return ratio.log().abs().where(valid, 0).sum() + _VARIANCE_WEIGHT * nll
