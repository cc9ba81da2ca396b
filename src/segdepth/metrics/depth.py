"""The scores of depth: its errors, and how well its uncertainty describes them."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.calibration import LEAST_DEPTH, relative_deviation
from segdepth.core.devices import row_chunks
from segdepth.core.example import valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics import ranking
from segdepth.metrics.pixels import (
    VALUES_PER_PIXEL,
    Buckets,
    add_at,
    at_most,
    compare,
    count_true,
    ordered,
    pixel_chunks,
    quantiles,
    select,
    sum_at,
)
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counts, Formula, PixelErrors, Score, Totals, count_scores, finish_scores, per_pixel
from segdepth.storage.arrays import DEPTH_KEYS

_DELTA = 1.25
_LEAST_VARIANCE = 1e-12
_COVERAGE_LEVELS = 100
_AUSE_STEPS = 50


@dataclass(frozen=True)
class DepthPixels:
    """The valid pixels of a chunk of one image. Derived values are computed on first use; modify none in place.

    Attributes:
        depth: float (N,), metres, as predicted.
        truth: float (N,), metres.
        factor: float (N,), the larger of their two ratios.
        variance: float (N,), square metres; None if the prediction has none.
    """

    depth: Tensor
    truth: Tensor
    factor: Tensor
    variance: Tensor | None

    @cached_property
    def truth64(self) -> Tensor:
        """`truth` as float64."""
        return self.truth.double()

    @cached_property
    def error(self) -> Tensor:
        """float64 (N,), the absolute error in metres."""
        return (self.depth.double() - self.truth64).abs_()

    @cached_property
    def squared(self) -> Tensor:
        """float64 (N,), the squared error."""
        return self.error * self.error

    @cached_property
    def relative(self) -> Tensor:
        """float64 (N,), the error ÷ the truth."""
        return self.error / self.truth64


def fails_delta1(depth: Tensor, truth: Tensor) -> Tensor:
    """Return where a depth counts as wrong, as a bool tensor. Both inputs are metres of one shape."""
    return ~_meets_delta(_factor(depth, truth))


def _factor(depth: Tensor, truth: Tensor) -> Tensor:
    """Return the larger of the two ratios in the inputs' precision, in which 1 / 0.8 is exactly 1.25."""
    return torch.maximum(depth, truth).div_(torch.minimum(depth, truth).clamp_(min=0).abs_())


def _meets_delta(factors: Tensor, power: int = 1) -> Tensor:
    return compare(factors, operator.lt, _DELTA**power)


def count_depth(
    prediction: Prediction,
    truth: Tensor,
    counts: Counts,
    *,
    scores: Sequence[Score[DepthPixels]],
    depth_range: tuple[float, float],
    window: tuple[slice, slice],
    measure: str | None,
) -> PixelErrors | None:
    """Count the `window` of one image. Return the errors inside it if an uncertainty `measure` is given.

    `truth` is float32 or float64 (H, W), metres.
    """
    given = {key: getattr(prediction, key) for key in DEPTH_KEYS}
    maps = {key: values[window].to(truth.device) for key, values in given.items() if values is not None}
    truth, depth = truth[window], maps["depth"]
    valid, wrong = (truth.new_empty(truth.shape, dtype=torch.bool) for _ in range(2))
    for rows in row_chunks(len(truth), VALUES_PER_PIXEL * truth.shape[1], truth.device):
        valid[rows] = mask = valid_depth(truth[rows], depth_range)
        factors = _factor(depth[rows], truth[rows])
        wrong[rows] = mask & ~_meets_delta(factors)
        variance = select(maps["depth_var"][rows], mask) if "depth_var" in maps else None
        pixels = DepthPixels(select(depth[rows], mask), select(truth[rows], mask), select(factors, mask), variance)
        _count_errors(pixels, counts)
        count_scores(scores, pixels, counts)

    errors = None
    if measure is not None:
        errors = PixelErrors(_uncertainty(measure, maps), valid, wrong).without_rounding_noise(0)
        if AUSE in scores:
            _count_ause(errors, (depth - truth).abs_(), counts)
    finish_scores(scores, counts)
    return errors


