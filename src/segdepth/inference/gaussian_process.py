"""A robust Gaussian process over an image for a model's error in log depth."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from segdepth.core.devices import row_chunks

# Fitted by the likelihood of held-out pixels, on NYUv2 train frames that the model had not been trained on.
_IMAGE_LENGTH = 0.7  # correlation length, as a share of the root of the image's area
_DEPTH_LENGTH = 0.6  # correlation length in predicted log depth
_SHARED = 0.1  # the share of the model's variance that all pixels have in common

_JITTER = 1e-3  # of the variance; it keeps the covariance invertible for close points without noise
_SCALE_SIGNIFICANCE = 2.5  # deviations by which the mean error must differ from 0 to count as a wrong scale
_DOUBTFUL_DEVIATIONS, _DOUBTFUL_ERROR = 3.0, 0.5  # a point loses weight if the others miss it by more than both
_ROUNDS = 4
FEWEST_TO_OUTVOTE = 3  # with fewer points, a wild one cannot be told from a wrong scale


@dataclass(frozen=True)
class Pixels:
    """N pixels as the process sees them.

    Attributes:
        position: float32 (N, 3): row, column and predicted log depth, each in correlation lengths.
        deviation: float32 (N,): the prior standard deviation of the error in log depth.
    """

    position: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, log_depth: Tensor, deviation: Tensor, area: int) -> Self:
        """Describe pixels of an image of `area` pixels. All four tensors have one shape."""
        length = _IMAGE_LENGTH * area**0.5
        position = torch.stack([rows / length, columns / length, log_depth / _DEPTH_LENGTH], -1)
        return cls(position.reshape(-1, 3), deviation.reshape(-1))

    def __getitem__(self, index: slice) -> "Pixels":
        return Pixels(self.position[index], self.deviation[index])

    def covariance(self, other: "Pixels") -> Tensor:
        """Return the prior covariance with M other pixels, float32 (N, M)."""
        # A matrix product would lose the distance between neighbouring pixels to rounding.
        offsets = (self.position[:, None, axis] - other.position[:, axis] for axis in range(3))
        distance = torch.hypot(torch.hypot(next(offsets), next(offsets)), next(offsets))
        correlation = distance.neg_().exp_().mul_(1 - _SHARED).add_(_SHARED)
        return correlation.mul_(self.deviation[:, None]).mul_(other.deviation)


class ErrorProcess:
    """The error, given its values at some points. Its algebra is in float64, so it needs a CPU or CUDA.

    A point that its neighbours contradict loses weight, by iteratively reweighted least squares. If the points show
    that the whole image has a wrong scale, the prior gains a constant term of that size.

    Args:
        errors: float32 (N,): ln(measured ÷ predicted) at the points.
        noise: The measurements' standard deviation in log depth.
        free_scale: Whether the prediction's scale is unknown.

    Attributes:
        left_out_mean, left_out_variance: float32 (N,): the estimate at each point from all the others.
    """

    def __init__(self, points: Pixels, errors: Tensor, noise: float, free_scale: bool) -> None:
        self.points, errors = points, errors.double()
        prior = points.covariance(points).double()
        point_noise = noise**2 + _JITTER * prior.diagonal()
        doubt, can_outvote = torch.zeros_like(errors), len(errors) >= FEWEST_TO_OUTVOTE
        for remaining in reversed(range(_ROUNDS)):
            precision = torch.cholesky_inverse(torch.linalg.cholesky(prior + torch.diag(point_noise + doubt)))
            # The scale is a constant term of the covariance, which the Sherman-Morrison formula adds to the inverse.
            sums = precision.sum(0)
            mean_error, mean_variance = sums @ errors / sums.sum(), 1 / sums.sum()
            wrong_scale = (mean_error**2 - _SCALE_SIGNIFICANCE**2 * mean_variance).clamp(min=0)
            scale_variance = (wrong_scale if can_outvote else 0) + (1 if free_scale else 0)
            scale_posterior = scale_variance * mean_variance / (scale_variance + mean_variance)
            joint = precision - scale_posterior * torch.outer(sums, sums)
            misses, variance = joint @ errors / joint.diagonal(), 1 / joint.diagonal() - doubt
            if remaining and can_outvote:
                spread = ((misses.square() / variance).median() / 0.455).clamp(min=1)  # χ²'s median is 0.455
                allowed = (_DOUBTFUL_DEVIATIONS**2 * spread * variance).clamp(min=_DOUBTFUL_ERROR**2)
                doubt = (misses.square() - allowed).clamp(min=0)
        self._precision, self._sums, self._scale_variance = precision, sums, scale_posterior
        self._scale = scale_posterior * (sums @ errors)
        self._weights = joint @ errors
        self.left_out_mean, self.left_out_variance = (errors - misses).float(), (variance - noise**2).float()

    def at(self, pixels: Pixels) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of the error, each float32 (M,), in memory that M does not raise."""
        means, variances = [], []
        for chunk in row_chunks(len(pixels.deviation), 4 * len(self._weights), self._weights.device):
            part = pixels[chunk]
            covariance = part.covariance(self.points).double()
            explained = (covariance @ self._precision * covariance).sum(1)
            of_scale = self._scale_variance * (1 - covariance @ self._sums).square()
            means.append(self._scale + covariance @ self._weights)
            variances.append((part.deviation.square() - explained).clamp(min=0) + of_scale)
        return torch.cat(means).float(), torch.cat(variances).float()
