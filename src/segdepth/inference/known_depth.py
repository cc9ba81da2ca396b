"""Correcting a predicted depth and its variance with measured depths."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from scipy.stats import siegelslopes
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from segdepth.core.calibration import LEAST_DEPTH, Calibration, relative_deviation
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.prediction import Prediction
from segdepth.data.truth import read_depth, read_depth_values, without_markers
from segdepth.inference.gaussian_process import FEWEST_TO_OUTVOTE, ErrorProcess, Pixels
from segdepth.inference.measurements import KnownDepth, Measurements

DEFAULT_NOISE = 0.01

_USUAL_DEVIATION = 0.15  # of log depth, for a model that states none
_DEVIATION_RANGE = (1e-3, 3.0)
_GRID_PIXELS = 20_000  # the process is evaluated at about so many pixels, and interpolated
_SURPRISING_DEVIATIONS, _SURPRISING_ERROR = 4.0, math.log(1.5)  # a surprising point misses its estimate by both
_PRIOR_POINTS = 8  # the model's own variance weighs as much as so many leave-one-out errors
_USUAL_MISS = 0.7  # their mean size, in deviations, where that variance is right
_UNCALIBRATED_FACTOR = 2.0  # how many times larger errors are taken to be where the calibration does not hold


def read_known_depth(path: Path, unit: float | None = None) -> Tensor:
    """Read a map of measurements as float32 (H, W), metres, with 0 where there is none. Floats need no `unit`."""
    if unit is not None and not 0 < unit < math.inf:
        raise SegdepthError(f"{argument('known_depth_unit', unit)} is not possible. Give the metres of a stored 1.")
    if unit is None and (stored := read_depth_values(path)).dtype.kind != "f":
        raise SegdepthError(
            f"{path} holds whole numbers up to {without_markers(stored).max()}, and their unit is unknown. "
            f"Give it in metres, as in {argument('known_depth_unit', 0.001)} for millimetres."
        )
    return read_depth(path, unit)


def apply_known_depth(prediction: Prediction, known: KnownDepth, noise: float = DEFAULT_NOISE) -> Prediction:
    """Return the prediction for one image with its depth in metres, variance and trust corrected by measurements.

    Args:
        known: float (H, W), metres along the optical axis; 0, NaN or infinite where there is no measurement.
        noise: The standard deviation of a measurement, as a share of its depth.
    """
    if prediction.depth is None:
        raise SegdepthError(f"{argument('known_depth')} needs a model that predicts depth. Leave it out.")
    device = prediction.depth.device
    work = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64
    measurements = Measurements.of(known, noise, prediction.depth.shape, work)
    if not len(measurements):
        return prediction
    chosen = measurements.representatives()
    points = measurements[chosen]
    depth, deviation = _prior(prediction, points)
    log_depth, prior_variance = depth.log(), deviation.square()
    errors = measurements.depths.log() - log_depth[measurements.pixels]

    # A Gaussian process on the chosen points corrects the whole image.
    pixels = Pixels.of(*points.pixels, log_depth[points.pixels], deviation[points.pixels], depth.numel())
    process = ErrorProcess(pixels, errors[chosen], points.noise, free_scale=prediction.depth_kind != "metric")
    correction, remaining = _on_image(process, log_depth, deviation)

    # Every measurement is compared with an estimate that was made without it.
    expected, expected_variance = correction[measurements.pixels], (remaining * prior_variance)[measurements.pixels]
    expected[chosen], expected_variance[chosen] = process.left_out_mean, process.left_out_variance
    misses = errors - expected
    sizes = misses.abs() / (expected_variance + points.noise**2).sqrt()
    surprising, outliers = _find_outliers(measurements, misses, sizes)

    # How far those estimates miss sets the scale of the variance.
    evidence = sizes[chosen][~outliers[chosen]]
    tested = (process.left_out_variance / prior_variance[points.pixels]).quantile(0.75)
    variance = _rescaled(remaining, tested, evidence, prior_factor=1) * prior_variance
    cautious = _rescaled(remaining, tested, evidence, _UNCALIBRATED_FACTOR) * prior_variance
    if len(points) < FEWEST_TO_OUTVOTE:
        # So few leave the image's scale open. It may be off by their error, and by the model's own at these points.
        own = _UNCALIBRATED_FACTOR**2 * prior_variance[points.pixels].mean() / len(points)
        cautious += (errors[chosen].mean() - correction).square() + own * remaining

    # Each inlier is fused into its own pixel, and its residual corrects the pixels next to it.
    offsets, fused_variance = _fuse(measurements, misses, expected_variance)
    fused, usual, inliers = errors + offsets, measurements[~surprising], measurements[~outliers]
    correction += _local_mean(fused[~surprising] - correction[usual.pixels], usual)
    correction[inliers.pixels] = fused[~outliers]
    variance[inliers.pixels] = cautious[inliers.pixels] = fused_variance[~outliers]

    depth = depth * correction.exp()
    depth_var = (variance * (depth / _to_gaussian(prediction.calibration)).square()).to(device)
    return replace(
        prediction,
        depth=depth.to(device),
        depth_var=depth_var,
        depth_var_epistemic=_epistemic_part(prediction, depth_var),
        depth_kind="metric",
        depth_confirmed=_confirmed(cautious, prediction.calibration).to(device),
    )


def apply_to_batch(prediction: Prediction, known: Sequence[KnownDepth], noise: float) -> Prediction:
    """Correct each image of a batched prediction with its known depths, and return the batch."""
    singles = [apply_known_depth(prediction[index], each, noise) for index, each in enumerate(known)]
    if all(single.depth_confirmed is None for single in singles):
        return prediction
    stacks: dict[str, Any] = {}
    for name in ("depth", "depth_var", "depth_var_epistemic"):
        maps = [getattr(single, name) for single in singles]
        if any(values is None for values in maps) or any(single.depth_kind != "metric" for single in singles):
            raise SegdepthError(
                "This model gets its metres or its variance from known depths, and an image of the batch has none. "
                "Give the predictor a list of the images instead."
            )
        stacks[name] = torch.stack(maps)
    confirmed = torch.zeros_like(stacks["depth"], dtype=torch.bool)
    for index, single in enumerate(singles):
        if single.depth_confirmed is not None:
            confirmed[index] = single.depth_confirmed
    return replace(prediction, **stacks, depth_confirmed=confirmed, depth_kind="metric")


def _prior(prediction: Prediction, points: Measurements) -> tuple[Tensor, Tensor]:
    """Return the depth in metres and the Gaussian deviation of its logarithm, each (H, W) on the points' device."""
    assert prediction.depth is not None
    values, variance, calibration = prediction.depth, prediction.depth_var, prediction.calibration
    deviation = torch.zeros_like(values) if variance is None else relative_deviation(values, variance)
    if calibration and calibration.depth_interval:
        deviation = deviation * _to_gaussian(calibration)
    elif (aleatoric := prediction.depth_var_aleatoric) is None or not aleatoric.any():
        deviation = (deviation.square() + _USUAL_DEVIATION**2).sqrt()  # disagreement alone is far too small
    values, deviation = values.to(points.known.device), deviation.to(points.known.device).clamp(*_DEVIATION_RANGE)
    if prediction.depth_kind == "inverse":
        # The unknown shift makes a deviation relative to inverse depth meaningless where that is near 0.
        return _from_inverse(values, points), deviation.clamp(max=2 * _USUAL_DEVIATION)
    ratio = float((points.depths / values[points.pixels].clamp(min=1e-12)).median())
    if prediction.depth_kind == "relative":
        values = values * ratio
    elif ratio > 50 and points.depths.median() > 50:
        raise SegdepthError(
            f"The known depths are {ratio:.0f} times the predicted ones, so they are probably not in metres. "
            f"Convert them, as in {'millimetres / 1000' if ratio > 300 else 'centimetres / 100'}."
        )
    return values.clamp(min=LEAST_DEPTH), deviation


