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
_OUTLIER_DEVIATIONS, _OUTLIER_ERROR = 3.0, 0.5  # a point loses weight if the others miss it by more than both
_FITS = 3
_MEDIAN_CHI_SQUARED = 0.455
FEWEST_TO_OUTVOTE = 3  # with fewer points, an outlier cannot be told from a wrong scale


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
        down, across, deeper = self.position.T[:, :, None] - other.position.T.contiguous()[:, None]
        distance = down.square_().addcmul_(across, across).addcmul_(deeper, deeper).sqrt_()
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
        self._points, self._errors, self._free_scale = points, errors.double(), free_scale
        self._can_outvote = len(errors) >= FEWEST_TO_OUTVOTE
        covariance = points.covariance(points).double()
        covariance += torch.diag(noise**2 + _JITTER * covariance.diagonal())
        # The first residuals are taken from the median, or two neighbouring outliers would support each other.
        residuals, variance = self._errors - self._errors.median(), covariance.diagonal()
        for _ in range(_FITS if self._can_outvote else 1):
            extra_noise = _extra_noise(residuals, variance) if self._can_outvote else torch.zeros_like(residuals)
            residuals, variance = self._fit(covariance, extra_noise)
        self.left_out_mean = errors - residuals.float()
        self.left_out_variance = (variance - noise**2).float()

    def _fit(self, covariance: Tensor, extra_noise: Tensor) -> tuple[Tensor, Tensor]:
        """Fit with `extra_noise` (N,) added to the noise variance. Return the leave-one-out errors and variances."""
        self._precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance + torch.diag(extra_noise)))
        self._sums = self._precision.sum(0)
        mean_error, mean_variance = self._sums @ self._errors / self._sums.sum(), 1 / self._sums.sum()
        wrong_scale = (mean_error**2 - _SCALE_SIGNIFICANCE**2 * mean_variance).clamp(min=0)
        # Too few points to prove a wrong scale only raise the variance by it.
        proven, suspected = (wrong_scale, 0) if self._can_outvote else (0, wrong_scale)
        scale_prior = proven + 1 if self._free_scale else proven
        scale_posterior = scale_prior * mean_variance / (scale_prior + mean_variance)
        self._scale = mean_error * scale_posterior / mean_variance
        self._scale_variance = scale_posterior + suspected
        # The scale is a constant term of the covariance, which the Sherman-Morrison formula adds to its inverse.
        inverse = self._precision - scale_posterior * torch.outer(self._sums, self._sums)
        self._weights = inverse @ self._errors
        return self._weights / inverse.diagonal(), 1 / inverse.diagonal() - extra_noise

    def at(self, pixels: Pixels) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of the error, each float32 (M,), at M pixels."""
        means, variances = [], []
        for chunk in row_chunks(len(pixels.deviation), 4 * len(self._weights), self._weights.device):
            part = pixels[chunk]
            covariance = part.covariance(self._points).double()
            explained = (covariance @ self._precision * covariance).sum(1)
            of_scale = self._scale_variance * (1 - covariance @ self._sums).square()
            means.append(self._scale + covariance @ self._weights)
            variances.append((part.deviation.square() - explained).clamp(min=0) + of_scale)
        return torch.cat(means).float(), torch.cat(variances).float()


def _extra_noise(residuals: Tensor, variance: Tensor) -> Tensor:
    """Return the variance to add to each point's noise, from its residual against an estimate of that `variance`."""
    spread = ((residuals.square() / variance).median() / _MEDIAN_CHI_SQUARED).clamp(min=1)
    allowed = (_OUTLIER_DEVIATIONS**2 * spread * variance).clamp(min=_OUTLIER_ERROR**2)
    return (residuals.square() - allowed).clamp(min=0)