def _uncertainty(measure: str, maps: dict[str, Tensor]) -> Tensor:
    """Return float32 (H, W): square metres, but a pure number for "relative" and in the user's unit for "own"."""
    if measure == "relative":
        return relative_deviation(maps["depth"].float(), maps["depth_var"].float())
    if measure == "aleatoric":
        return (maps["depth_var"].float() - maps["depth_var_epistemic"].float()).clamp_(min=0)
    key = {"own": "depth_uncertainty", "total": "depth_var", "epistemic": "depth_var_epistemic"}[measure]
    return maps[key].float()


def _count_errors(pixels: DepthPixels, counts: Counts) -> None:
    """Count what every row has, whichever scores are wanted. Comparisons tell from it whether two truths agree."""
    counts.add("pixels", torch.full((), len(pixels.truth), device=counts.device))
    counts.add("truth", pixels.truth64.sum())
    counts.add("squared", pixels.squared.sum())
    counts.add("relative", pixels.relative.sum())
    counts.add("within", torch.stack([count_true(_meets_delta(pixels.factor, power)) for power in (1, 2, 3)]))


def _rmse(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("squared")(rows, pool))


def _rmse_per_image(rows: Rows, pool: Pool) -> Array:
    return pool.mean(np.sqrt(ratio(rows["squared"], rows["pixels"])))


def _count_logs(pixels: DepthPixels, counts: Counts) -> None:
    gap = pixels.depth.double().clamp(min=LEAST_DEPTH).div_(pixels.truth64.clamp(min=LEAST_DEPTH)).log_()
    counts.add("logs", torch.stack([gap.sum(), gap @ gap]))


def _rmse_log(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("logs", 1)(rows, pool))


def _silog(rows: Rows, pool: Pool) -> Array:
    variance = per_pixel("logs", 1)(rows, pool) - per_pixel("logs", 0)(rows, pool) ** 2
    return 100 * np.sqrt(variance.clip(min=0))


