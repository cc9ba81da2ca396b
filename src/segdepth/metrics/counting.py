"""One pass over the pixels of an image, for each task."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from segdepth.core.calibration import relative_deviation
from segdepth.core.devices import row_chunks
from segdepth.core.errors import SegdepthError
from segdepth.core.example import valid_depth
from segdepth.core.fusion import TINY
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.pixel_errors import PixelErrors
from segdepth.metrics.pixels import VALUES_PER_PIXEL, BackgroundWorker, class_chunks, select
from segdepth.metrics.rows import Row
from segdepth.metrics.score import ClassPixels, Counts, DepthPixels, count_scores, factor, finish_scores, within
from segdepth.metrics.scores.basics import count_errors, count_outcomes, finish_outcomes
from segdepth.metrics.scores.ranking import AUSE, count_ause
from segdepth.metrics.scores.segmentation import ACE, ECE
from segdepth.metrics.settings import Scoring
from segdepth.metrics.state import Basis, MetricState, to_row
from segdepth.metrics.validation import check_class_count


def class_basis(estimate: Estimate, scoring: Scoring) -> Basis:
    measure: str = scoring.class_uncertainty
    if measure == "auto":
        measure = "total" if estimate.class_uncertainty is None else "own"
    needs = {"own": "class_uncertainty", "aleatoric": "entropy_epistemic", "epistemic": "entropy_epistemic"}
    _require(estimate, needs.get(measure), f"class uncertainty {measure!r}")
    return Basis(measure)


def depth_basis(estimate: Estimate, scoring: Scoring) -> Basis:
    measure: str = scoring.depth_uncertainty
    if measure == "auto" and estimate.depth_uncertainty is None and estimate.depth_var is None:
        return Basis(None)
    if measure == "auto":
        measure = "total" if estimate.depth_uncertainty is None else "own"
    needs = {"own": "depth_uncertainty", "total": "depth_var", "relative": "depth_var"}
    _require(estimate, needs.get(measure, "depth_var_epistemic"), f"depth uncertainty {measure!r}")
    return Basis(measure, estimate.depth_var is not None)


def _require(estimate: Estimate, key: str | None, measure: str) -> None:
    if key is not None and getattr(estimate, key) is None:
        remedy = "Give it, or several samples," if key.endswith("epistemic") else "Give it,"
        raise SegdepthError(
            f"{estimate.source} has no {key}, which the {measure} needs. {remedy} or score another uncertainty."
        )


def class_uncertainty(measure: str | None, pixels: ClassPixels, given: Tensor | None) -> Tensor:
    """float32 (N,). `given` is the own or the epistemic map (N,)."""
    if measure == "confidence":
        return 1 - pixels.confidence
    if measure == "total":
        return pixels.over_classes(_entropy)
    assert given is not None
    return (pixels.over_classes(_entropy) - given).clamp_(min=0) if measure == "aleatoric" else given


def _entropy(probs: Tensor) -> Tensor:
    # Summed in float32, the same probabilities in another order or place would differ in the last bit and not tie.
    return probs.clamp(min=TINY).log_().mul_(probs).sum(0, dtype=torch.float64).neg_().float()


def depth_uncertainty(measure: str, estimate: Estimate) -> Tensor:
    """float32 (H, W): square metres, but a pure number for "relative" and in the user's unit for "own"."""
    maps = {
        key: value.float() for key, value in vars(estimate).items() if key.startswith("depth") and value is not None
    }
    if measure == "relative":
        return relative_deviation(maps["depth"], maps["depth_var"])
    if measure == "aleatoric":
        return (maps["depth_var"] - maps["depth_var_epistemic"]).clamp_(min=0)
    return maps[{"own": "depth_uncertainty", "total": "depth_var", "epistemic": "depth_var_epistemic"}[measure]]


def count_classes(
    estimate: Estimate,
    labels: Tensor,
    classes: int,
    scoring: Scoring,
    tally: MetricState,
    judge: bool,
    aside: BackgroundWorker,
) -> tuple[Row, PixelErrors | None]:
    """Adds an image to the tally's totals. Returns its row, and with `judge` its verdicts.

    `labels` is an integer (H, W) map that is negative where void.
    """
    assert tally.basis is not None
    measure, scores = tally.basis.measure, scoring.chosen("segmentation")
    given = estimate.class_uncertainty if measure == "own" else estimate.entropy_epistemic
    counts = Counts(tally, labels.device)
    heavy, light = [each for each in scores if each is ACE], [each for each in scores if each is not ACE]
    verdicts = PixelErrors.empty(labels) if judge else None
    for rows, probs in _parts(estimate, classes, labels.device):
        pixels = ClassPixels(probs, labels[rows], scoring.bins if ECE in scores else 1)
        await_ace = aside.offer(partial(count_scores, heavy, pixels, counts))
        count_outcomes(pixels, counts)
        count_scores(light, pixels, counts)
        if verdicts is not None:
            extra = None if given is None else given[rows].flatten().to(labels.device)
            verdicts.uncertainty[rows].view(-1).copy_(class_uncertainty(measure, pixels, extra))
            verdicts.valid[rows].view(-1).copy_(pixels.valid)
            verdicts.wrong[rows].view(-1).copy_(pixels.wrong)
        await_ace()
    finish_scores(scores, counts)
    finish_outcomes(counts)
    # However small an entropy is, most of it comes from the small probabilities, and they keep their digits.
    share = 0.5 if measure == "total" else math.inf
    return to_row(**counts.row), verdicts and verdicts.levelled(0 if measure == "own" else 1, share)


def _parts(estimate: Estimate, classes: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the image with their float32 (C, rows, W) probabilities."""
    assert estimate.probs is not None
    top = 0
    for strip in estimate.probs():
        check_class_count(tuple(strip.shape), classes, estimate.source)
        for rows in class_chunks(classes, strip.shape[1:], device):
            yield slice(top + rows.start, top + rows.stop), strip[:, rows].to(device)
        top += strip.shape[1]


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
