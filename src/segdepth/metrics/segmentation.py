"""One pass over the class probabilities of an image."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from segdepth.core.bands import bands
from segdepth.metrics.checks import check_class_count
from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import class_uncertainty
from segdepth.metrics.pixels import VALUES_PER_PIXEL, add_at, count_true
from segdepth.metrics.rows import Row
from segdepth.metrics.score import Counts, count_scores, finish_row
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import Tally
from segdepth.metrics.verdicts import Verdicts


def count_classes(
    estimate: Estimate, labels: Tensor, classes: int, scoring: Scoring, tally: Tally, judge: bool
) -> tuple[Row, Verdicts | None]:
    """Adds an image to the tally's totals. Returns its row, and with `judge` its verdicts.

    `labels` is an integer (H, W) map that is negative where void.
    """
    assert tally.basis is not None
    measure, scores = tally.basis.measure, scoring.chosen("segmentation")
    given = estimate.class_uncertainty if measure == "own" else estimate.entropy_epistemic
    counts = Counts(tally, labels.device, bins=scoring.bins)
    verdicts = Verdicts.empty(labels) if judge else None
    for rows, probs in _bands(estimate, classes, labels.device):
        pixels = ClassPixels(probs, labels[rows].flatten())
        _count_truth(pixels, counts)
        count_scores(scores, pixels, counts)
        if verdicts is not None:
            extra = None if given is None else given[rows].flatten().to(probs.device)
            verdicts.uncertainty[rows].view(-1).copy_(class_uncertainty(measure, probs, pixels.confidence, extra))
            verdicts.valid[rows].view(-1).copy_(pixels.valid)
            verdicts.wrong[rows].view(-1).copy_(pixels.wrong)
    # However small an entropy is, most of it comes from the small probabilities, and they keep their digits.
    share = 0.5 if measure == "total" else math.inf
    return finish_row(scores, counts), verdicts and verdicts.levelled(0 if measure == "own" else 1, share)


def _bands(estimate: Estimate, classes: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the image with their float32 (C, N) probabilities, which are read from memory only here."""
    assert estimate.probs is not None
    top = 0
    for strip in estimate.probs():
        check_class_count(tuple(strip.shape), classes, estimate.source)
        height, width = strip.shape[1:]
        for rows in bands(height, max(classes, VALUES_PER_PIXEL) * width, device):
            yield slice(top + rows.start, top + rows.stop), strip[:, rows].to(device).contiguous().flatten(1)
        top += height


def _count_truth(pixels: ClassPixels, counts: Counts) -> None:
    """What every row has, whichever scores are wanted."""
    counts.add("pixels", count_true(pixels.valid))
    counts.add("right", count_true(pixels.valid ^ pixels.wrong))
    add_at(counts.column("truth", (len(pixels.probs),), torch.int64), pixels.labels, pixels.weights)
