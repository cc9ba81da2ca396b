"""Out-of-distribution detection by Mahalanobis distance."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class MahalanobisDetector:
    """A Gaussian over the pooled features of in-distribution frames.

    Attributes:
        mean: float32 (C,).
        whitening: float32 (C, C). Multiplied by it, a frame's offset from the mean has unit covariance.
    """

    mean: Tensor
    whitening: Tensor

    def unfamiliarity(self, features: Tensor) -> Tensor:
        """Return the Mahalanobis distance divided by √C, float32 (B,), for float32 features (B, C)."""
        # No matrix product: autocast and TF32 would round it, and whitening magnifies what they lose.
        return ((features - self.mean)[:, :, None] * self.whitening).sum(1).square().mean(1).sqrt()

    def to(self, device: torch.device) -> "MahalanobisDetector":
        return MahalanobisDetector(self.mean.to(device), self.whitening.to(device))
