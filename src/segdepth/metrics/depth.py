"""One pass over the depth of an image."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from segdepth.core.bands import bands
from segdepth.core.bounds import LEAST_DEPTH
from segdepth.core.errors import SegdepthError
from segdepth.core.scene import valid_depth
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import depth_uncertainty
from segdepth.metrics.pixels import VALUES_PER_PIXEL, add_at, ordered, pieces, quantiles, select
from segdepth.metrics.rows import Row
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import Tally, to_row
from segdepth.metrics.verdicts import Verdicts

LEVELS = 100
SPARSIFICATION_STEPS = 50
_DELTA = 1.25
_LEAST_VARIANCE = 1e-12
_EIGEN_SIZE, _EIGEN_WINDOW = (480, 640), (slice(45, 471), slice(41, 601))


def scored_window(size: tuple[int, ...], scoring: Scoring, source: str) -> tuple[slice, slice]:
    """The rows and columns in which depth is scored."""
    if not scoring.eigen_crop:
        return slice(None), slice(None)
    if size != _EIGEN_SIZE:
        raise SegdepthError(
            f"The Eigen crop is defined for NYUv2's 640×480 pixels, and the truth for {source} has "
            f"{size[1]}×{size[0]}. Score without it."
        )
    return _EIGEN_WINDOW


def band_edges(scoring: Scoring, depth_range: tuple[float, float]) -> list[float]:
    """Metres, from one end of the range to the other."""
    low, high = depth_range
    return [low, *(edge for edge in scoring.depth_bands if low < edge < high), high]


def count_depth(
    estimate: Estimate, truth: Tensor, depth_range: tuple[float, float], scoring: Scoring, tally: Tally, judge: bool
) -> tuple[Row, Verdicts | None]:
    """Adds an image to the tally's totals. Returns its row, and with `judge` its verdicts inside the scored window.

    `truth` is float32 or float64 (H, W), metres.
    """
    window = scored_window(truth.shape, scoring, estimate.source)
    maps = {key: value[window].to(truth.device) for key, value in vars(estimate).items() if _is_depth_map(key, value)}
    truth, depth = truth[window], maps["depth"]
    sums = _Sums(band_edges(scoring, depth_range), scoring.wanted("depth"), tally, truth.device)
    valid, wrong = (torch.empty(truth.shape, dtype=torch.bool, device=truth.device) for _ in range(2))
    for rows in bands(len(truth), VALUES_PER_PIXEL * truth.shape[1], truth.device):
        valid[rows] = counted = valid_depth(truth[rows], depth_range)
        factor = _factor(depth[rows], truth[rows])
        wrong[rows] = counted & ~(factor < _DELTA)
        variance = select(maps["depth_var"][rows], counted).double() if "depth_var" in maps else None
        sums.add(select(depth[rows], counted), select(truth[rows], counted), select(factor, counted), variance)

    assert tally.basis is not None
    if not judge or tally.basis.measure is None:
        return to_row(**sums.values), None
    uncertainty = depth_uncertainty(tally.basis.measure, replace(estimate, **maps))
    verdicts = Verdicts(uncertainty, valid, wrong).levelled(0)
    if "ause" in scoring.wanted("depth"):
        sums.values["ause"] = _ause(verdicts, (depth - truth).abs_(), tally)
    return to_row(**sums.values), verdicts


def fails_delta1(depth: Tensor, truth: Tensor) -> Tensor:
    """bool, for metres of one shape: where a depth counts as wrong."""
    return ~(_factor(depth, truth) < _DELTA)


def _is_depth_map(key: str, value: object) -> bool:
    return key.startswith("depth") and value is not None


def _factor(depth: Tensor, truth: Tensor) -> Tensor:
    """The larger of the two ratios. It keeps the inputs' precision, in which 1 / 0.8 is 1.25 as its author meant."""
    return torch.maximum(depth, truth).div_(torch.minimum(depth, truth).clamp_(min=0).abs_())


class _Sums:
    """The sums over the valid pixels of one image."""

    def __init__(self, edges: list[float], wanted: frozenset[str], tally: Tally, device: torch.device) -> None:
        self.wanted, self.tally, self.device = wanted, tally, device
        self.edges = torch.tensor(edges[1:-1], dtype=torch.float64, device=device)
        self.values: dict[str, Tensor] = {}

    def add(self, depth: Tensor, truth: Tensor, factor: Tensor, variance: Tensor | None) -> None:
        exact = truth.double()
        error = (depth - exact).abs_()
        squared, relative = error.square(), error / exact
        within = [factor < _DELTA**power for power in (1, 2, 3)]
        self._add("pixels", torch.full((), len(truth), device=self.device))
        self._add("truth", exact.sum())
        self._add("squared", squared.sum())
        self._add("relative", relative.sum())
        self._add("within", torch.stack([each.count_nonzero() for each in within]))
        if self.wanted & {"rmse_log", "silog"}:
            gap = depth.double().clamp(min=LEAST_DEPTH).div_(exact.clamp(min=LEAST_DEPTH)).log_()
            self._add("logs", torch.stack([gap.sum(), gap.square().sum()]))
        if "bands" in self.wanted:
            band = torch.bucketize(truth, self.edges.to(truth.dtype), right=True)
            table = self.tally.table("bands", (4, len(self.edges) + 1), torch.float64, self.device)
            for totals, amounts in zip(table, (None, squared, relative, within[0]), strict=True):
                add_at(totals, band, amounts)
        if variance is not None and self.wanted & {"nll", "coverage"}:
            self._add_gaussian(squared, variance.clamp_(min=_LEAST_VARIANCE))

    def _add_gaussian(self, squared: Tensor, variance: Tensor) -> None:
        half_z_squared = squared / (2 * variance)
        if "nll" in self.wanted:
            self._add("nll", (variance * (2 * math.pi)).log_().sum() / 2 + half_z_squared.sum())
        if "coverage" in self.wanted:
            # The least level, in per cent, at which the central interval holds the truth.
            level = half_z_squared.sqrt_().erf_().mul_(LEVELS).ceil_().long().clamp_(0, LEVELS)
            add_at(self.tally.table("coverage", (LEVELS + 1,), torch.int64, self.device), level)

    def _add(self, name: str, amount: Tensor) -> None:
        self.values[name] = self.values[name] + amount if name in self.values else amount


def _ause(verdicts: Verdicts, error: Tensor, tally: Tally) -> Tensor:
    total = tally.table("sparsification", (2, SPARSIFICATION_STEPS + 1), torch.float64, error.device)
    if not verdicts.valid.any():
        return total.new_tensor(math.nan)
    curves = torch.stack([_sparsification(by, error, verdicts.valid) for by in (verdicts.uncertainty, error)])
    total += curves
    return torch.trapezoid(curves[0] - curves[1], dx=1 / SPARSIFICATION_STEPS)


def _sparsification(ranking: Tensor, error: Tensor, valid: Tensor) -> Tensor:
    """float64 (steps + 1,), metres: the RMSE that is left as ever more of the highest-ranked pixels are removed."""
    ascending = ordered(ranking, valid)
    cuts = quantiles(ascending, SPARSIFICATION_STEPS)[1:]
    squares = torch.zeros(len(cuts) + 1, dtype=torch.float64, device=error.device)
    for ranks, errors, counted in pieces(ranking, error, valid):
        add_at(squares, torch.bucketize(select(ranks, counted), cuts), select(errors, counted).double().square_())
    rmse = (squares[:-1].cumsum(0) / torch.searchsorted(ascending, cuts, right=True)).sqrt_()
    return torch.cat([rmse.flip(0), rmse.new_zeros(1)])
