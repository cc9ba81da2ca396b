"""Running a study from end to end, or previewing what a run would do."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeVar

from segdepth.core.devices import choose_device
from segdepth.core.errors import SegdepthError
from segdepth.evaluation.examples import REPORT_FILE
from segdepth.study.estimate import Forecast, forecast
from segdepth.study.folder import (
    active_run,
    check_study_dir,
    generate_data,
    has_generated_data,
    open_study_dir,
    remove_pictures,
)
from segdepth.study.gpus import choose_slots, run_on_slots
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.scheduler import find_damaged, mark_to_overwrite, migrate_records, run_in_process, set_aside_damaged
from segdepth.study.slurm import check_slurm, submit
from segdepth.study.state import Records, Status
from segdepth.study.study import Study, check_data, check_weights

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """The jobs of a study that a command works on.

    Attributes:
        only: Glob patterns for their names; none selects all.
        images: Whether the report and the folder may hold frames of the dataset.
        overwrite: Whether they are done again.
    """

    only: Sequence[str] = ()
    images: bool = True
    overwrite: bool = False

    def jobs(self, study: Study) -> tuple[list[Job], list[Job]]:
        """Return the jobs that match `only`, and those together with all that they need."""
        jobs = list_jobs(study, self.images)
        if not self.only:
            return jobs, jobs
        matching = {name for pattern in self.only for name in _matching_names(jobs, pattern)}
        needed = set(matching)
        for job in reversed(jobs):
            if job.name in needed:
                needed.update(need.name for need in job.needs)
        return [job for job in jobs if job.name in matching], [job for job in jobs if job.name in needed]


def _matching_names(jobs: Sequence[Job], pattern: str) -> list[str]:
    """Return the names that match the pattern as a whole, or in a part between slashes."""
    names = [job.name for job in jobs if fnmatchcase(f"/{job.name}/", f"*/{pattern.rstrip('/')}/*")]
    if not names:
        raise SegdepthError(
            f"--only {pattern} matches no job. They have names such as {jobs[0].name} and {jobs[1].name}; "
            "--dry-run lists them."
        )
    return names


def preview(study: Study, selection: Selection) -> tuple[dict[str, Status], Forecast]:
    """Return each job's status and the cost of those that are not done, without writing to the study's folder."""
    check_study_dir(study, selection.overwrite)
    with tempfile.TemporaryDirectory() as scratch:
        if study.generates_data and not has_generated_data(study):
            study = replace(study, data=Path(scratch).resolve() / study.data.name)
            generate_data(study)
        check_data(study)
        matching, jobs = selection.jobs(study)
        statuses = _statuses(study, jobs) | {job.name: Status("damaged") for job in find_damaged(study, jobs)}
        if selection.overwrite:
            statuses |= {job.name: Status("to do") for job in matching}
        return statuses, forecast(study, [job for job in jobs if statuses[job.name].state != "done"])


def run_study(
    study: Study,
    selection: Selection,
    report: Callable[[Study, bool], T],
    *,
    gpus: str | None = None,
    slurm: bool = False,
) -> tuple[dict[str, Status], T | None]:
    """Run or submit the jobs that are not done, and write the report.

    Args:
        report: Writes the report of a study, with or without images. It must be picklable.
        gpus: The GPUs of this machine to spread the jobs over, as after --gpus.

    Returns:
        Each job's status, and what `report` returned, or None if the earlier report was kept.
    """
    execute = _executor(study, selection, report, gpus, slurm)
    if study.generates_data:
        with open_study_dir(study, selection.overwrite):
            generate_data(study)
    check_data(study)
    records = Records(study)
    matching, jobs = selection.jobs(study)
    if selection.overwrite or not all(map(records.is_done, jobs)):
        check_weights(study)
    config_hashes = {job.name: records.config_hash(job) for job in jobs}
    if not slurm:  # submitting cancels such jobs instead
        _refuse_other_settings_in_slurm(records, config_hashes)
    with ExitStack() as stack:
        with open_study_dir(study, selection.overwrite):
            stack.enter_context(active_run(study.out, config_hashes))
            migrate_records(study, list_jobs(study))
            if selection.overwrite:
                mark_to_overwrite(study, matching)
        set_aside_damaged(study, list_jobs(study))  # also jobs that are not selected, since the report reads them all
        execute(study, jobs)
        return _statuses(study, jobs), _write_report(study, report, selection.images)


def _executor(
    study: Study, selection: Selection, report: Callable[[Study, bool], object], gpus: str | None, slurm: bool
) -> Callable[[Study, Sequence[Job]], object]:
    """Return the function that runs the jobs, after checking that this machine can use it."""
    if slurm and gpus is not None:
        raise SegdepthError(
            "--gpus is for this machine, and --slurm for a cluster. Set slurm.gpus in the plan instead."
        )
    if slurm:  # a login node need not have the device
        check_slurm(study)
        return partial(submit, report=partial(_write_report, study, report, selection.images), images=selection.images)
    if gpus is not None:
        return partial(run_on_slots, slots=choose_slots(study, gpus))
    choose_device(study.device)
    return run_in_process


def _write_report(study: Study, report: Callable[[Study, bool], T], images: bool) -> T | None:
    is_replacing = any(map(Records(study).is_to_overwrite, list_jobs(study)))
    if is_replacing and images and (study.out / REPORT_FILE).exists():
        log.info("The earlier report stays until the jobs that --overwrite replaces are done.")
        return None
    outcome = report(study, images)
    if not images:
        remove_pictures(study)
    return outcome


def _refuse_other_settings_in_slurm(records: Records, config_hashes: dict[str, str]) -> None:
    for name, config_hash in config_hashes.items():
        submission = records.submissions.read(name)
        if submission and submission.config_hash != config_hash and records.submissions.state(submission).is_active:
            raise SegdepthError(
                f"Slurm job {submission.id} makes {name} with other settings. Pass --slurm to replace it, "
                f"or cancel the study there with: scancel --name {submission.name}"
            )


def _statuses(study: Study, jobs: Sequence[Job]) -> dict[str, Status]:
    records = Records(study)
    return {job.name: records.status(job) for job in jobs}
