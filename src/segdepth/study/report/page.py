"""The order of a study's report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segdepth.evaluation.sections.breakdown import per_class, per_distance
from segdepth.evaluation.sections.curves import (
    calibration_curves,
    percentile_curves,
    quality_against_time,
    ranking_curves,
)
from segdepth.evaluation.sections.lookup import Results, under
from segdepth.evaluation.sections.provenance import data_label, provenance
from segdepth.evaluation.sections.viewer import viewer
from segdepth.report.blocks import Block, Details, Facts, Finding, Findings, Page, Section
from segdepth.report.page import write_report
from segdepth.report.table import Column, Row, Table
from segdepth.study.jobs import Job
from segdepth.study.listing import list_jobs
from segdepth.study.matrix import CLEAR
from segdepth.study.methods import DEEP_ENSEMBLE, SINGLE
from segdepth.study.opening import open_study_dir
from segdepth.study.records import Records
from segdepth.study.report.checks import checks_table
from segdepth.study.report.conclusions import conclusions
from segdepth.study.report.findings import best_methods, relative_times, reservations
from segdepth.study.report.members import member_curves
from segdepth.study.report.outcomes import Outcomes, Subject
from segdepth.study.report.tables import main_tables, multi_task_table, threshold_tables, weather_tables
from segdepth.study.study import Study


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
