"""The page of a study's report."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from segdepth.report.blocks import Block, Caution, Details, Facts, Finding, Findings, Page, Section
from segdepth.report.curves import calibration_curves, percentile_curves, quality_against_time, ranking_curves
from segdepth.report.findings import IMAGE_NOISE, MAIN_SCORES, compared_findings
from segdepth.report.labels import listing
from segdepth.report.lookup import Results, Times, better, under
from segdepth.report.page import write_report
from segdepth.report.results import cautions, data_label, provenance, viewer
from segdepth.report.study.conclusions import checks_table, conclusions, gain_of
from segdepth.report.study.outcomes import KIND_LABELS, Outcomes, Reading, Subject
from segdepth.report.study.tables import main_tables, member_curves, multi_task_table, threshold_tables, weather_tables
from segdepth.report.table import Column, Measured, Row, Table
from segdepth.report.tables import per_class, per_distance
from segdepth.study.folder import open_study_dir
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.matrix import CLEAR, DEEP_ENSEMBLE, SINGLE
from segdepth.study.state import Records
from segdepth.study.study import Study


def reservations(outcomes: Outcomes) -> list[Block]:
    """Jobs that failed or are not done, and whatever else a reader must know first."""
    statuses, blocks = outcomes.statuses, list[Block]()
    states = Counter(status.state for status in statuses.values() if status.state != "done")
    if states:
        lines = [f"{name} failed: {each.reason}" for name, each in statuses.items() if each.state == "failed"]
        lines = [line.replace(f"{outcomes.study.out}{os.sep}", "") for line in lines]
        counts = listing([f"{count} {state}" for state, count in states.items()])
        lines.append(f"Of {len(statuses)} jobs, {states.total()} have no result ({counts}). The report has the rest.")
        blocks.append(Caution("Jobs have failed" if states["failed"] else "This study is not finished", lines))
    general = cautions({each.label: outcomes.first(each) for each in outcomes.subjects()})
    lines = [line for block in general if isinstance(block, Caution) for line in block.lines] + list(_limits(outcomes))
    return blocks + [Caution("Read with care", lines)] * bool(lines)


def best_methods(outcomes: Outcomes) -> list[Block]:
    """Of the main model."""
    subjects = outcomes.subjects()
    compared = {
        key: _compared(key, {each.label: reading for each in subjects if (reading := outcomes.reading(each, key))})
        for key in MAIN_SCORES
    }
    noise = IMAGE_NOISE if len(outcomes.study.plan.seeds) == 1 else "The noise is that of the images and of the seeds."
    blocks = compared_findings(compared, relative_times(outcomes), noise)
    items = [_capitalised(item) for block in blocks if isinstance(block, Findings) for item in block.items]
    about = f"These findings compare the methods of the model for {KIND_LABELS[outcomes.matrix.main].lower()}."
    return [about, Findings(items)] if items else []


def relative_times(outcomes: Outcomes) -> Times:
    """The main model's methods, in single passes."""
    times = {each.label: outcomes.time(each) for each in outcomes.subjects()}
    return {name: Measured(time["ratio"], time["ratio_std"]) for name, time in times.items() if time}


def _compared(key: str, readings: Mapping[str, Reading]) -> dict[str, Any]:
    """As an entry of comparison.json, but over all seeds."""
    pairs = []
    for baseline, name in combinations(readings, 2):
        difference = readings[name] - readings[baseline]
        ends = difference.interval if difference else None
        verdict = ends and ("within noise", "better", "worse")[gain_of(key, difference)]
        pair = {"result": name, "baseline": baseline, "difference": readings[name].value - readings[baseline].value}
        pairs.append(pair | {"interval": ends, "verdict": verdict})
    values = {name: {"value": reading.value} for name, reading in readings.items()}
    return {"better": better(key), "values": values, "differences": pairs}


def _capitalised(finding: Finding) -> Finding:
    """Here a sentence may begin with a method's name, which is ours and not a user's."""
    capitalise = partial(re.sub, r"(^|\. )[a-z]", lambda start: start[0].upper())
    return Finding(capitalise(finding.claim), capitalise(finding.evidence))


def _limits(outcomes: Outcomes) -> Iterator[str]:
    study = outcomes.study
    if len(study.plan.seeds) == 1:
        yield "Each model was trained once. Intervals show the noise of the choice of frames, and not that of training."
    if absent := [KIND_LABELS[kind].lower() for kind in study.plan.models if kind not in outcomes.matrix.kinds]:
        yield f"The data lacks a task, so the plan's models for {listing(absent)} are left out."
    if not outcomes.matrix.simulates and (study.plan.fog.simulated or study.plan.rain.simulated):
        yield "The data has no depth, so no fog or rain is simulated."
    if study.recipe.frozen:
        yield (
            "The encoder is frozen. All members share it, so they differ less and cost less than whole networks, and "
            "MC dropout drops only after it."
        )
    if study.plan.data.height:
        yield f"Frames are trained on and scored at a height of at most {study.plan.data.height} pixels."
    if simulated := dict.fromkeys(each.weather for each in outcomes.matrix.conditions() if each.shift):
        yield f"The study simulates {listing(list(simulated))}. A simulation is no measurement in real conditions."


