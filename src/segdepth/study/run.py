"""`segdepth study` from end to end: look at what is to be done, or do it."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segdepth.core.devices import choose_device
from segdepth.core.errors import SegdepthError
from segdepth.report.blocks import Finding
from segdepth.report.study.page import report_study
from segdepth.study.active_runs import present
from segdepth.study.estimate import Forecast, forecast
from segdepth.study.executors.gpus import choose_slots, run_on_gpus
from segdepth.study.executors.slurm import check_submitting, submit
from segdepth.study.folder import (
    check_folder,
    discard,
    generate_data,
    has_generated_data,
    open_study_dir,
    remove_pictures,
    select,
    with_needs,
)
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.scheduler import clear_damaged, find_damaged, run_here
from segdepth.study.state import Records, Status
from segdepth.study.study import Study, check_data, check_weights


@dataclass(frozen=True)
class Choice:
    """Which of a study's jobs a command is about.

    Attributes:
        only: Patterns for their names; none for all.
        images: Whether the report and the folder may hold frames.
        overwrite: Whether they start anew.
    """

    only: Sequence[str] = ()
    images: bool = True
    overwrite: bool = False

    def jobs(self, study: Study) -> tuple[list[Job], list[Job]]:
        """Those that are named, and those together with all that they need."""
        jobs = list_jobs(study, self.images)
        named = select(jobs, self.only)
        return named, with_needs(jobs, named)


def preview(study: Study, choice: Choice) -> tuple[dict[str, Status], Forecast]:
    """Each job's state, and the cost of those that are not done. It writes nothing to the study's folder."""
    check_folder(study, choice.overwrite)
    with tempfile.TemporaryDirectory() as scratch:
        if study.generates_data and not has_generated_data(study):
            study = replace(study, data=Path(scratch).resolve() / study.data.name)
            generate_data(study)
        check_data(study)
        named, jobs = choice.jobs(study)
        statuses = _statuses(study, jobs) | {job.name: Status("damaged") for job in find_damaged(study, jobs)}
        statuses |= {job.name: Status("to do") for job in named if choice.overwrite}
        return statuses, forecast(study, [job for job in jobs if statuses[job.name].state != "done"])


def run_study(
    study: Study, choice: Choice, *, gpus: str | None = None, slurm: bool = False
) -> tuple[dict[str, Status], list[Finding]]:
    """Runs or submits what is missing, and writes the report. Returns each job's state and the report's verdicts."""
    _check_means(study, gpus, slurm)
    if study.generates_data:
        with open_study_dir(study, choice.overwrite):
            generate_data(study)
    check_data(study)
    named, jobs = choice.jobs(study)
    if choice.overwrite or not all(map(Records(study).is_done, jobs)):
        check_weights(study)
    with ExitStack() as stack:
        with open_study_dir(study, choice.overwrite):
            stack.enter_context(present(study.out, _wishes(study, jobs, slurm)))
            discard(study, named if choice.overwrite else ())
            if not choice.images:
                remove_pictures(study)
        clear_damaged(study, list_jobs(study))  # also where they are not chosen, since the report reads them all
        if slurm:
            submit(study, jobs, partial(report_study, study, choice.images), pictures=choice.images)
        elif gpus is not None:
            run_on_gpus(study, jobs, gpus)
        else:
            run_here(study, jobs)
        return _statuses(study, jobs), report_study(study, choice.images)


def _wishes(study: Study, jobs: Sequence[Job], slurm: bool) -> dict[str, str]:
    """Submitting cancels the jobs that Slurm has for another plan. Any other run would work beside them."""
    records = Records(study)
    wishes = {job.name: records.wish(job) for job in jobs}
    for name, wish in () if slurm else wishes.items():
        ticket = records.tickets.read(name)
        if ticket and ticket.wish != wish and records.tickets.fate(ticket).is_active:
            raise SegdepthError(
                f"Slurm job {ticket.id} makes {name} with other settings. Pass --slurm to replace it, "
                f"or cancel the study there with: scancel --name {ticket.name}"
            )
    return wishes


def _check_means(study: Study, gpus: str | None, slurm: bool) -> None:
    if slurm and gpus is not None:
        raise SegdepthError(
            "--gpus is for this machine, and --slurm for a cluster. Set slurm.gpus in the plan instead."
        )
    if slurm:  # a login node need not have the device
        check_submitting(study)
    elif gpus is not None:
        choose_slots(study, gpus)
    else:
        choose_device(study.device)


def _statuses(study: Study, jobs: Sequence[Job]) -> dict[str, Status]:
    records = Records(study)
    return {job.name: records.status(job) for job in jobs}
