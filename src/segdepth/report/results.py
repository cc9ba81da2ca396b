"""The report of one result and of a comparison, with the sections that a study's report shares."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from segdepth.data.streets.world import DOMAIN as GENERATED
from segdepth.evaluation.examples import ViewerExample
from segdepth.metrics.results import Result, resampled
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Caution, Details, Facts, Page, Section, Viewer
from segdepth.report.curves import calibration_curves, percentile_curves, quality_against_time, ranking_curves
from segdepth.report.findings import difference_findings, result_findings
from segdepth.report.labels import LABELS, depth_notes, listing, resampling_label
from segdepth.report.lookup import Results, differences_in, find, find_all, measured, times_of, with_protocol
from segdepth.report.page import write_report
from segdepth.report.tables import (
    all_scores_table,
    class_coverage_table,
    coverage_table,
    differences_tables,
    folded,
    headline_table,
    per_class,
    per_distance,
    threshold_table,
)
from segdepth.storage.run_dir import RunDir

Examples = Mapping[str, Sequence[ViewerExample]]

_FEW_FRAMES = 30
_VIEWER_BYTES = 3_000_000  # before they are encoded as text
_PROTOCOLS = {
    "masked": "Protocol “masked”: pixels without truth count nowhere, and counts are pooled over the split.",
    "paper": (
        "Protocol “paper”, a reconstruction of the paper's: in the threshold scores, pixels without truth enter the "
        "threshold and count as inaccurate, and ratios are averaged over images. Elsewhere they count nowhere."
    ),
}
_INTERVALS = (
    "Intervals come from 1,000 resamplings of {}. They show how much a score depends on the choice of frames, "
    "and not how much it would change if a model were trained again."
)
_DIFFERENCES = (
    "A score is better or worse if the paired 95 % interval of its difference excludes 0. By chance alone, about one "
    "score in twenty does so. Training again with another seed would add to the noise."
)
_VIEWER = (
    "A typical frame has the median pixel accuracy or RMSE. The slider hides each map's least certain pixels, and its "
    "figures are counted at the frame's full size. To read a pixel, point at it, or focus a map and use the arrow keys "
    "(with Shift for fine steps). A value with ≈ is rounded to one of about 100 levels. Hatched pixels have no truth."
)


def write_result_report(name: str, result: Result, examples: Sequence[ViewerExample], out: RunDir) -> None:
    """Write the report of one result."""
    results = {name: result}
    sections = _sections(results, result_findings(result), [], {name: examples})
    subtitle = _subtitle(find(result.scores, "model/method") or "saved predictions", results)
    write_report(Page(f"{name} on {_data_label(result.scores)}", sections, subtitle, notes=notes(results)), out)


def write_comparison_report(results: Results, comparison: Mapping[str, Any], examples: Examples, out: RunDir) -> None:
    """Write the report of a comparison, given as the content of its comparison.json."""
    results = {name: _as_compared(name, result, comparison) for name, result in results.items()}
    differences = differences_in(comparison)
    findings = [*difference_findings(differences, times_of(results)), _DIFFERENCES]
    sections = _sections(results, findings, differences_tables(differences), examples)
    data = "; ".join(dict.fromkeys(_data_label(result.scores) for result in results.values()))
    subtitle = _subtitle(", ".join(results), results)
    write_report(Page(f"{len(results)} results on {data}", sections, subtitle, notes=notes(results)), out)


def is_generated(dataset: str) -> bool:
    """Return whether a dataset's name is that of the generated streets."""
    return dataset == GENERATED.name


def caution_box(results: Results, further: Sequence[str] = ()) -> list[Block]:
    """Return a box of whatever weakens the figures, such as a simulated shift or frames that a model has seen."""
    lines = list(dict.fromkeys([*_cautions(results), *further]))
    return [Caution("Read with care", lines)] if lines else []


def viewer(examples: Examples) -> list[Block]:
    """Return the viewer. Each result keeps as many examples as fit, starting with the frames that others have too."""
    holders = Counter(example.id for each in examples.values() for example in each)
    ordered = {name: sorted(each, key=lambda example: -holders[example.id]) for name, each in examples.items() if each}
    count = max(map(len, ordered.values()), default=0)
    while count > 1 and sum(_size(example) for each in ordered.values() for example in each[:count]) > _VIEWER_BYTES:
        count -= 1
    return [_VIEWER, Viewer({name: each[:count] for name, each in ordered.items()})] if ordered else []


def provenance(results: Results, recipes: Mapping[str, Mapping[str, Any]] | None = None) -> list[Block]:
    """Return the protocol, settings, recipes, versions and hardware. `recipes` add to those that the results record."""
    protocols = dict.fromkeys(result.scores["protocol"] for result in results.values())
    drawn = [label for result in results.values() for label in _resampling_labels(result)]
    intervals = _INTERVALS.format(listing(list(dict.fromkeys(drawn)) or ["the images"]))
    blocks: list[Block] = [" ".join([*(_PROTOCOLS[protocol] for protocol in protocols), intervals])]
    blocks += _facts("What was scored", {name: _inputs(result.scores) for name, result in results.items()})
    blocks += _facts("Settings of the scores", find_all(results, "settings"))
    recorded = {
        f"{name}: {model}" if len(results) > 1 else model: recipe
        for name, each in find_all(results, "recipes").items()
        for model, recipe in each.items()
    }
    blocks += [Details(f"Recipe of {name}", [Facts(each)]) for name, each in {**recorded, **(recipes or {})}.items()]
    environments = {name: result.scores.get("environment") or {"recorded": False} for name, result in results.items()}
    return blocks + _facts("Versions and hardware", environments)