def report_study(study: Study, images: bool = True) -> list[Finding]:
    """Writes the report of whatever is done, and returns its verdict on each of the paper's conclusions."""
    jobs = list_jobs(study, images)
    with open_study_dir(study) as folder:
        page, verdicts = _page(Outcomes(study, jobs), jobs)
        write_report(page, folder)
    return verdicts


def _page(outcomes: Outcomes, jobs: Sequence[Job]) -> tuple[Page, list[Finding]]:
    study, judged, main = outcomes.study, conclusions(outcomes), _results(outcomes, outcomes.subjects())
    verdicts = [conclusion.finding for conclusion in judged]
    of_one_seed = ["These curves are for the first seed."] * bool(main and len(study.plan.seeds) > 1)
    sections = [
        Section("Findings", reservations(outcomes) + best_methods(outcomes)),
        Section("The paper's conclusions", [Findings(verdicts), *checks_table(judged)]),
        Section("Models and methods", main_tables(outcomes)),
        Section("One task or two", multi_task_table(outcomes)),
        Section("Quality against time", quality_against_time(main, relative_times(outcomes), "single passes")),
        Section("The number of members", member_curves(outcomes)),
        Section("Thresholds", threshold_tables(outcomes)),
        Section("Fog", weather_tables(outcomes, "fog")),
        Section("Rain", weather_tables(outcomes, "rain")),
        Section("All percentiles", _percentiles(outcomes)),
        Section("Typical and worst frames", _viewer(outcomes)),
        Section("Calibration", of_one_seed + calibration_curves(main)),
        Section("Finding the errors", of_one_seed + ranking_curves(main)),
        Section("By class and distance", per_class(main) + per_distance(main)),
        Section("How this was measured", _provenance(outcomes, main) + _job_table(outcomes, jobs)),
    ]
    test = study.sources.test(CLEAR).split
    title = "A study on " + data_label({"data": {"name": test.domain.name, "split": test.name}})
    about = [f"{len(test):,} frames", f"encoder: {Path(study.recipe.encoder).name}", f"protocol: {outcomes.protocol}"]
    return Page(title, sections, " · ".join(about)), verdicts


def _results(outcomes: Outcomes, subjects: Sequence[Subject]) -> Results:
    return {each.label: under(outcomes.first(each), outcomes.protocol) for each in subjects if outcomes.results(each)}


def _percentiles(outcomes: Outcomes) -> list[Block]:
    """The paper's Figure 3 is for the heaviest rain."""
    condition = outcomes.heaviest("rain") or outcomes.heaviest("fog") or CLEAR
    results = _results(outcomes, [outcomes.subject(name, condition) for name in (SINGLE, DEEP_ENSEMBLE)])
    curves = percentile_curves(results)
    seed = " and the first seed" * (len(outcomes.study.plan.seeds) > 1)
    return curves and [f"These curves are for {outcomes.condition_label(condition)}{seed}.", *curves]


def _viewer(outcomes: Outcomes) -> list[Block]:
    def name(subject: Subject) -> str:
        return subject.label + (
            "" if subject.condition == CLEAR else f", {outcomes.condition_label(subject.condition)}"
        )

    return viewer({name(subject): exhibits for subject, exhibits in outcomes.exhibits().items()})


def _provenance(outcomes: Outcomes, main: Results) -> list[Block]:
    study = outcomes.study
    # A report is passed on, and these name places on the machine or an account.
    private: dict[str, Any] = {table: {"folder"} for table in ("data", "fog", "rain")}
    private |= dict.fromkeys(("slurm", "training", "recipe"), True)
    plan = Details("The plan", [Facts(study.plan.model_dump(mode="json", exclude=private))])
    recipe = study.recipe.model_dump(mode="json")
    recipe |= {key: Path(recipe[key]).name for key in ("encoder", "init") if Path(recipe[key]).is_absolute()}
    time = outcomes.time(outcomes.subject(SINGLE))
    timing = Details("Timing", [Facts({key: time[key] for key in ("device", "threads", "environment") if key in time})])
    return [*provenance(main, {"the single pass, which the other models vary": recipe}), plan, *[timing] * bool(time)]


def _job_table(outcomes: Outcomes, jobs: Sequence[Job]) -> list[Block]:
    records, rows = Records(outcomes.study), list[Row]()
    for job in jobs:
        state, record = outcomes.statuses[job.name].state, records.read(job)
        rows.append([job.name, state, record.seconds / 60 if record and state == "done" else None])
    table = Table([Column("job"), Column("state"), Column("minutes", digits=1)], rows, name="jobs")
    return [Details("The jobs", [table])]
