"""What the scores of a result or a comparison say, in sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from segdepth.metrics.results import Result
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Finding, Findings
from segdepth.report.labels import listing
from segdepth.report.lookup import Times, find, label, measured
from segdepth.report.table import percent, written
from segdepth.report.tables import coverage_findings, distances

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


# Each score with its name in a sentence, and what it is to be best at it.
MAIN_SCORES = {
    "segmentation/miou": ("mIoU", "has the best classes"),
    "depth/rmse": ("depth RMSE", "has the best depth"),
    "segmentation/ece": ("ECE", "has the best calibrated class confidence"),
    "depth/nll": ("depth NLL", "gives the true depth the highest likelihood"),
    "segmentation/auroc": ("class AUROC", "finds its wrong classes best"),
    "depth/auroc": ("depth AUROC", "finds its wrong depths best"),
}
_PAIRS_NAMED = 4
IMAGE_NOISE = "The noise is that of the choice of images. Training again with another seed would add to it."
Entry = Mapping[str, Any]


def compared_findings(compared: Mapping[str, Entry], times: Times, noise: str = IMAGE_NOISE) -> list[Block]:
    """From entries as comparison.json has them, by their score's key. `noise` says what their intervals hold.

    Only the ratios of the `times` matter.
    """
    entries = {key: entry for key in MAIN_SCORES if len((entry := compared.get(key, {})).get("values", ())) > 1}
    costs = {name: time.value for name, time in times.items() if time.value}
    items = [*_overall(entries, costs), *(_best(*MAIN_SCORES[key], entry, costs) for key, entry in entries.items())]
    items += _alike(entries, noise)
    return [Findings(items)] if items else []


def _ranking(entry: Entry) -> list[str]:
    sign = -1 if entry["better"] == "higher" else 1
    return sorted(entry["values"], key=lambda name: sign * entry["values"][name]["value"])


def _pair(entry: Entry, first: str, second: str) -> Entry:
    return next(pair for pair in entry["differences"] if {pair["result"], pair["baseline"]} == {first, second})


def _rivals(entry: Entry) -> list[str]:
    """Those that the leader is not shown to beat."""
    best, *others = _ranking(entry)
    return [name for name in others if _pair(entry, best, name)["verdict"] in ("within noise", None)]


def _cost(name: str, costs: Mapping[str, float]) -> str:
    if name not in costs or len(costs) < 2:
        return ""
    fastest = min(costs, key=costs.__getitem__)
    if name == fastest:
        return f" {name} is also the fastest."
    return f" {name} takes {costs[name] / costs[fastest]:.1f}× the time of the fastest, {fastest}."


def _overall(entries: Mapping[str, Entry], costs: Mapping[str, float]) -> Iterator[Finding]:
    wins = {MAIN_SCORES[key][0]: _ranking(entry)[0] for key, entry in entries.items() if not _rivals(entry)}
    if len(entries) < 2 or not wins:
        return
    counts = Counter(wins.values()).most_common()
    shares = "; ".join(
        f"{name} is clearly ahead in {listing([score for score in wins if wins[score] == name])}" for name, _ in counts
    )
    leader, most = counts[0]
    if 2 * most <= len(entries):
        yield Finding("No result is clearly best on most of the main scores.", f"{shares}.")
    else:
        claim = f"{leader} is clearly best on {most} of the {len(entries)} main scores."
        yield Finding(claim, f"{shares}.{_cost(leader, costs)}")


def _best(score: str, merit: str, entry: Entry, costs: Mapping[str, float]) -> Finding:
    best, second, *_ = _ranking(entry)
    pair, rivals = _pair(entry, best, second), _rivals(entry)
    values = [written(entry["values"][name]["value"], 4) for name in (best, second)]
    evidence = f"Its {score} is {values[0]}, against {values[1]} for {second}"
    if not pair["difference"]:
        return Finding(f"{best} and {second} are tied for the best {score}.", f"It is {values[0]} for both.")
    if pair["interval"] is None:
        return Finding(f"{best} comes first in {score}.", f"{evidence}. There is no interval to judge that by.")
    # The interval of the lead, whichever of the two was the baseline and whichever direction is better.
    sign = 1 if (pair["result"] == best) == (entry["better"] == "higher") else -1
    low, high = (written(end, 4) for end in sorted(sign * end for end in pair["interval"]))
    evidence += f"; the lead's 95 % interval is {low} to {high}."
    if not rivals:
        return Finding(f"{best} {merit}.", evidence + _cost(best, costs))
    timed = [name for name in (best, *rivals) if name in costs]
    cheapest = f" Of these, {min(timed, key=costs.__getitem__)} is the fastest." if len(timed) > 1 else ""
    return Finding(f"{best} leads in {score}, but within the noise of {listing(rivals)}.", evidence + cheapest)


def _alike(entries: Mapping[str, Entry], noise: str) -> Iterator[Finding]:
    noisy: dict[tuple[str, str], list[str]] = {}
    judged: Counter[tuple[str, str]] = Counter()
    for key, entry in entries.items():
        for pair in filter(lambda pair: pair["verdict"], entry["differences"]):
            judged[names := (pair["baseline"], pair["result"])] += 1
            if pair["verdict"] == "within noise":
                noisy.setdefault(names, []).append(MAIN_SCORES[key][0])
    if not judged:
        return
    claim = f"Within the noise: {sum(map(len, noisy.values()))} of the {judged.total()} differences in the main scores."
    closest = sorted(noisy, key=lambda names: -len(noisy[names]))[:_PAIRS_NAMED]
    named = [f"{second} against {first} in {listing(noisy[first, second])}" for first, second in closest]
    more = "Among them are " if len(noisy) > len(closest) else "They are "
    yield Finding(claim, f"{more}{'; '.join(named)}. {noise}" if named else noise)
