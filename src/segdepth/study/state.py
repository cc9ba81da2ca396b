"""What a study's folder remembers of each job, and the state that follows from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from segdepth.core.config import Settings, parse
from segdepth.core.errors import NewerFormatError, SegdepthError
from segdepth.storage.files import read_versioned_json, write_json
from segdepth.storage.fingerprint import json_digest
from segdepth.study.executors.submissions import Submissions
from segdepth.study.jobs import Job
from segdepth.study.locks import is_held
from segdepth.study.study import Study

FORMAT = 1
JOBS = "jobs"
State = Literal["done", "running", "queued", "failed", "blocked", "waiting", "stopped", "changed", "damaged", "to do"]


class Record(Settings):
    """jobs/NAME.json.

    Attributes:
        key: A digest of what the job's folder is for.
        stamp: A digest of its finished model, on which the keys of later jobs rest.
        seconds: Spent on it, over all runs that ended in an orderly way.
    """

    format: int = FORMAT
    key: str
    state: Literal["begun", "done", "failed"]
    stamp: str = ""
    error: str = ""
    seconds: float = 0


@dataclass(frozen=True)
class Status:
    """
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
    """None also if it is damaged: the job then runs, and finds its own finished work."""
    try:
        return parse(Record, read_versioned_json(file, FORMAT), file)
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return None


def is_damage(error: SegdepthError) -> bool:
    """Whether a file that could not be read is missing or broken, and not just out of reach or of a later release."""
    cause = error.__cause__
    out_of_reach = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    return not out_of_reach and not any(isinstance(each, NewerFormatError) for each in (error, cause))


class Records:
    """Reads the disk on every call, since other processes write there too."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.tickets = Submissions(study.out / JOBS)

    def file(self, job: Job, ending: str) -> Path:
        return self.study.out / JOBS / f"{job.name}.{ending}"

    def read(self, job: Job) -> Record | None:
        return read_record(self.file(job, "json"))

    def write(self, job: Job, record: Record) -> None:
        write_json(self.file(job, "json"), record.model_dump())

    def key(self, job: Job) -> str | None:
        """Changes whenever the job's result would. None until the jobs that it needs have been done."""
        stamps = [self._stamp(need) for need in job.needs]
        return None if None in stamps else json_digest([job.fingerprint(self.study), stamps])

    def wish(self, job: Job) -> str:
        """As `key`, but known before anything has run: it rests on what is asked of the needs, not on their weights."""
        return json_digest([job.fingerprint(self.study), [self.wish(need) for need in job.needs]])

    def is_done(self, job: Job) -> bool:
        return self._stamp(job) is not None and (self.study.out / job.name / job.result).is_file()

    def status(self, job: Job) -> Status:
        ticket = self.tickets.read(job.name)
        if ticket is None or ticket.wish != self.wish(job):
            return self._on_disk(job)
        # In this order, a job that ends in between is not taken for one that has ended without a result.
        fate, status = self.tickets.fate(ticket), self._on_disk(job)
        if self.tickets.receipt(ticket.id).exists() or status.state == "done":
            return replace(status, slurm_id=ticket.id)
        if fate.is_active and status.state not in ("running", "blocked"):
            status = Status("running") if fate.state == "RUNNING" else Status("queued", fate.note)
        elif not fate.is_active and status.state not in ("blocked", "waiting"):
            # Slurm knows of a death before the heartbeat is missed. A run outside Slurm removes the ticket.
            status = Status("failed", self.tickets.explain(ticket, fate))
        return replace(status, slurm_id=ticket.id, slurm_state=fate.state)

    def _on_disk(self, job: Job) -> Status:
        if self.is_done(job):
            return Status("done")
        if is_held(self.file(job, "lock")):
            return Status("running")
        open_needs = {need.name: self.status(need).state for need in job.needs if not self.is_done(need)}
        if failed := [name for name, state in open_needs.items() if state in ("failed", "blocked")]:
            return Status("blocked", f"It needs {failed[0]}, which is not there.")
        if open_needs:
            return Status("waiting")
        record = self.read(job)
        if record is None or record.key != self.key(job):
            return Status("changed" if record else "to do")
        if record.state == "failed":
            return Status("failed", record.error)
        return Status("stopped" if record.state == "begun" else "to do")

    def _stamp(self, job: Job) -> str | None:
        record = self.read(job)
        return record.stamp if record and record.state == "done" and record.key == self.key(job) else None
