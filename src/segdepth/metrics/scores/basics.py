"""What every image's row has, whichever scores are wanted. Comparisons tell from it whether two truths are the same."""

import torch

from segdepth.metrics.pixels import add_at, count_true, select
from segdepth.metrics.score import ClassPixels, Counts, DepthPixels, within


def count_outcomes(pixels: ClassPixels, counts: Counts) -> None:
    """Until `finish_outcomes`, scores may read "outcomes" and "missed": the wrong pixels by their label."""
    add_at(counts.column("outcomes", (pixels.classes, pixels.bins, 3), torch.int64), pixels.outcome)
    add_at(counts.column("missed", (pixels.classes,), torch.int64), select(pixels.labels, pixels.wrong))


def finish_outcomes(counts: Counts) -> None:
    right = counts.row.pop("outcomes")[..., 1].sum(1)
    truth = right + counts.row.pop("missed")
    counts.row |= {"pixels": truth.sum(), "right": right.sum(), "truth": truth}


def count_errors(pixels: DepthPixels, counts: Counts) -> None:
    counts.add("pixels", torch.full((), len(pixels.truth), device=counts.device))
    counts.add("truth", pixels.exact_truth.sum())
    counts.add("squared", pixels.squared.sum())
    counts.add("relative", pixels.relative.sum())
    counts.add("within", torch.stack([count_true(within(pixels.factor, power)) for power in (1, 2, 3)]))
