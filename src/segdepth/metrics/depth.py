"""The scores of depth: its errors, and how well its uncertainty describes them."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.calibration import LEAST_DEPTH, relative_deviation
from segdepth.core.example import valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics import ranking
from segdepth.metrics.order import Buckets, Sorted, bucketize, select
from segdepth.metrics.pixels import VALUES_PER_PIXEL, add_at, chunks, compare, count_true, on_host, pixel_chunks, sum_at
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counts, Formula, PixelErrors, Score, Totals, count_scores, finish_scores, per_pixel
from segdepth.storage.arrays import DEPTH_KEYS

_DELTA = 1.25
_LEAST_VARIANCE = 1e-12
_COVERAGE_LEVELS = 100
# The z² up to which the central Gaussian interval of each level, in per cent, holds the truth.
_LEVEL_CUTS = tuple(NormalDist().inv_cdf((1 + level / _COVERAGE_LEVELS) / 2) ** 2 for level in range(_COVERAGE_LEVELS))
_AUSE_STEPS = 50


@dataclass(frozen=True)
class DepthPixels:
    """A chunk of each image of a batch. Derived values are computed on first use; modify none in place.

    On an accelerator, pixels without truth are included with any values, so sum with `total` or `tally`.

    Attributes:
        depth: float (B, N), metres, as predicted.
        truth: float (B, N), metres.
        factor: float (B, N), the larger of their two ratios.
        variance: float (B, N), square metres; None if the prediction has none.
        valid: bool (B, N), the pixels that count; None if all do.
    """

    depth: Tensor
    truth: Tensor
    factor: Tensor
    variance: Tensor | None
    valid: Tensor | None

    def total(self, values: Tensor) -> Tensor:
        """Return the (B,) sums of float64 (B, N) values over the valid pixels."""
        return self.masked(values).sum(1)

    def tally(self, holds: Tensor) -> Tensor:
        """Count the valid pixels where a bool (B, N) tensor holds, as int64 (B,)."""
        return count_true(holds if self.valid is None else holds & self.valid)

    def masked(self, values: Tensor) -> Tensor:
        """Return (B, N) values with 0 for the pixels that do not count."""
        return values if self.valid is None else torch.where(self.valid, values, 0)

    @cached_property
    def truth64(self) -> Tensor:
        """`truth` as float64."""
        return self.truth.double()

    @cached_property
    def error(self) -> Tensor:
        """float64 (B, N), the absolute error in metres."""
        return (self.depth.double() - self.truth64).abs_()

    @cached_property
    def squared(self) -> Tensor:
        """float64 (B, N), the squared error."""
        return self.error * self.error

    @cached_property
    def relative(self) -> Tensor:
        """float64 (B, N), the error ÷ the truth."""
        return self.error / self.truth64

    @cached_property
    def variance64(self) -> Tensor:
        """`variance` as float64, with a floor that allows a division."""
        assert self.variance is not None
        return self.variance.to(torch.float64, copy=True).clamp_(min=_LEAST_VARIANCE)

    @cached_property
    def z_squared(self) -> Tensor:
        """float64 (B, N), the squared error ÷ the variance."""
        return self.squared / self.variance64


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
    """Count the `window` of each image of a batch. Return the errors inside it if an uncertainty `measure` is given.

    `truth` is float32 or float64 (B, H, W), metres.
    """
    given, inside = {key: getattr(prediction, key) for key in DEPTH_KEYS}, (slice(None), *window)
    maps = {key: values[inside].to(truth.device) for key, values in given.items() if values is not None}
    truth, depth = truth[inside], maps["depth"]
    images, height, width = truth.shape
    valid, wrong = (truth.new_empty(truth.shape, dtype=torch.bool) for _ in range(2))
    for rows in chunks(height, VALUES_PER_PIXEL * images * width, truth.device):
        valid[:, rows] = mask = valid_depth(truth[:, rows], depth_range)
        factors = _factor(depth[:, rows], truth[:, rows])
        wrong[:, rows] = mask & ~_meets_delta(factors)
        known, predicted = select(truth[:, rows], mask), select(depth[:, rows], mask).values
        variance = select(maps["depth_var"][:, rows], mask).values if "depth_var" in maps else None
        pixels = DepthPixels(predicted, known.values, select(factors, mask).values, variance, known.mask)
        counts.add("pixels", known.count)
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
    """Return float32 (B, H, W): square metres, but a pure number for "relative" and in the user's unit for "own"."""
    if measure == "relative":
        return relative_deviation(maps["depth"].float(), maps["depth_var"].float())
    if measure == "aleatoric":
        return (maps["depth_var"].float() - maps["depth_var_epistemic"].float()).clamp_(min=0)
    key = {"own": "depth_uncertainty", "total": "depth_var", "epistemic": "depth_var_epistemic"}[measure]
    return maps[key].float()


def _count_errors(pixels: DepthPixels, counts: Counts) -> None:
    """Count what every row has, whichever scores are wanted. Comparisons tell from it whether two truths agree."""
    counts.add("truth", pixels.total(pixels.truth64))
    counts.add("squared", pixels.total(pixels.squared))
    counts.add("relative", pixels.total(pixels.relative))
    counts.add("within", torch.stack([pixels.tally(_meets_delta(pixels.factor, power)) for power in (1, 2, 3)], 1))


def _rmse(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("squared")(rows, pool))


def _rmse_per_image(rows: Rows, pool: Pool) -> Array:
    return pool.mean(np.sqrt(ratio(rows["squared"], rows["pixels"])))


