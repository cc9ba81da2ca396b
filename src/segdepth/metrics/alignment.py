"""Fitting each image's relative depth to its truth by least squares, so that it can be scored."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from segdepth.core.calibration import LEAST_DEPTH
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics.settings import Alignment

_KINDS = {"relative": ("depth up to a scale", "scale"), "inverse": ("inverse depth", "inverse-affine")}


def require_alignment(depth_kind: str, align: Alignment | None, source: str) -> None:
    """Refuse depth that is not in metres, unless `align` can turn it into metres."""
    if depth_kind == "metric" or align == "inverse-affine" or (align and depth_kind == "relative"):
        return
    kind, suitable = _KINDS[depth_kind]
    raise SegdepthError(
        f"{source} has {kind}, not metres. Pass {argument('align', suitable)} to fit each image to its truth first."
    )


def align_depth(
    prediction: Prediction, truth: Tensor, depth_range: tuple[float, float], window: tuple[slice, slice], how: Alignment
) -> Prediction:
    """Return a batch with its depth fitted to the valid (B, H, W) truth inside `window`.

    Variances follow the fit, to first order for inverse depth. The calibration is dropped, since its intervals and
    masks were made for the depth before the fit.
    """
    assert prediction.depth is not None
    inside, valid = (slice(None), *window), torch.zeros_like(truth, dtype=torch.bool)
    valid[inside] = valid_depth(truth[inside], depth_range)
    given, known = prediction.depth.to(truth.device).double(), truth.double()
    pixels = valid.sum((1, 2), keepdim=True).clamp_(min=1)

    def mean(values: Tensor) -> Tensor:
        return torch.where(valid, values, 0).sum((1, 2), keepdim=True) / pixels

    def fit_line(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fitted values and the slope."""
        x, level = x - mean(x), mean(y)
        slope = (mean(x * (y - level)) / mean(x * x)).nan_to_num_(0)
        return slope * x + level, slope

    if how == "scale":
        slope = (mean(given * known) / mean(given * given)).nan_to_num_(0)
        depth = slope * given
    elif how == "affine":
        depth, slope = fit_line(given, known)
    else:
        # Arrays do not say whether they hold depth or its inverse. Inverse depth rises with the truth's inverse.
        is_inverse = (fit_line(given, 1 / known)[1] >= 0) | (prediction.depth_kind == "inverse")
        least = (LEAST_DEPTH * mean(given.abs())).clamp_(min=torch.finfo(torch.float32).tiny)
        inverted = 1 / given.maximum(least)
        inverse, slope = fit_line(torch.where(is_inverse, given, inverted), 1 / known)
        farthest = torch.where(valid, known, LEAST_DEPTH).amax((1, 2), keepdim=True)
        depth = 1 / inverse.clamp(min=1 / depth_range[1] if math.isfinite(depth_range[1]) else 1 / farthest)
        slope = slope * depth.square() * torch.where(is_inverse, 1, inverted.square())

    def scaled(variance: Tensor | None) -> Tensor | None:
        return None if variance is None else (variance.to(truth.device) * slope.square()).float()

    return replace(
        prediction,
        depth=depth.to(truth.dtype),
        depth_var=scaled(prediction.depth_var),
        depth_var_epistemic=scaled(prediction.depth_var_epistemic),
        calibration=None,
    )
