"""The report of `evaluate`, `score` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from segdepth.core.output import RunDir
from segdepth.evaluation.exhibiting import keep_examples
from segdepth.evaluation.sections.breakdown import per_class, per_distance
from segdepth.evaluation.sections.compared_findings import compared_findings
from segdepth.evaluation.sections.curves import (
    calibration_curves,
    percentile_curves,
    quality_against_time,
    ranking_curves,
)
from segdepth.evaluation.sections.lookup import Results, compared_scores, find, times_of, under
from segdepth.evaluation.sections.promises import coverage_table
from segdepth.evaluation.sections.provenance import cautions, data_label, provenance
from segdepth.evaluation.sections.single_findings import single_findings
from segdepth.evaluation.sections.tables import all_scores_table, differences_table, headline_table, threshold_table
from segdepth.evaluation.sections.viewer import viewer
from segdepth.metrics.results import Result, read_result
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Page, Section
from segdepth.report.exhibits import ViewerExample
from segdepth.report.page import write_report


def report_result(name: str, out: RunDir, exhibit: Callable[[Result], list[ViewerExample]] | None) -> None:
    """For the finished result in `out`. Without `exhibit`, no frame stays in the report or the folder."""
    result = read_result(out.path)
    exhibits = keep_examples(out, partial(exhibit, result) if exhibit else None)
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
