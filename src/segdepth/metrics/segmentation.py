"""One pass over the class probabilities of an image."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from segdepth.metrics.aside import BackgroundWorker
from segdepth.metrics.checks import check_class_count
from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import class_uncertainty
from segdepth.metrics.pixels import class_chunks
from segdepth.metrics.rows import Row
from segdepth.metrics.score import Counts, count_scores, finish_scores
from segdepth.metrics.scores.ace import ACE
from segdepth.metrics.scores.basics import count_outcomes, finish_outcomes
from segdepth.metrics.scores.ece import ECE
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import MetricState, to_row
from segdepth.metrics.verdicts import PixelErrors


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
