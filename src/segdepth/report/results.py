"""The report of `evaluate`, `score` and `compare`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from segdepth.data.streets.world import DOMAIN as GENERATED
from segdepth.evaluation.examples import ViewerExample, keep_examples
from segdepth.metrics.results import Result, read_result
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Caution, Details, Facts, Page, Section, Viewer
from segdepth.report.curves import calibration_curves, percentile_curves, quality_against_time, ranking_curves
from segdepth.report.findings import compared_findings, single_findings
from segdepth.report.lookup import Results, compared_scores, find, having, times_of, under
from segdepth.report.page import write_report
from segdepth.report.tables import (
    all_scores_table,
    coverage_table,
    differences_table,
    headline_table,
    per_class,
    per_distance,
    threshold_table,
)
from segdepth.storage.run_dir import RunDir

_FEW_FRAMES = 30
_PROTOCOLS = {
    "masked": "Protocol “masked”: pixels without truth count nowhere, and counts are pooled over the split.",
    "paper": (
        "Protocol “paper”, a reconstruction of the paper's: in the threshold scores, pixels without truth enter the "
        "threshold and count as inaccurate, and ratios are averaged over images. Elsewhere they count nowhere."
    ),
}
_INTERVALS = (
    "Intervals come from 1,000 resamplings of the images. They show how much a score depends on the choice of frames, "
    "and not how much it would change if a model were trained again."
)


def data_label(scores: Mapping[str, Any]) -> str:
    """Such as "NYUv2, test, with simulated rain, level 2"."""
    place = ", ".join(filter(None, (find(scores, "data/name"), find(scores, "data/split")))) or "unnamed data"
    return place + (f", with {label}" if (label := find(scores, "shift/label")) else "")


def cautions(results: Results) -> list[Block]:
    """Generated scenes, simulated shifts, frames that a model has seen, and whatever else weakens the figures."""
    lines = list(dict.fromkeys(_cautions(results)))
    return [Caution("Read with care", lines)] if lines else []


def provenance(results: Results, recipes: Mapping[str, Mapping[str, Any]] | None = None) -> list[Block]:
    """The protocol, then settings, recipes, versions and hardware. `recipes` add to those that the results record."""
    protocols = dict.fromkeys(result.scores["protocol"] for result in results.values())
    blocks: list[Block] = [" ".join([*(_PROTOCOLS[protocol] for protocol in protocols), _INTERVALS])]
    blocks += _folded("What was scored", {name: _subject(result.scores) for name, result in results.items()})
    blocks += _folded("Settings of the scores", having(results, "settings"))
    recorded = {
        f"{name}: {model}" if len(results) > 1 else model: recipe
        for name, each in having(results, "recipes").items()
        for model, recipe in each.items()
    }
    blocks += [Details(f"Recipe of {name}", [Facts(each)]) for name, each in {**recorded, **(recipes or {})}.items()]
    environments = {name: result.scores.get("environment") or {"recorded": False} for name, result in results.items()}
    return blocks + _folded("Versions and hardware", environments)


def _cautions(results: Results) -> Iterator[str]:
    if GENERATED.name in having(results, "data/name").values():
        yield "These are generated scenes, not real data. The scores say nothing of real images."
    for name, label in having(results, "shift/label").items():
        yield f"{name} is scored with {label}. A simulation is no measurement in real conditions."
    for name, seen in having(results, "seen").items():
        if seen:
            uses = ", ".join(f"{count} in {use}" for use, count in seen.items())
            yield f"{name} has seen {sum(seen.values())} of these frames ({uses}), so its scores are too good."
    if (fewest := min(having(results, "images").values(), default=_FEW_FRAMES)) < _FEW_FRAMES:
        yield f"Only {fewest} frame{'s are' if fewest > 1 else ' is'} scored, which is too few for reliable intervals."
    if having(results, "time") and not times_of(results):
        yield "The results were timed on different hardware or threads, so their times are not compared."
    for task in TASKS:
        if len(set((measures := having(results, f"{task}/uncertainty")).values())) > 1:
            listed = "; ".join(f"{name}: {measure}" for name, measure in measures.items())
            yield f"The results score different measures of {task} uncertainty ({listed})."


def _subject(scores: Mapping[str, Any]) -> dict[str, Any]:
    facts = {key: scores[key] for key in ("model", "predictions", "data", "height", "shift", "time") if scores.get(key)}
    if "time" in facts:
        facts["time"] = {key: round(it, 2) if isinstance(it, float) else it for key, it in facts["time"].items()}
    counts = ("images", "pixels", "uncertainty", "range")
    return facts | {
        task: {key: scores[task][key] for key in counts if key in scores[task]} for task in TASKS if scores[task]
    }


def _folded(title: str, facts: Mapping[str, Mapping[str, Any]]) -> list[Block]:
    """What several results share stands once."""
    groups: dict[str, list[str]] = {}
    for name, entries in facts.items():
        groups.setdefault(repr(entries), []).append(name)
    if len(groups) == 1:
        return [Details(title, [Facts(next(iter(facts.values())))])]
    parts: list[Block] = [Details(", ".join(names), [Facts(facts[names[0]])]) for names in groups.values()]
    return [Details(title, parts)] if parts else []


_BUDGET = 3_000_000  # bytes, before they are encoded as text
_ABOUT = (
    "A typical frame has the median pixel accuracy or RMSE. The slider hides each map's least certain pixels, and its "
    "figures are counted at the frame's full size. Point at a picture to read its values. Hatched pixels have no truth."
)


def viewer(exhibits: Mapping[str, Sequence[ViewerExample]]) -> list[Block]:
    """Each result keeps its first exhibit, and as many more as fit."""
    count = max(map(len, exhibits.values()), default=0)
    while count > 1 and sum(_size(exhibit) for each in exhibits.values() for exhibit in each[:count]) > _BUDGET:
        count -= 1
    return [_ABOUT, Viewer({name: each[:count] for name, each in exhibits.items() if each})] if count else []


def _size(exhibit: ViewerExample) -> int:
    return len(exhibit.photo) + sum(len(layer.pixels) for view in exhibit.views for layer in view.layers)


def report_result(name: str, out: RunDir, exhibit: Callable[[Result], list[ViewerExample]] | None) -> None:
    """For the finished result in `out`. Without `exhibit`, no frame stays in the report or the folder."""
    result = read_result(out.path)
    exhibits = keep_examples(out, partial(exhibit, result) if exhibit else None)
    write_result_report(name, result, exhibits, out)


def write_result_report(name: str, result: Result, exhibits: Sequence[ViewerExample], out: RunDir) -> None:
    """Write the report of one result."""
    results, scores = {name: result}, result.scores
    sections = _sections(results, single_findings(result), [], {name: exhibits})
    about = [find(scores, "model/method") or "saved predictions", *_extent(results)]
    write_report(Page(f"{name} on {data_label(scores)}", sections, " · ".join(about)), out)


def report_comparison(
    results: Results, comparison: Mapping[str, Any], exhibits: Mapping[str, Sequence[ViewerExample]], out: RunDir
) -> None:
    results = {name: _as_compared(name, result, comparison) for name, result in results.items()}
    compared = compared_scores(comparison)
    findings = compared_findings(compared, times_of(results))
    sections = _sections(results, findings, differences_table(compared), exhibits)
    places = "; ".join(dict.fromkeys(data_label(result.scores) for result in results.values()))
    about = [", ".join(results), *_extent(results)]
    write_report(Page(f"{len(results)} results on {places}", sections, " · ".join(about)), out)


def _as_compared(name: str, result: Result, comparison: Mapping[str, Any]) -> Result:
    """Under the comparison's protocol and with its intervals, which a result may lack or have drawn otherwise."""
    result = under(result, comparison["protocol"])
    scores = dict(result.scores)
    for task in filter(lambda task: scores[task] and comparison[task], TASKS):
        entries = comparison[task]["scores"].items()
        ends = {score: entry["values"][name]["interval"] for score, entry in entries if name in entry["values"]}
        scores[task] = scores[task] | {"intervals": ends}
    return replace(result, scores=scores)


def _extent(results: Results) -> list[str]:
    frames = max(result.scores["images"] for result in results.values())
    return [f"{frames:,} frame{'s' * (frames > 1)}", f"protocol: {next(iter(results.values())).scores['protocol']}"]


def _sections(
    results: Results, findings: list[Block], differences: list[Block], exhibits: Mapping[str, Sequence[ViewerExample]]
) -> list[Section]:
    times = times_of(results)
    return [
        Section("Findings", cautions(results) + findings),
        Section("Scores", headline_table(results, times) + all_scores_table(results)),
        Section("Differences", differences),
        Section("Quality against time", quality_against_time(results, times)),
        Section("Typical and worst frames", viewer(exhibits)),
        Section("Calibration", calibration_curves(results) + coverage_table(results)),
        Section("Finding the errors", ranking_curves(results)),
        Section("Thresholds", threshold_table(results) + percentile_curves(results)),
        Section("By class and distance", per_class(results) + per_distance(results)),
        Section("How this was measured", provenance(results)),
    ]
