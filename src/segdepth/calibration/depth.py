"""Calibrating depth: its scale, its variance, conformal intervals, and a trust threshold."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from segdepth.calibration.conformal import MiscoverageCurve, conformal_threshold, sample_pixels
from segdepth.calibration.selective import RiskCurve, highest_threshold, warn_of_empty_mask
from segdepth.core.calibration import (
    LEAST_DEPTH,
    CalibrationTargets,
    DepthCalibration,
    TrustThreshold,
    relative_deviation,
)
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example, valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics.depth import fails_delta1

log = logging.getLogger(__name__)

VARIANCE_SCALE_BOUNDS = (0.01, 100.0)
_LEAST_FLOOR = 1e-8


@dataclass(frozen=True)
class DepthPixels:
    """A random sample of one frame's pixels that have a true depth, each float32 (N,) on the CPU.

    Attributes:
        depth, truth: Metres.
        variance: Square metres, uncalibrated; 0 where the model gives none.
        has_own_variance: Whether the model predicts a variance, besides the disagreement of its samples.
        weight: How many of the frame's pixels each stands for.
    """

    depth: Tensor
    variance: Tensor
    truth: Tensor
    has_own_variance: bool
    weight: float

    @classmethod
    def of(
        cls, example: Example, prediction: Prediction, depth_range: tuple[float, float], count: int
    ) -> "DepthPixels":
        """Sample at most `count` pixels of an example that has depth, and of its unbatched prediction."""
        assert example.depth is not None and prediction.depth is not None
        pixels, weight = sample_pixels(valid_depth(example.depth, depth_range), example.id, count)
        maps = prediction.depth, prediction.depth_var, prediction.depth_var_aleatoric
        depth, variance, own = (
            torch.zeros(len(pixels)) if each is None else each.flatten()[pixels.to(each.device)].cpu() for each in maps
        )
        if not (depth + variance).isfinite().all():
            raise SegdepthError(f"The prediction for frame {example.id!r} is not finite: the weights may be damaged.")
        return cls(depth, variance, example.depth.flatten()[pixels].float(), bool(own.any()), weight)

    @property
    def log_error(self) -> Tensor:
        """ln(truth ÷ depth)."""
        return (self.truth / self.depth.clamp(min=LEAST_DEPTH)).log()

    @property
    def deviation(self) -> Tensor:
        """The standard deviation ÷ depth."""
        return relative_deviation(self.depth, self.variance)

    def calibrated(self, scales: DepthCalibration) -> "DepthPixels":
        """Return the pixels as a prediction has them under these scales."""
        depth = self.depth * scales.depth_scale
        variance = self.variance * (scales.variance_scale * scales.depth_scale**2)
        return replace(self, depth=depth, variance=variance + scales.variance_floor * depth.clamp(min=LEAST_DEPTH) ** 2)


def fit_depth(
    groups: Sequence[Sequence[DepthPixels]],
    targets: CalibrationTargets,
    name: str,
    own_lens: TrustThreshold | None = None,
    warn: bool = True,
) -> DepthCalibration:
    """Return one calibration whose level and risk hold in each group of frames, such as those of several lenses.

    Args:
        groups: The first is the usual case, and sets the depth scale. Every frame must have some pixels.
        name: What to call the depths in a warning.
        own_lens: For crops that stand for a longer lens, the threshold of the frames' own.
        warn: Whether to warn if no depth can be trusted.
    """
    frames = [frame for group in groups for frame in group]
    scales = DepthCalibration(depth_scale=_fit_depth_scale(groups[0]))
    scales = scales.model_copy(update=_fit_variance([frame.calibrated(scales) for frame in frames]))

    miscoverage, risks = [], []
    for group in groups:
        scaled = [frame.calibrated(scales) for frame in group]
        miscoverage.append(MiscoverageCurve(frame.log_error.abs() / frame.deviation for frame in scaled))
        risks.append(RiskCurve((each.deviation, fails_delta1(each.depth, each.truth), each.weight) for each in scaled))
    interval = conformal_threshold(miscoverage, targets.level, f"intervals of {name}")
    trust = _trust_threshold(risks, targets.depth_risk)
    may_relax = targets.zoom_risk > targets.depth_risk
    if may_relax and own_lens and own_lens.threshold is not None and trust.kept < own_lens.kept / 2:
        relaxed = _trust_threshold(risks, targets.zoom_risk, own_lens.threshold)
        trust = relaxed if relaxed.kept > trust.kept else trust
    if warn and trust.threshold is None:
        warn_of_empty_mask(risks, targets.depth_risk, name)
    return scales.model_copy(update={"depth_interval": interval, "depth_trust": trust})


def _trust_threshold(curves: Sequence[RiskCurve], risk: float, limit: float = math.inf) -> TrustThreshold:
    threshold = highest_threshold(curves, risk, limit)
    kept = min(1, sum(curve.kept(threshold) for curve in curves) / sum(curve.pixels for curve in curves))
    return TrustThreshold(risk=risk, frames=min(curve.frames for curve in curves), threshold=threshold, kept=kept)


def _fit_depth_scale(frames: Sequence[DepthPixels]) -> float:
    """Return the factor that removes the bias of a typical frame, or 1 if that bias is within two standard errors."""
    biases = np.array([float(frame.log_error.median()) for frame in frames])
    if len(frames) < 2 or abs(biases.mean()) <= 2 * biases.std(ddof=1) / math.sqrt(len(frames)):
        return 1.0
    return math.exp(biases.mean())


def _fit_variance(frames: Sequence[DepthPixels]) -> dict[str, float]:
    """Return the `variance_scale` with the least Gaussian NLL and, for a model without a variance, a floor too."""
    depth, variance, truth = (
        torch.cat([getattr(frame, name) for frame in frames]).double() for name in ("depth", "variance", "truth")
    )
    errors = (depth - truth).square()
    if any(frame.has_own_variance for frame in frames):
        best = float((errors / variance.clamp(min=1e-12)).mean())
        if (scale := min(max(best, VARIANCE_SCALE_BOUNDS[0]), VARIANCE_SCALE_BOUNDS[1])) != best:
            log.warning("The scale of the depth variance stops at its bound of %g; the best fit is %.3g.", scale, best)
        return {"variance_scale": scale}

    # In logarithms, so that a few depths near 0 do not decide it.
    errors = torch.cat([frame.log_error for frame in frames]).double().square()
    spread = variance / depth.clamp(min=LEAST_DEPTH).square()
    if not spread.any():
        return {"variance_floor": max(float(errors.mean()), _LEAST_FLOOR)}

    def scale_and_nll(log_offset: float) -> tuple[float, float]:
        """Return the best scale for the variance scale × (spread + offset), and its NLL."""
        shape = spread + math.exp(log_offset)
        scale = max(float((errors / shape).mean()), _LEAST_FLOOR)
        return scale, math.log(scale) + float(shape.log().mean())

    typical = math.log(float(spread.mean()))
    found = minimize_scalar(lambda x: scale_and_nll(x)[1], bounds=(typical - 8, typical + 8), method="bounded")
    scale = scale_and_nll(found.x)[0]
    return {"variance_scale": scale, "variance_floor": scale * math.exp(found.x)}
