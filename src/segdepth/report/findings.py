"""What the scores say, in sentences: of one result, and of the differences between results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from segdepth.metrics.results import Result
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Finding, Findings
from segdepth.report.labels import listing, scale_bias, score_label, score_name
from segdepth.report.lookup import Difference, Times, find, measured
from segdepth.report.table import format_value, percent
from segdepth.report.tables import calibration_outcomes, class_outcomes, distance_label

_KEPT, _LEVEL = 0.8, 0.9
_TOLERANCE = 0.02  # of a share: a smaller miss counts as calibrated
_WEAKEST = 3


def result_findings(result: Result) -> list[Block]:
    """Return the findings on one result's accuracy, calibration, uncertainty and weak points."""
    scores = result.scores
    items = [*_accuracy(result), *_scale_bias(result), *_class_calibration(result), *_depth_calibration(scores)]
    items += [finding for task in TASKS for finding in _selective_gain(result, task)]
    items += [*_weakest_classes(scores), *_weakest_distance(scores), *_calibration_targets(scores)]
    items += _riskiest_class(scores)
    return [Findings(items)] if items else []


def difference_findings(differences: Sequence[Difference], times: Times, unit: str = "ms") -> list[Block]:
    """Return a finding for each pair of results, which names every score that differs beyond the noise.

    Times are stated with their deviation, in `unit`, and are not judged: separate runs on one machine vary more than
    the images of one run do.
    """
    pairs: dict[tuple[str, str], list[Difference]] = {}
    for difference in differences:
        pairs.setdefault((difference.result, difference.baseline), []).append(difference)
    items = []
    for (result, baseline), scores in pairs.items():
        evidence = ""
        if result in times and baseline in times:
            own, other = (format_value(times[name], digits=2) for name in (result, baseline))
            evidence = f"Time per image ({unit}): {own} against {other}."
        items.append(_pair_finding(f"{result} against {baseline}", scores, evidence))
    return [Findings(items)] if items else []


def _pair_finding(title: str, scores: Sequence[Difference], evidence: str) -> Finding:
    counts, parts = [], []
    for verdict in ("worse", "better", "within noise", "no interval"):
        found = [each for each in scores if each.verdict == verdict]
        if found:
            counts.append(f"{len(found)} {verdict.replace('no interval', 'without an interval')}")
        if found and verdict in ("worse", "better"):
            # The threshold scores are many and move together, so they come second.
            changes = {each.key: f"{score_name(each.key)} {_signed(each.value)}" for each in found}
            main = [text for key, text in changes.items() if "/thresholds/" not in key]
            at_thresholds = [text for key, text in changes.items() if "/thresholds/" in key]
            parts.append(Finding("; ".join(main), "; ".join(at_thresholds), verdict))
    return Finding(f"{title}: of the scores, {listing(counts)}.", evidence, parts=parts)


def _signed(difference: float) -> str:
    """Return a difference with at least three decimals, and with enough of them that it does not read as 0."""
    digits = next((digits for digits in range(3, 9) if round(difference, digits)), 9)
    return format_value(difference, digits, signed=True)


def _sentence(result: Result, key: str) -> str:
    """Return a sentence that states a score with its interval, or "" if it is undefined."""
    score = measured(result, key)
    if score.value is None:
        return ""
    name = score_label(key).removesuffix(" (m)")
    unit = "" if name == score_label(key) else " m"
    interval = f" (95 % interval {' to '.join(map(format_value, score.interval))})" if score.interval else ""
    return f"The {name} is {format_value(score)}{unit}{interval}."


def _accuracy(result: Result) -> Iterator[Finding]:
    """Yield a finding on the accuracy of each task."""
    for key, meaning, other in (
        ("segmentation/pixel_accuracy", "of the pixels get the right class", "segmentation/miou"),
        ("depth/delta1", "of the depths are within a factor of 1.25 of the truth", "depth/rmse"),
    ):
        if (share := find(result.scores, key)) is not None:
            yield Finding(f"{percent(share)} {meaning}.", _sentence(result, other))
        elif sentence := _sentence(result, other):
            yield Finding(sentence)


def _scale_bias(result: Result) -> Iterator[Finding]:
    if claim := scale_bias(result.scores["depth"]):
        remedy = "Calibrating on a few dozen frames of this camera fits one scale."
        yield Finding(claim, f"{_sentence(result, 'depth/scale_ratio')} It is a geometric mean over pixels. {remedy}")


def _class_calibration(result: Result) -> Iterator[Finding]:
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
    yield Finding(f"The class confidence is {verdict}.", f"{means} {_sentence(result, 'segmentation/ece')}")


def _depth_calibration(scores: Mapping[str, Any]) -> Iterator[Finding]:
    curve = find(scores, "depth/coverage")
    if curve is None or (inside := _nearest(curve["level"], curve["observed"], _LEVEL)) is None:
        return
    verdict = "too wide: the model is underconfident" if inside > _LEVEL else "too narrow: the model is overconfident"
    verdict = "about as wide as they should be" if abs(inside - _LEVEL) < _TOLERANCE else verdict
    error = f"Over all levels, the coverage is off by {100 * scores['depth']['calibration_error']:.1f} points."
    claim = f"The depth's Gaussian {100 * _LEVEL:g} % intervals are {verdict}."
    yield Finding(claim, f"They hold {percent(inside)} of the true depths. {error}")


