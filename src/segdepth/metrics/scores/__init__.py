"""Every score of each task, in the order of its report. A name that both tasks have has one formula."""

from typing import Any

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.depth_pixels import DepthPixels
from segdepth.metrics.score import Score
from segdepth.metrics.scores import ace, ause, bands, ece, errors, gaussian, overlap, proper, ranking, smece

_CLASSES: tuple[Score[ClassPixels], ...] = (
    overlap.MIOU,
    overlap.PIXEL_ACCURACY,
    ece.ECE,
    ace.ACE,
    smece.SMECE,
    proper.BRIER,
    proper.NLL,
    *ranking.SCORES,
)
_DEPTH: tuple[Score[DepthPixels], ...] = (
    *errors.SCORES,
    bands.BANDS,
    gaussian.NLL,
    gaussian.COVERAGE,
    ause.AUSE,
    *ranking.SCORES,
)
BY_TASK: dict[str, tuple[Score[Any], ...]] = {"segmentation": _CLASSES, "depth": _DEPTH}
BY_NAME = {score.name: score for scores in BY_TASK.values() for score in scores}
