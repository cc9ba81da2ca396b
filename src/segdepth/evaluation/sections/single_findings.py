"""What the scores of one result say."""

from collections.abc import Iterator, Mapping
from typing import Any

from segdepth.evaluation.sections.breakdown import distances
from segdepth.evaluation.sections.lookup import find, label, measured
from segdepth.evaluation.sections.promises import coverage_findings
from segdepth.metrics.results import Result
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Finding, Findings
from segdepth.report.labels import listing
from segdepth.report.table import percent, written

_KEPT, _LEVEL = 0.8, 0.9
_TOLERANCE = 0.02  # of a share: a smaller miss counts as calibrated
_WEAKEST = 3


def single_findings(result: Result) -> list[Block]:
    scores = result.scores
    items = [*_accuracy(result), *_confidence(result), *_depth_confidence(scores)]
    items += [finding for task in TASKS for finding in _gain(result, task)]
    items += [*_weakest_classes(scores), *_weakest_distance(scores), *coverage_findings(scores)]
    return [Findings(items)] if items else []


def _quoted(result: Result, *keys: str) -> str:
    """A sentence for each of the scores that is defined."""
    sentences = []
    for key in keys:
        if (score := measured(result, key)).value is not None:
            ends = f" (95 % interval {' to '.join(map(written, score.interval))})" if score.interval else ""
            name, _, unit = label(key).partition(" (")
            sentences.append(f"The {name} is {written(score)}{unit and ' m'}{ends}.")
    return " ".join(sentences)


def _accuracy(result: Result) -> Iterator[Finding]:
    for key, meaning, other in (
        ("segmentation/pixel_accuracy", "of the pixels get the right class", "segmentation/miou"),
        ("depth/delta1", "of the depths are within a factor of 1.25 of the truth", "depth/rmse"),
    ):
        if (share := find(result.scores, key)) is not None:
            yield Finding(f"{percent(share)} {meaning}.", _quoted(result, other))
        elif sentence := _quoted(result, other):
            yield Finding(sentence)


def _confidence(result: Result) -> Iterator[Finding]:
    ece = find(result.scores, "segmentation/ece")
    if ece is None:
        return
    pixels, right, confidence = result.rows["segmentation"]["reliability"].sum((0, 2))
    gap = (confidence - right) / pixels
    if ece < _TOLERANCE:
        verdict = "well calibrated"
    elif abs(gap) < ece / 2:
        verdict = "too high in some ranges and too low in others"
    else:
        verdict = "too high: the model is overconfident" if gap > 0 else "too low: the model is underconfident"
    means = f"It is {percent(confidence / pixels)} on average, and the accuracy {percent(right / pixels)}."
    yield Finding(f"The class confidence is {verdict}.", f"{means} {_quoted(result, 'segmentation/ece')}")


def _depth_confidence(scores: Mapping[str, Any]) -> Iterator[Finding]:
    curve = find(scores, "depth/coverage")
    if curve is None or (inside := _at(curve["level"], curve["observed"], _LEVEL)) is None:
        return
    verdict = "too wide: the model is underconfident" if inside > _LEVEL else "too narrow: the model is overconfident"
    verdict = "about as wide as they should be" if abs(inside - _LEVEL) < _TOLERANCE else verdict
    error = f"Over all levels, promise and outcome differ by {100 * scores['depth']['calibration_error']:.1f} points."
    claim = f"The depth's Gaussian {100 * _LEVEL:g} % intervals are {verdict}."
    yield Finding(claim, f"They hold {percent(inside)} of the true depths. {error}")


def _gain(result: Result, task: str) -> Iterator[Finding]:
    curve = find(result.scores, f"{task}/risk_coverage")
    if curve is None or not (before := curve["risk"][-1]):
        return
    after, noun = _at(curve["coverage"], curve["risk"], _KEPT), "class" if task == "segmentation" else "depth"
    auroc = measured(result, f"{task}/auroc")
    change = "raises" if after < before else "lowers" if after > before else "leaves"
    right = "the accuracy" if task == "segmentation" else "δ1"
    dropping = f"Dropping the least certain {100 * (1 - _KEPT):.0f} % of all pixels {change} {right}"
    figures = f"at {percent(1 - after)}" if after == before else f"from {percent(1 - before)} to {percent(1 - after)}"
    lowest = auroc.interval[0] if auroc.interval else auroc.value
    if after >= before or (lowest is not None and lowest <= 0.5):
        claim = f"The {noun} uncertainty is not shown to find the errors."
    else:
        claim = f"Without the least certain fifth, {noun} errors are {100 * (1 - after / before):.0f} % rarer."
    yield Finding(claim, f"{dropping} {figures}. {_quoted(result, f'{task}/auroc')}".strip())


def _weakest_classes(scores: Mapping[str, Any]) -> Iterator[Finding]:
    classes = find(scores, "segmentation/per_class") or {}
    if "iou" not in classes:
        return
    present = zip(classes["iou"], classes["name"], classes["pixels"], strict=True)
    ranked = sorted((iou, name) for iou, name, pixels in present if pixels and iou is not None)
    if len(ranked) > 1 and ranked[0][0] < ranked[-1][0]:
        ious, names = zip(*ranked[: min(_WEAKEST, len(ranked) // 2)], strict=True)
        claim = f"The weakest {'classes are' if len(names) > 1 else 'class is'} {listing(names)}."
        strongest = f"The strongest is {ranked[-1][1]}, with {written(ranked[-1][0])}."
        yield Finding(claim, f"IoU: {listing(list(map(written, ious)))}. {strongest}")


def _weakest_distance(scores: Mapping[str, Any]) -> Iterator[Finding]:
    bands = find(scores, "depth/bands")
    ranked = sorted((share, i) for i, share in enumerate(bands["delta1"]) if share is not None) if bands else []
    if len(ranked) > 1 and ranked[0][0] < ranked[-1][0]:
        (worst, weak), (best, strong) = ranked[0], ranked[-1]
        evidence = f"δ1 is {percent(worst)} there, and {percent(best)} at {distances(bands['edges'], strong)}."
        yield Finding(f"Depth fails most often at {distances(bands['edges'], weak)}.", evidence)


def _at(places: list[float], values: list[Any], place: float) -> Any:
    return min(zip(places, values, strict=True), key=lambda pair: abs(pair[0] - place))[1]