def notes(results: Results) -> list[str]:
    """Return the notes on alignment and known points, which every table's files repeat."""
    return list(dict.fromkeys(note for result in results.values() for note in depth_notes(result.scores["depth"])))


def _resampling_labels(result: Result) -> Iterator[str]:
    for task in filter(result.scores.get, TASKS):
        yield resampling_label(result.scores[task].get("resampled") or resampled(result, task))


def _sections(results: Results, findings: list[Block], differences: list[Block], examples: Examples) -> list[Section]:
    times = times_of(results)
    return [
        Section("Findings", caution_box(results) + findings),
        Section("Scores", headline_table(results, times) + all_scores_table(results)),
        Section("Differences", differences),
        Section("Quality against time", quality_against_time(times, lambda name, key: measured(results[name], key))),
        Section("Typical and worst frames", viewer(examples)),
        Section("Calibration", calibration_curves(results) + coverage_table(results) + class_coverage_table(results)),
        Section("Finding the errors", ranking_curves(results)),
        Section("Thresholds", threshold_table(results) + percentile_curves(results)),
        Section("By class and distance", per_class(results) + per_distance(results)),
        Section("How this was measured", provenance(results)),
    ]


def _as_compared(name: str, result: Result, comparison: Mapping[str, Any]) -> Result:
    """Return the result under the comparison's protocol and with its intervals, which the result may lack."""
    result = with_protocol(result, comparison["protocol"])
    scores = dict(result.scores)
    for task in TASKS:
        if scores[task] and comparison[task]:
            values = {score: entry["values"].get(name) for score, entry in comparison[task]["scores"].items()}
            intervals = {score: value["interval"] for score, value in values.items() if value}
            scores[task] = scores[task] | {"intervals": intervals, "resampled": comparison[task]["resampled"]}
    return replace(result, scores=scores)


def _data_label(scores: Mapping[str, Any]) -> str:
    """Return a name for the scored data, such as "NYUv2, test, with simulated rain, level 2"."""
    data = ", ".join(filter(None, (find(scores, "data/name"), find(scores, "data/split")))) or "unnamed data"
    shift = find(scores, "shift/label")
    return f"{data}, with {shift}" if shift else data


def _subtitle(subject: str, results: Results) -> str:
    frames = max(result.scores["images"] for result in results.values())
    protocol = next(iter(results.values())).scores["protocol"]
    return f"{subject} · {frames:,} {'frame' if frames == 1 else 'frames'} · protocol: {protocol}"


def _cautions(results: Results) -> Iterator[str]:
    """Yield a warning for each thing that limits what the scores mean."""
    yield from notes(results)
    if any(map(is_generated, find_all(results, "data/name").values())):
        yield "These are generated scenes, not real data. The scores say nothing of real images."
    for name, label in find_all(results, "shift/label").items():
        yield f"{name} is scored with {label}. A simulation is no measurement in real conditions."
    for name, seen in find_all(results, "seen").items():
        if seen:
            uses = ", ".join(f"{count} in {use}" for use, count in seen.items())
            yield f"{name} has seen {sum(seen.values())} of these frames ({uses}), so its scores are too good."
            yield from _unseen_scores(name, results[name].scores)
    if (fewest := min(find_all(results, "images").values(), default=_FEW_FRAMES)) < _FEW_FRAMES:
        yield f"Only {fewest} frame{'s are' if fewest > 1 else ' is'} scored, which is too few for reliable intervals."
    for name in find_all(results, "segmentation/only_labels"):
        yield f"{name} has labels without probabilities, so its calibration cannot be scored."
    if find_all(results, "time") and not times_of(results):
        yield "The results were timed on different hardware or threads, so their times are left out."
    for task in TASKS:
        measures = find_all(results, f"{task}/uncertainty")
        if len(set(measures.values())) > 1:
            listed = "; ".join(f"{name}: {measure}" for name, measure in measures.items())
            yield f"The results score different measures of {task} uncertainty ({listed})."


def _unseen_scores(name: str, scores: Mapping[str, Any]) -> Iterator[str]:
    for task, score in (("segmentation", "miou"), ("depth", "rmse")):
        if (value := find(scores, f"unseen/{task}/{score}")) is not None:
            frames = scores["unseen"][task]["images"]
            yield f"On the {frames} that it has not seen, the {LABELS[score]} of {name} is {value:.3f}."


def _inputs(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model, data and timing that scores.json records, for the report's last section."""
    facts = {
        key: scores[key] for key in ("model", "predictions", "data", "camera", "height", "shift") if scores.get(key)
    }
    if time := scores.get("time"):
        facts["time"] = {key: round(value, 2) if isinstance(value, float) else value for key, value in time.items()}
    for task in filter(scores.get, TASKS):
        facts[task] = {k: scores[task][k] for k in ("images", "pixels", "uncertainty", "range") if k in scores[task]}
    return facts


def _facts(title: str, facts: Mapping[str, Mapping[str, Any]]) -> list[Block]:
    """Return the facts of each result, collapsed. Those that several results share stand once."""
    groups: dict[str, list[str]] = {}
    for name, entries in facts.items():
        groups.setdefault(repr(entries), []).append(name)
    if len(groups) == 1:
        return folded(title, [Facts(next(iter(facts.values())))])
    return folded(title, [Details(", ".join(names), [Facts(facts[names[0]])]) for names in groups.values()])


def _size(example: ViewerExample) -> int:
    return len(example.photo) + sum(len(layer.pixels) for view in example.views for layer in view.layers)
