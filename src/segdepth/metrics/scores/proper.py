"""The two proper scores of class probabilities."""

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.score import Counts, Score, per_pixel

_LEAST_PROBABILITY = 1e-12


def _count_brier(pixels: ClassPixels, counts: Counts) -> None:
    squares = pixels.over_classes(lambda probs: (probs * probs).sum(0)).double()
    counts.add("brier", pixels.total(squares.sub_(pixels.of_label.double(), alpha=2).add_(1).clamp_(min=0)))


def _count_nll(pixels: ClassPixels, counts: Counts) -> None:
    counts.add("nll", pixels.total(pixels.of_label.double().clamp_(min=_LEAST_PROBABILITY).log_().neg_()))


BRIER = Score("brier", "lower", _count_brier, formula=per_pixel("brier"))
NLL = Score("nll", "lower", _count_nll, formula=per_pixel("nll"))