def _selective_gain(result: Result, task: str) -> Iterator[Finding]:
    curve = find(result.scores, f"{task}/risk_coverage")
    if curve is None or not (before := curve["risk"][-1]):
        return
    after, noun = _nearest(curve["coverage"], curve["risk"], _KEPT), "class" if task == "segmentation" else "depth"
    auroc = measured(result, f"{task}/auroc")
    change = "raises" if after < before else "lowers" if after > before else "leaves"
    right = "the accuracy" if task == "segmentation" else "δ1"
    dropping = f"Dropping the least certain {100 * (1 - _KEPT):.0f} % of all pixels {change} {right}"
    figures = f"at {percent(1 - after)}" if after == before else f"from {percent(1 - before)} to {percent(1 - after)}"
    lowest = auroc.interval[0] if auroc.interval else auroc.value
    if after >= before or (lowest is not None and lowest <= 0.5):
        claim = f"The {noun} uncertainty is not shown to find the errors."
    else:
        claim = f"Without the least certain fifth, {noun} errors are {percent(1 - after / before)} rarer."
    yield Finding(claim, f"{dropping} {figures}. {_sentence(result, f'{task}/auroc')}".strip())


def _weakest_classes(scores: Mapping[str, Any]) -> Iterator[Finding]:
    classes = find(scores, "segmentation/per_class") or {}
    if "iou" not in classes:
        return
    present = zip(classes["iou"], classes["name"], classes["pixels"], strict=True)
    ranked = sorted((iou, name) for iou, name, pixels in present if pixels and iou is not None)
    if len(ranked) > 1 and ranked[0][0] < ranked[-1][0]:
        ious, names = zip(*ranked[: min(_WEAKEST, len(ranked) // 2)], strict=True)
        claim = f"The weakest {'classes are' if len(names) > 1 else 'class is'} {listing(names)}."
        strongest = f"The strongest is {ranked[-1][1]}, with {format_value(ranked[-1][0])}."
        yield Finding(claim, f"IoU: {listing(list(map(format_value, ious)))}. {strongest}")


def _weakest_distance(scores: Mapping[str, Any]) -> Iterator[Finding]:
    bands = find(scores, "depth/bands")
    ranked = sorted((share, i) for i, share in enumerate(bands["delta1"]) if share is not None) if bands else []
    if len(ranked) > 1 and ranked[0][0] < ranked[-1][0]:
        (worst, weak), (best, strong) = ranked[0], ranked[-1]
        evidence = f"δ1 is {percent(worst)} there, and {percent(best)} at {distance_label(bands['edges'], strong)}."
        yield Finding(f"Depth fails most often at {distance_label(bands['edges'], weak)}.", evidence)


def _calibration_targets(scores: Mapping[str, Any]) -> Iterator[Finding]:
    outcomes = {key: each for key, each in calibration_outcomes(scores).items() if each.reached.value is not None}
    values = {key: each.reached.value or 0.0 for key, each in outcomes.items()}
    for task, nouns, size, unit in (
        ("segmentation", "class sets", "set_size", "classes"),
        ("depth", "calibrated depth intervals", "interval_width", "m"),
    ):
        if (coverage := outcomes.get(key := f"{task}/coverage_per_image")) and coverage.target:
            claim = f"The {nouns} hold the truth for {percent(values[key])} of an image's pixels."
            span = f"{values[f'{task}/{size}']:.2f} {unit}"
            yield Finding(claim, f"Target: {percent(coverage.target)}. On average they span {span}.", coverage.verdict)
    for task, nouns in zip(TASKS, ("labels", "depths"), strict=True):
        if (risk := outcomes.get(key := f"{task}/risk")) and risk.target:
            evidence = f"Target: {percent(risk.target)}. {percent(values[f'{task}/kept'])} of the pixels are trusted."
            yield Finding(f"{percent(values[key])} of the trusted {nouns} are wrong.", evidence, risk.verdict)
        elif values.get(f"{task}/kept") == 0:
            yield Finding(f"None of the {nouns} is trusted.", "No pixel is certain enough for the target risk.")
    if (alarm := outcomes.get("unfamiliar")) and alarm.target:
        evidence = f"Of frames like the calibration frames, at most {percent(alarm.target)} should be."
        yield Finding(f"{percent(values['unfamiliar'])} of the frames are called unfamiliar.", evidence)


def _riskiest_class(scores: Mapping[str, Any]) -> Iterator[Finding]:
    outcomes = [each for each in class_outcomes(scores) if each.risk.reached.value is not None]
    if len(outcomes) > 1:
        worst = max(outcomes, key=lambda each: each.risk.reached.value or 0)
        claim = f"The riskiest trusted label is {worst.name}: {percent(worst.risk.reached.value or 0)} are wrong."
        missed = sum(each.risk.verdict == "missed" for each in outcomes)
        evidence = f"Of the {len(outcomes)} classes with trusted pixels, {missed} miss the target beyond the noise."
        yield Finding(claim, evidence, worst.risk.verdict)


def _nearest(xs: list[float], ys: list[Any], x: float) -> Any:
    """Return the value of a curve at its point nearest to `x`."""
    return min(zip(xs, ys, strict=True), key=lambda point: abs(point[0] - x))[1]
