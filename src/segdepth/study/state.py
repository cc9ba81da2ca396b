"""The record that a study keeps of each job, and the job's status that follows from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from segdepth.core.config import Settings, parse
from segdepth.core.errors import NewerFormatError, SegdepthError
from segdepth.storage.files import read_versioned_json, write_json
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.locks import is_held
from segdepth.study.jobs import Job
from segdepth.study.study import Study
from segdepth.study.submissions import Submissions

FORMAT = 1
JOBS = "jobs"
State = Literal["done", "running", "queued", "failed", "blocked", "waiting", "stopped", "changed", "damaged", "to do"]


class Record(Settings):
    """The content of jobs/NAME.json.

    Attributes:
        key: The job's `Records.key` when the work in its folder was begun.
        stamp: The hash of the key and the finished weights. It is part of the key of every job that needs this one.
        seconds: The time spent on it, over all runs that were not killed.
        migrated_key: Takes the place of a `key` that was computed before all images were hashed.
        overwrite: The job's `Records.config_hash`, while its folder holds work that --overwrite is to replace.
    """

    format: int = FORMAT
    key: str
    state: Literal["begun", "done", "failed"]
    stamp: str = ""
    error: str = ""
    seconds: float = 0
    migrated_key: str = ""
    overwrite: str = ""


@dataclass(frozen=True)
class Status:
    """What a user is told about a job.

    Attributes:
        state: "waiting" for a job that it needs, or "blocked" by one that failed; "stopped" if it can be resumed.
        reason: Why it failed or is blocked, or what it waits for in Slurm's queue.
        slurm_id, slurm_state: Of the job that was last submitted for these settings, such as "4711" and "PENDING".
    """

    state: State
    reason: str = ""
    slurm_id: str = ""
    slurm_state: str = ""


def read_record(file: Path) -> Record | None:
    """Return the record, or None if it is missing or damaged. The job then runs, and finds its own finished work."""
    try:
        return parse(Record, read_versioned_json(file, FORMAT), file)
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return None


def is_damage(error: SegdepthError) -> bool:
    """Return whether a file was unreadable because it is missing or broken, not because it is forbidden or too new."""
    cause = error.__cause__
    if isinstance(error, NewerFormatError) or isinstance(cause, NewerFormatError):
        return False
    return isinstance(cause, FileNotFoundError) or not isinstance(cause, OSError)


class Records:
    """The records of a study's jobs. Every call reads the disk, since other processes write there too."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.submissions = Submissions(study.out / JOBS)

    def file(self, job: Job, suffix: str) -> Path:
        return self.study.out / JOBS / f"{job.name}.{suffix}"

    def read(self, job: Job) -> Record | None:
        return read_record(self.file(job, "json"))

    def write(self, job: Job, record: Record) -> None:
        write_json(self.file(job, "json"), record.model_dump())

    def key(self, job: Job, legacy: bool = False) -> str | None:
        """Return a hash that changes whenever the job's result would, or None until the jobs that it needs are done."""
        stamps = [self._finished_stamp(need) for need in job.needs]
        return None if None in stamps else json_digest([self._fingerprint(job, legacy), stamps])

    def config_hash(self, job: Job) -> str:
        """Return a hash of the settings and data of the job and all that it needs. It is known before any has run."""
        return json_digest([self._fingerprint(job), [self.config_hash(need) for need in job.needs]])

    def matches(self, job: Job, record: Record) -> bool:
        """Return whether the record is for the job's present settings, data and input models."""
        if record.migrated_key:
            return record.migrated_key == self.key(job)
        if record.key == self.key(job):
            return True
        source = job.source(self.study)
        if source is None or record.key != self.key(job, legacy=True):
            return False
        return not source.is_edited_since(self.file(job, "json").stat().st_mtime)

    def is_done(self, job: Job) -> bool:
        return self._finished_stamp(job) is not None and (self.study.out / job.name / job.result).is_file()

    def is_to_overwrite(self, job: Job) -> bool:
        """Return whether --overwrite was given for the job with these settings, and its new work is not complete."""
        record = self.read(job)
        return bool(record and record.overwrite and record.overwrite == self.config_hash(job))

    def status(self, job: Job) -> Status:
        submission = self.submissions.read(job.name)
        if submission is None or submission.config_hash != self.config_hash(job):
            return self._status_on_disk(job)
        # Slurm is asked first, so a job that ends between the two reads does not seem to have left no result.
        slurm = self.submissions.state(submission)
        status = self._status_on_disk(job)
        if self.submissions.exit_marker(submission.id).exists() or status.state == "done":
            return replace(status, slurm_id=submission.id)
        if slurm.is_active and status.state not in ("running", "blocked"):
            status = Status("running") if slurm.state == "RUNNING" else Status("queued", slurm.reason)
        elif not slurm.is_active and status.state not in ("blocked", "waiting"):
            # Slurm knows of a death before the lock expires. A run outside Slurm removes the submission.
            status = Status("failed", self.submissions.explain(submission, slurm))
        return replace(status, slurm_id=submission.id, slurm_state=slurm.state)

    def _status_on_disk(self, job: Job) -> Status:
        if self.is_done(job):
            return Status("done")
        if is_held(self.file(job, "lock")):
            return Status("running")
        unfinished = {need.name: self.status(need).state for need in job.needs if not self.is_done(need)}
        if failed := [name for name, state in unfinished.items() if state in ("failed", "blocked")]:
            return Status("blocked", f"It needs {failed[0]}, which is not there.")
        if unfinished:
            return Status("waiting")
        record = self.read(job)
        if record is None:
            return Status("to do")
        if not (self.matches(job, record) or self.is_to_overwrite(job)):
            return Status("changed")
        if record.state == "failed":
            return Status("failed", record.error)
        return Status("stopped" if record.state == "begun" else "to do")

    def _fingerprint(self, job: Job, legacy: bool = False) -> dict[str, Any]:
        """Return a job's settings together with the fingerprint of its data."""
        settings, source = job.settings(self.study), job.source(self.study)
        if source is None:
            return settings
        return settings | (source.legacy_fingerprint if legacy else source.fingerprint)

    def _finished_stamp(self, job: Job) -> str | None:
        record = self.read(job)
        return record.stamp if record and record.state == "done" and self.matches(job, record) else None
