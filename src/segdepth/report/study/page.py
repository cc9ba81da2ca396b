"""The report of a study."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segdepth.report.blocks import Block, Caution, Details, Facts, Finding, Findings, Page, Section
from segdepth.report.curves import calibration_curves, percentile_curves, quality_against_time, ranking_curves
from segdepth.report.findings import difference_findings
from segdepth.report.labels import listing, score_name
from segdepth.report.lookup import Results, with_protocol
from segdepth.report.page import write_report
from segdepth.report.paper import PAPER
from segdepth.report.results import caution_box, is_generated, notes, provenance, viewer
from segdepth.report.study.conclusions import RULES_OF_JUDGING, Conclusion, checks_table, conclusions
from segdepth.report.study.results import ACCURACY, ECE, KIND_LABELS, StudyResults, Variant
from segdepth.report.study.tables import main_tables, member_curves, multi_task_table, shift_tables, threshold_tables
from segdepth.report.table import Column, Row, Table
from segdepth.report.tables import per_class, per_distance
from segdepth.study.folder import open_study_dir
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.matrix import CLEAR, DEEP_ENSEMBLE, SINGLE
from segdepth.study.state import Records
from segdepth.study.study import Study
from segdepth.training.recipe import PATH_KEYS, Recipe

_MAIN_SCORES = (*ACCURACY, ECE, "depth/nll", "segmentation/auroc", "depth/auroc")
_IN_PAPER = {"fog": "Table 5", "rain": "Table 6"}


def write_study_report(study: Study, images: bool = True) -> list[Finding]:
    """Write the report of whatever is done, and return its verdicts on the paper. Generated scenes give none."""
    jobs = list_jobs(study, images)
    with open_study_dir(study) as folder:
        results = StudyResults(study, jobs)
        page, verdicts = _page(results, jobs)
        write_report(replace(page, notes=notes(_first_results(results, results.variants()))), folder)
    return verdicts


def _page(results: StudyResults, jobs: Sequence[Job]) -> tuple[Page, list[Finding]]:
    study, main = results.study, _first_results(results, results.variants())
    test = study.sources.test(CLEAR).split
    judged = [] if is_generated(test.domain.name) else conclusions(results)
    sections = [
        Section("Findings", _unfinished(results) + caution_box(main, list(_limits(results))) + _findings(results)),
        Section("The paper's conclusions", _verdicts(judged)),
        Section("Models and methods", main_tables(results), "Tables 1 and 2"),
        Section("One task or two", multi_task_table(results), "Tables 1 and 2"),
        Section("Quality against time", _quality_against_time(results), "Tables 1 and 2"),
        Section("The number of members", member_curves(results), "Figure 2"),
        Section("Thresholds", threshold_tables(results), "Tables 3 and 4"),
        *(_shift_section(results, shift) for shift in results.shifts()),
        Section("All percentiles", _of_first_seed(study, _percentiles(results)), "Figure 3"),
        Section("Typical and worst frames", _viewer(results)),
        Section("Calibration", _of_first_seed(study, calibration_curves(main))),
        Section("Finding the errors", _of_first_seed(study, ranking_curves(main))),
        Section("By class and distance", _of_first_seed(study, per_class(main) + per_distance(main))),
        Section("How this was measured", _provenance(results, main) + _job_table(results, jobs)),
    ]
    title = f"A study on {', '.join(filter(None, (test.domain.name, test.name)))}"
    about = f"{len(test):,} frames · encoder: {Path(study.recipe.encoder).name} · protocol: {results.protocol}"
    page = Page(title, sections, about, introduction=f"This follows the study of {PAPER}, called “the paper” below.")
    return page, [conclusion.finding for conclusion in judged]


def _shift_section(results: StudyResults, shift: str) -> Section:
    return Section(f"Out of domain: {shift}", shift_tables(results, shift), _IN_PAPER.get(shift, "Tables 5 and 6"))


def _unfinished(results: StudyResults) -> list[Block]:
    """Return a warning that counts the unfinished jobs and names the failed ones, or nothing if all are done."""
    statuses = results.statuses
    states = Counter(status.state for status in statuses.values() if status.state != "done")
    if not states:
        return []
    lines = [f"{name} failed: {each.reason}" for name, each in statuses.items() if each.state == "failed"]
    lines = [line.replace(f"{results.study.out}{os.sep}", "") for line in lines]
    counts = listing([f"{count} {state}" for state, count in states.items()])
    lines.append(f"Of {len(statuses)} jobs, {states.total()} have no result ({counts}). The report has the rest.")
    return [Caution("Jobs have failed" if states["failed"] else "This study is not finished", lines)]


def _limits(results: StudyResults) -> Iterator[str]:
    """Yield a sentence for each limitation of the study, such as a single seed."""
    study = results.study
    if len(study.plan.seeds) == 1:
        yield "Each model was trained once. Intervals show the noise of the choice of frames, and not that of training."
    if absent := [KIND_LABELS[kind].lower() for kind in study.plan.models if kind not in results.matrix.kinds]:
        yield f"The data lacks a task, so the plan's models for {listing(absent)} are left out."
    if results.matrix.lacks_depth:
        yield "The data has no depth, so no fog or rain is simulated."
    if study.recipe.frozen:
        yield (
            "The encoder is frozen. All members share it, so they differ less and cost less than whole networks, and "
            "MC dropout drops only after it."
        )
    if study.plan.data.height:
        yield f"Frames are trained on and scored at a height of at most {study.plan.data.height} pixels."
    if simulated := dict.fromkeys(each.table for each in results.matrix.conditions() if each.shift):
        yield f"The study simulates {listing(list(simulated))}. A simulation is no measurement in real conditions."
    for variant in (each for each in results.variants() if each.method.recipe):
        encoder = Path(study.other_recipes[variant.method.recipe].encoder).name
        yield f"“{variant.label}” has a recipe of its own, on {encoder}, so more than the method differs."
    for condition in (each for each in results.matrix.conditions() if each.split):
        label = results.condition_label(condition)
        if any(results.first(each).scores.get("seen") for each in results.variants(condition=condition)):
            yield f"The models have seen frames of “{label}”, so their scores on it are too good."


def _findings(results: StudyResults) -> list[Block]:
    """Return how each method of the main model differs from its single pass."""
    single, variants = results.variant(SINGLE), results.variants()
    differences = [results.difference(each, single, key) for each in variants if each != single for key in _MAIN_SCORES]
    times = {each.label: time for each in variants if (time := results.time_ratio(each))}
    if not (found := list(filter(None, differences))):
        return []
    scores = listing(list(dict.fromkeys(score_name(each.key) for each in found)))
    about = (
        f"These are the methods of the model for {KIND_LABELS[results.matrix.main].lower()}, compared only on "
        f"{scores}. A score is better or worse if its difference's paired 95 % interval excludes 0."
    )
    return [*difference_findings(found, times, "single passes"), about]


def _verdicts(judged: Sequence[Conclusion]) -> list[Block]:
    """Return the blocks that state the verdict on each of the paper's conclusions."""
    if not judged:
        return ["Generated scenes say nothing of real images, so this study gives no verdict on the paper."]
    return [Findings([conclusion.finding for conclusion in judged]), RULES_OF_JUDGING, *checks_table(judged)]