@lru_cache(maxsize=4)
def _band_buckets(edges: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Buckets:
    return Buckets(torch.tensor(edges[1:-1], dtype=dtype, device=device), right=True)


def _count_bands(pixels: DepthPixels, counts: Counts) -> None:
    """Count, for each distance band, the pixels, their squared and relative errors, and those that meet δ1."""
    bands = len(counts.edges) - 1
    band = _band_buckets(counts.edges, pixels.truth.dtype, counts.device)(pixels.truth)
    table = counts.table("bands", (4, bands), torch.float64)
    sum_at(table[1], band, pixels.squared)
    sum_at(table[2], band, pixels.relative)
    wrong_and_right = table.new_zeros(2, bands, dtype=torch.int64)
    add_at(wrong_and_right, band.add_(_meets_delta(pixels.factor).view(torch.uint8), alpha=bands))
    table[0] += wrong_and_right.sum(0)
    table[3] += wrong_and_right[1]


def _bands(totals: Totals) -> dict[str, Any]:
    pixels, squared, relative, right = totals.tables["bands"]
    bands = {
        "edges": totals.edges,
        "pixels": pixels.astype(np.int64),
        "rmse": np.sqrt(ratio(squared, pixels)),
        "abs_rel": ratio(relative, pixels),
        "delta1": ratio(right, pixels),
    }
    return {"bands": bands}


def _count_nll(pixels: DepthPixels, counts: Counts) -> None:
    if pixels.variance is not None:
        variance = pixels.variance.double().clamp(min=_LEAST_VARIANCE)
        z_squared = pixels.squared / variance
        counts.add("nll", (z_squared.sum() + variance.mul_(2 * math.pi).log_().sum()) / 2)


@lru_cache(maxsize=4)
def _level_buckets(device: torch.device) -> Buckets:
    """Return the map from z² to the least level, in per cent, at which the central interval holds the truth."""
    levels = torch.arange(_COVERAGE_LEVELS, dtype=torch.float64, device=device) / _COVERAGE_LEVELS
    return Buckets(2 * levels.erfinv() ** 2)


def _count_coverage(pixels: DepthPixels, counts: Counts) -> None:
    table = counts.table("coverage", (_COVERAGE_LEVELS + 1,), torch.int64)
    if pixels.variance is not None:
        z_squared = pixels.squared / pixels.variance.double().clamp(min=_LEAST_VARIANCE)
        add_at(table, _level_buckets(counts.device)(z_squared))


def _coverage(totals: Totals) -> dict[str, Any]:
    counts = totals.tables["coverage"]
    levels, observed = np.arange(1, _COVERAGE_LEVELS) / _COVERAGE_LEVELS, ratio(counts.cumsum()[1:-1], counts.sum())
    return {"calibration_error": np.abs(observed - levels).mean(), "coverage": {"level": levels, "observed": observed}}


def _count_ause(errors: PixelErrors, absolute: Tensor, counts: Counts) -> None:
    """Count the sparsification curves of a whole image. `absolute` is its float (H, W) absolute error in metres."""
    total = counts.table("sparsification", (2, _AUSE_STEPS + 1), torch.float64)
    if len(errors.values[0]) == 0:
        counts.add("ause", total.new_tensor(math.nan))
        return
    curves = torch.stack([_uncertainty_curve(errors, absolute), _oracle_curve(ordered(absolute, errors.valid))])
    total += curves
    counts.add("ause", torch.trapezoid(curves[0] - curves[1], dx=1 / _AUSE_STEPS))


def _uncertainty_curve(errors: PixelErrors, absolute: Tensor) -> Tensor:
    ascending, _ = errors.ascending
    cuts = quantiles(ascending, _AUSE_STEPS)[1:]
    step_of, squares = Buckets(cuts), absolute.new_zeros(_AUSE_STEPS + 1, dtype=torch.float64)
    for uncertainty, error, valid in pixel_chunks(errors.uncertainty, absolute, errors.valid):
        sum_at(squares, step_of(select(uncertainty, valid)), select(error, valid).double().square_())
    return _sparsification_curve(squares[:-1], at_most(cuts, ascending))


def _oracle_curve(ascending: Tensor) -> Tensor:
    kept = at_most(quantiles(ascending, _AUSE_STEPS)[1:], ascending)
    steps = ascending.tensor_split(kept[:-1].tolist())
    return _sparsification_curve(torch.stack([_sum_of_squares(step) for step in steps]), kept)


def _sum_of_squares(values: Tensor) -> Tensor:
    sums = (chunk.double().square().sum() for (chunk,) in pixel_chunks(values))
    return sum(sums, values.new_zeros((), dtype=torch.float64))


def _sparsification_curve(squares: Tensor, kept: Tensor) -> Tensor:
    """Return float64 (steps + 1,), metres: the RMSE that is left as ever more of the highest-ranked pixels are removed.

    From the lowest step upwards, `squares` has the squared errors in each step, and `kept` the pixels up to its end.
    """
    rmse = (squares.cumsum(0) / kept).sqrt_()
    return torch.cat([rmse.flip(0), rmse.new_zeros(1)])


def _sparsification(totals: Totals) -> dict[str, Any]:
    curves = np.full((2, _AUSE_STEPS + 1), np.nan)
    if "ause" in totals.rows:
        curves = ratio(totals.tables["sparsification"], np.count_nonzero(totals.rows["pixels"]))
    removed = np.arange(_AUSE_STEPS + 1) / _AUSE_STEPS
    return {"sparsification": {"removed": removed, "rmse": curves[0], "oracle": curves[1]}}


_AUSE_FORMULA = Formula("ause", lambda rows, pool: pool.mean(rows["ause"]))
AUSE: Score[DepthPixels] = Score("ause", "lower", formula=_AUSE_FORMULA, entries=_sparsification)
# In the order of the report.
SCORES: tuple[Score[DepthPixels], ...] = (
    Score("rmse", "lower", formula=Formula("squared", _rmse)),
    Score("rmse_per_image", "lower", formula=Formula("squared", _rmse_per_image)),
    Score("abs_rel", "lower", formula=per_pixel("relative")),
    Score("rmse_log", "lower", _count_logs, formula=Formula("logs", _rmse_log)),
    Score("silog", "lower", _count_logs, formula=Formula("logs", _silog)),
    *(Score(f"delta{power}", "higher", formula=per_pixel("within", power - 1)) for power in (1, 2, 3)),
    Score("bands", "lower", _count_bands, entries=_bands),
    Score("nll", "lower", _count_nll, formula=per_pixel("nll")),
    Score("coverage", "lower", _count_coverage, entries=_coverage),
    AUSE,
    *ranking.SCORES,
)