def _from_inverse(values: Tensor, points: Measurements) -> Tensor:
    """Return metres from inverse depth, by a line that is fitted with repeated medians."""
    predicted, measured = values[points.pixels].cpu().numpy(), points.depths.cpu().numpy()
    slope, shift = siegelslopes(1 / measured, predicted) if np.ptp(predicted) else (0.0, 0.0)
    if not slope > 0:
        raise SegdepthError(
            "This model's inverse depth has an unknown scale and shift, and the known depths do not settle both. "
            "Measure at least one near and one far point."
        )
    return 1 / (values * float(slope) + float(shift)).clamp(min=0.1 / float(measured.max()))


def _on_image(process: ErrorProcess, log_depth: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the posterior mean, and the posterior variance as a share of the prior one, each (H, W)."""
    size = log_depth.shape
    step = max(1, math.sqrt(log_depth.numel() / _GRID_PIXELS))
    grid = [math.ceil(side / step) for side in size]
    axes = [torch.linspace(0, side - 1, count, device=log_depth.device) for side, count in zip(size, grid, strict=True)]
    maps = interpolate(torch.stack([log_depth, deviation])[None], grid, mode="bilinear", align_corners=True)[0]
    rows, columns = torch.meshgrid(*axes, indexing="ij")
    pixels = Pixels.of(rows, columns, maps[0], maps[1], log_depth.numel())
    mean, variance = process.at(pixels)
    maps = torch.stack([mean, variance / pixels.deviation.square()]).reshape(1, 2, *grid)
    mean, remaining = interpolate(maps, size, mode="bilinear", align_corners=True)[0]
    return mean, remaining.clamp(min=1e-4)


def _fuse(points: Measurements, misses: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Weigh measurements against estimates of that `variance` which they miss by `misses`, all (N,) in log depth.

    Return the fused value's offset from the measurement, and its variance. An estimate that misses by more than the
    sensor's noise explains is taken to be that much less certain, so a measured object stays as it was measured.
    """
    variance = torch.maximum(variance, misses.square() - (3 * points.noise) ** 2)
    gain = variance / (variance + points.noise**2)
    return (gain - 1) * misses, gain * max(points.noise, _DEVIATION_RANGE[0]) ** 2


def _find_outliers(measurements: Measurements, misses: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return which measurements have large residuals, and which of those are outliers: their neighbours disagree too.

    Args:
        misses, sizes: (N,): how far each lies from its estimate, in log depth and in deviations.
    """
    surprising = (sizes > _SURPRISING_DEVIATIONS * sizes.median().clamp(min=1)) & (misses.abs() > _SURPRISING_ERROR)
    outliers = torch.zeros_like(surprising)
    if len(measurements) >= FEWEST_TO_OUTVOTE:
        neighbours, agreeing = measurements[surprising].votes()
        outliers[surprising] = (agreeing < 2) | (3 * agreeing < neighbours)
    return surprising, outliers


def _rescaled(remaining: Tensor, tested: Tensor, sizes: Tensor, prior_factor: float) -> Tensor:
    """Scale the share of the variance that remains by the `sizes` of the leave-one-out errors, in deviations.

    Those errors speak only for the share that was `tested`: what remains at one measurement, given the others. The
    rest, at pixels that lie further from any measurement, is scaled by `prior_factor` alone.
    """
    factor = (_PRIOR_POINTS * prior_factor + sizes.sum() / _USUAL_MISS) / (_PRIOR_POINTS + len(sizes))
    near = torch.minimum(remaining, tested)
    return near * factor.square() + (remaining - near) * prior_factor**2


def _local_mean(values: Tensor, points: Measurements) -> Tensor:
    """Return a map (H, W) with the local mean of the values (N,) at the points, which fades to 0 away from them."""
    size = points.known.shape
    sums = values.new_zeros(1, 2, *size)
    sums[0, 0][points.pixels], sums[0, 1][points.pixels] = values, 1.0
    step = math.ceil(math.sqrt(size.numel() / _GRID_PIXELS))
    sums = avg_pool2d(sums, step, ceil_mode=True, divisor_override=1)
    sums = avg_pool2d(pad(sums, (1, 1, 1, 1)), 3, stride=1, divisor_override=1) + sums
    sums = interpolate(sums, scale_factor=step, mode="bilinear")[0, :, : size[0], : size[1]]
    return sums[0] / (sums[1] + 0.5)


def _confirmed(variance: Tensor, calibration: Calibration | None) -> Tensor:
    """Return where the chance of failing δ1 is within the calibration's risk, if log errors have Laplace tails."""
    risk = calibration.depth_trust.risk if calibration and calibration.depth_trust else 0.1
    return variance <= 2 * (math.log(1.25) / math.log(risk)) ** 2


def _to_gaussian(calibration: Calibration | None) -> float:
    """Return the factor from a model's deviation to that of a Gaussian with the same calibrated interval."""
    if calibration is None or not (interval := calibration.depth_interval) or not interval.reach:
        return 1.0
    return interval.reach / NormalDist().inv_cdf((1 + interval.level) / 2)


def _epistemic_part(prediction: Prediction, depth_var: Tensor) -> Tensor:
    """Return the part of the new variance that keeps the epistemic share of the old one."""
    if prediction.depth_var is None or prediction.depth_var_epistemic is None:
        return torch.zeros_like(depth_var)
    return depth_var * (prediction.depth_var_epistemic / prediction.depth_var).nan_to_num(0).clamp(0, 1)