def _count_logs(pixels: DepthPixels, counts: Counts) -> None:
    gap = pixels.depth.double().clamp(min=LEAST_DEPTH).div_(pixels.truth64.clamp(min=LEAST_DEPTH)).log_()
    counts.add("logs", torch.stack([pixels.total(gap), pixels.total(gap.square_())], 1))


def _rmse_log(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("logs", 1)(rows, pool))


def _silog(rows: Rows, pool: Pool) -> Array:
    variance = per_pixel("logs", 1)(rows, pool) - per_pixel("logs", 0)(rows, pool) ** 2
    return 100 * np.sqrt(variance.clip(min=0))


def _silog_per_image(rows: Rows, pool: Pool) -> Array:
    return pool.mean(_silog(rows, Pool(None)))


def _scale_ratio(rows: Rows, pool: Pool) -> Array:
    return np.exp(per_pixel("logs", 0)(rows, pool))


def _count_bands(pixels: DepthPixels, counts: Counts) -> None:
    """Count, for each distance band, the pixels, their squared and relative errors, and those that meet δ1."""
    bands = len(counts.edges) - 1
    band = bucketize(pixels.truth, counts.edges[1:-1], right=True)
    table = counts.table("bands", (4, bands), torch.float64)
    sums = table.new_zeros(2, counts.images, bands)
    sum_at(sums[0], band, pixels.masked(pixels.squared))
    sum_at(sums[1], band, pixels.masked(pixels.relative))
    wrong_and_right = table.new_zeros(2, bands, dtype=torch.int64)
    add_at(wrong_and_right, band.add_(_meets_delta(pixels.factor).view(torch.uint8), alpha=bands), pixels.valid)
    table += torch.cat([wrong_and_right.sum(0, keepdim=True), sums.sum(1), wrong_and_right[1:]])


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
        terms = pixels.variance64.log().add_(pixels.z_squared)
        counts.add("nll", pixels.total(terms.add_(math.log(2 * math.pi))) / 2)


def _count_coverage(pixels: DepthPixels, counts: Counts) -> None:
    table = counts.table("coverage", (_COVERAGE_LEVELS + 1,), torch.int64)
    if pixels.variance is not None:
        add_at(table, bucketize(pixels.z_squared, _LEVEL_CUTS), pixels.valid)


def _coverage(totals: Totals) -> dict[str, Any]:
    counts = totals.tables["coverage"]
    levels, observed = np.arange(1, _COVERAGE_LEVELS) / _COVERAGE_LEVELS, ratio(counts.cumsum()[1:-1], counts.sum())
    return {"calibration_error": np.abs(observed - levels).mean(), "coverage": {"level": levels, "observed": observed}}


def _count_ause(errors: PixelErrors, absolute: Tensor, counts: Counts) -> None:
    """Count the sparsification curves of whole images. `absolute` is their float (B, H, W) error in metres."""
    ascending, oracle = errors.ascending[0], select(absolute, errors.valid).sort()
    by_uncertainty = _sparsification_curve(errors.uncertainty, ascending, absolute, errors.valid)
    curves = torch.stack([by_uncertainty, _sparsification_curve(absolute, oracle, absolute, errors.valid)], 1)
    total = counts.table("sparsification", (2, _AUSE_STEPS + 1), torch.float64)
    total += torch.where(ascending.count[:, None, None] > 0, curves, 0).sum(0)
    counts.add("ause", torch.trapezoid(curves[:, 0] - curves[:, 1], dx=1 / _AUSE_STEPS))


def _sparsification_curve(ranking: Tensor, ascending: Sorted, absolute: Tensor, valid: Tensor) -> Tensor:
    """Return float64 (B, steps + 1), metres: the RMSE that is left as ever more of the highest-ranked pixels go.

    `ascending` has the valid values of the (B, H, W) `ranking`. An image without any gets NaN.
    """
    cuts = ascending.quantiles(_AUSE_STEPS)[:, 1:]
    kept = ascending.at_most(cuts)
    if ranking is absolute and on_host(kept.device):  # the errors are sorted, so each step is a slice of them
        squares = torch.stack([_sum_of_squares(step) for step in ascending.values.tensor_split(kept[0].tolist(), 1)], 1)
    else:
        step_of, squares = Buckets(cuts), cuts.new_zeros(len(cuts), _AUSE_STEPS + 1, dtype=torch.float64)
        for ranks, error, counted in pixel_chunks(ranking, absolute, valid):
            chosen = select(error, counted)
            squared = chosen.values.double().square()
            squared = squared if chosen.mask is None else torch.where(chosen.mask, squared, 0)
            sum_at(squares, step_of(select(ranks, counted).values), squared)
    rmse = (squares[:, :-1].cumsum(1) / kept).sqrt_()
    return torch.cat([rmse.flip(1), rmse.new_zeros(len(rmse), 1)], 1)


def _sum_of_squares(values: Tensor) -> Tensor:
    sums = (chunk.double().square().sum(1) for (chunk,) in pixel_chunks(values))
    return sum(sums, values.new_zeros(1, dtype=torch.float64))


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
    Score("silog_per_image", "lower", _count_logs, formula=Formula("logs", _silog_per_image)),
    Score("scale_ratio", None, _count_logs, formula=Formula("logs", _scale_ratio)),
    *(Score(f"delta{power}", "higher", formula=per_pixel("within", power - 1)) for power in (1, 2, 3)),
    Score("bands", "lower", _count_bands, entries=_bands),
    Score("nll", "lower", _count_nll, formula=per_pixel("nll")),
    Score("coverage", "lower", _count_coverage, entries=_coverage),
    AUSE,
    *ranking.SCORES,
)
