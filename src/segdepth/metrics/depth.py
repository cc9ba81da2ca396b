"""One pass over the depth of an image."""

from dataclasses import replace

import torch
from torch import Tensor

from segdepth.core.bands import row_chunks
from segdepth.core.errors import SegdepthError
from segdepth.core.scene import valid_depth
from segdepth.metrics.depth_pixels import DepthPixels, factor, within
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import depth_uncertainty
from segdepth.metrics.pixels import VALUES_PER_PIXEL, select
from segdepth.metrics.rows import Row
from segdepth.metrics.score import Counts, count_scores, finish_scores
from segdepth.metrics.scores.ause import AUSE, count_ause
from segdepth.metrics.scores.basics import count_errors
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import MetricState, to_row
from segdepth.metrics.verdicts import PixelErrors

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


def count_depth(
    estimate: Estimate,
    truth: Tensor,
    depth_range: tuple[float, float],
    scoring: Scoring,
    tally: MetricState,
    judge: bool,
) -> tuple[Row, PixelErrors | None]:
    """Adds an image to the tally's totals. Returns its row, and with `judge` its verdicts inside the scored window.

    `truth` is float32 or float64 (H, W), metres.
    """
    window = scored_window(truth.shape, scoring, estimate.source)
    maps = {key: value[window].to(truth.device) for key, value in vars(estimate).items() if _is_depth_map(key, value)}
    truth, depth = truth[window], maps["depth"]
    scores, counts = scoring.chosen("depth"), Counts(tally, truth.device, edges=scoring.band_edges(depth_range))
    valid, wrong = (torch.empty(truth.shape, dtype=torch.bool, device=truth.device) for _ in range(2))
    for rows in row_chunks(len(truth), VALUES_PER_PIXEL * truth.shape[1], truth.device):
        valid[rows] = counted = valid_depth(truth[rows], depth_range)
        factors = factor(depth[rows], truth[rows])
        wrong[rows] = counted & ~within(factors)
        variance = select(maps["depth_var"][rows], counted) if "depth_var" in maps else None
        pixels = DepthPixels(
            select(depth[rows], counted), select(truth[rows], counted), select(factors, counted), variance
        )
        count_errors(pixels, counts)
        count_scores(scores, pixels, counts)

    assert tally.basis is not None
    verdicts = None
    if judge and tally.basis.measure is not None:
        verdicts = PixelErrors(
            depth_uncertainty(tally.basis.measure, replace(estimate, **maps)), valid, wrong
        ).levelled(0)
        if AUSE in scores:
            count_ause(verdicts, (depth - truth).abs_(), counts)
    finish_scores(scores, counts)
    return to_row(**counts.row), verdicts


def fails_delta1(depth: Tensor, truth: Tensor) -> Tensor:
    """bool, for metres of one shape: where a depth counts as wrong."""
    return ~within(factor(depth, truth))


def _is_depth_map(key: str, value: object) -> bool:
    return key.startswith("depth") and value is not None