def _quality_against_time(results: StudyResults) -> list[Block]:
    variants = {each.label: each for each in results.variants()}
    times = {name: time for name, each in variants.items() if (time := results.time_ratio(each))}
    return quality_against_time(times, lambda name, key: results.score(variants[name], key).cell, "single passes")


def _first_results(results: StudyResults, variants: Sequence[Variant]) -> Results:
    found = (each for each in variants if results.by_seed(each))
    return {each.label: with_protocol(results.first(each), results.protocol) for each in found}


def _of_first_seed(study: Study, blocks: list[Block]) -> list[Block]:
    return ["This section shows the first seed alone.", *blocks] if blocks and len(study.plan.seeds) > 1 else blocks


def _percentiles(results: StudyResults) -> list[Block]:
    """Return the curves for the heaviest rain, as in the paper, or else for the heaviest of another shift."""
    condition = next(filter(None, map(results.heaviest, ["rain", *results.shifts()])), CLEAR)
    variants = [results.variant(name, condition) for name in (SINGLE, DEEP_ENSEMBLE)]
    curves = percentile_curves(_first_results(results, variants))
    return [f"These curves are for {results.condition_label(condition)}.", *curves] if curves else []


def _viewer(results: StudyResults) -> list[Block]:
    """Return the viewer of example frames, for each method and condition that has any."""

    def name(variant: Variant) -> str:
        if variant.condition == CLEAR:
            return variant.label
        return f"{variant.label}, {results.condition_label(variant.condition)}"

    return viewer({name(variant): examples for variant, examples in results.examples().items()})


def _provenance(results: StudyResults, main: Results) -> list[Block]:
    """Return the blocks that record the plan, the recipes and the environment, without local paths."""
    study = results.study
    # A report is passed on, and these name places on the machine or an account.
    private: dict[str, Any] = {table: {"folder"} for table in ("data", "fog", "rain")}
    private |= dict.fromkeys(("slurm", "training", "recipe"), True)
    private["shifts"] = {"__all__": {"folder"}}
    private["methods"] = {"recipes": {"__all__": {"recipe", "training"}}}
    recipes = {"the single pass, which the other models vary": study.recipe}
    recipes |= {
        each.label: study.other_recipes[each.method.recipe] for each in results.variants() if each.method.recipe
    }
    blocks = provenance(main, {name: _without_paths(recipe) for name, recipe in recipes.items()})
    blocks.append(Details("The plan", [Facts(study.plan.model_dump(mode="json", exclude=private))]))
    if time := results.time(results.variant(SINGLE)):
        machine = {key: value for key, value in time.items() if key in ("device", "threads", "environment")}
        blocks.append(Details("Timing", [Facts(machine)]))
    return blocks


def _without_paths(recipe: Recipe) -> dict[str, Any]:
    content = recipe.model_dump(mode="json")
    return content | {key: Path(content[key]).name for key in PATH_KEYS if Path(content[key]).is_absolute()}


def _job_table(results: StudyResults, jobs: Sequence[Job]) -> list[Block]:
    records, rows = Records(results.study), list[Row]()
    for job in jobs:
        state, record = results.statuses[job.name].state, records.read(job)
        rows.append([job.name, state, record.seconds / 60 if record and state == "done" else None])
    table = Table([Column("job"), Column("state"), Column("minutes", digits=1)], rows, name="jobs")
    return [Details("The jobs", [table])]
