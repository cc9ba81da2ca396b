"""Every score of each task, in the order of its report. A name that both tasks have has one formula."""

from typing import Any

from segdepth.metrics.score import ClassPixels, DepthPixels, Score
from segdepth.metrics.scores import depth as bands
from segdepth.metrics.scores import depth as errors
from segdepth.metrics.scores import depth as gaussian
from segdepth.metrics.scores import ranking
from segdepth.metrics.scores import ranking as ause
from segdepth.metrics.scores import segmentation as ace
from segdepth.metrics.scores import segmentation as ece
from segdepth.metrics.scores import segmentation as overlap
from segdepth.metrics.scores import segmentation as proper
from segdepth.metrics.scores import segmentation as smece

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
