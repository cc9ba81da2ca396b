"""Running one job, wherever that is, and running all of them in this process."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from segdepth.core.digests import file_digest, json_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.files import DISK_FULL, explain, write_json, write_text
from segdepth.core.stopping import Stopped
from segdepth.study.jobs import Job
from segdepth.study.lease import Lease, hold
from segdepth.study.records import Record, Records, read_record
from segdepth.study.study import Study

log = logging.getLogger(__name__)

SUPERSEDED = "superseded"
SECONDS_BETWEEN_LOOKS = 2


def run_here(study: Study, jobs: Sequence[Job]) -> None:
    """Tries each job once. One that another process is running is left to it, and waited for at the end."""
    records, left = Records(study), list(jobs)
    forget_ended(records, jobs)
    awaited = None
    while left:
        before = len(left)
        for job in ready_jobs(records, left):
            if run_job(study, job, f" ({len(jobs) - len(left) + 1} of {len(jobs)})"):
                left.remove(job)
        if len(left) == before:
            if awaited != (awaited := left[0]):
                log.info("Waiting for %s, which another process is running.", awaited.name)
            time.sleep(SECONDS_BETWEEN_LOOKS)


def ready_jobs(records: Records, left: list[Job]) -> Iterator[Job]:
    """Those of `left` that can start now. The ones that are done, or never can, are taken out of it."""
    for job in list(left):
        if not any(need in left for need in job.needs):
            if records.is_done(job) or not all(map(records.is_done, job.needs)):
                left.remove(job)
            else:
                yield job


def forget_ended(records: Records, jobs: Sequence[Job]) -> None:
    """How a job once ended on Slurm says nothing about the run that follows."""
    for job in jobs:
        ticket = records.tickets.read(job.name)
        if ticket and not records.is_done(job) and not records.tickets.fate(ticket).is_active:
            records.tickets.remove(job.name)


def run_job(study: Study, job: Job, count: str = "") -> bool:
    """False if another process is running it. A failure is recorded and logged.

    Only `Stopped` is raised, and an OSError of the study's disk, on which every other job would fail too.
    """
    records = Records(study)
    with hold(records.file(job, "lock")) as lease:
        if lease and not records.is_done(job) and all(map(records.is_done, job.needs)):
            log.info("Running %s%s", job.name, count)
            _run(study, job, records, lease)
    return lease is not None


def record_death(study: Study, job: Job, reason: str) -> None:
    """For a job whose process died. One that has been finished or taken over since is left alone."""
    records = Records(study)
    with hold(records.file(job, "lock")) as lease:
        if lease and not records.is_done(job) and (key := records.key(job)):
            earlier = records.read(job)
            if earlier and earlier.key != key:
                _supersede(study, job, earlier)
            seconds = earlier.seconds if earlier and earlier.key == key else 0
            records.write(job, Record(key=key, state="failed", error=reason, seconds=seconds))
            log.error("%s failed: %s", job.name, reason)


def _run(study: Study, job: Job, records: Records, lease: Lease) -> None:
    key, earlier, folder = records.key(job), records.read(job), study.out / job.name
    assert key is not None
    if earlier and earlier.key != key:
        _supersede(study, job, earlier)
    seconds = earlier.seconds if earlier and earlier.key == key and earlier.state != "done" else 0
    shelf = _shelf(study, job, key)
    if (returns := shelf.is_dir() and not folder.exists()) and (shelved := read_record(Path(f"{shelf}.json"))):
        seconds = shelved.seconds
    record = Record(key=key, state="begun", seconds=seconds)
    records.write(job, record)
    if returns:
        folder.parent.mkdir(parents=True, exist_ok=True)
        shelf.rename(folder)

    began, outcome = time.monotonic(), {}
    try:
        job.run(study, folder)
        outcome = {"state": "done", "stamp": stamp_of(folder, key)}
    except Stopped:
        raise
    except Exception as error:  # whatever else went wrong, the other jobs go on
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        outcome = {"state": "failed", "error": _explain(error, records.file(job, "log"))}
        log.error("%s failed: %s", job.name, outcome["error"])
    finally:
        lease.confirm()
        records.write(job, record.model_copy(update=outcome | {"seconds": seconds + time.monotonic() - began}))


def set_aside(study: Study, job: Job, label: str) -> Path:
    """Moves the job's folder to superseded/, and returns where it is."""
    shelf = _shelf(study, job, label)
    shelf.parent.mkdir(parents=True, exist_ok=True)
    while shelf.exists():
        shelf = shelf.with_name(f"{shelf.name}+")
    return (study.out / job.name).rename(shelf)


def stamp_of(folder: Path, key: str) -> str:
    """Training on a GPU does not repeat bit for bit, so the key alone does not name the weights."""
    files = sorted([*folder.glob("encoder-*/*.safetensors"), *folder.glob("member-[0-9].safetensors")])
    return json_digest([key, *map(file_digest, files)])


def _shelf(study: Study, job: Job, label: str) -> Path:
    return study.out / SUPERSEDED / f"{job.name}-{label}"


def _supersede(study: Study, job: Job, earlier: Record) -> None:
    """Work for other settings is never deleted, and comes back if the settings do."""
    if (study.out / job.name).exists():
        # The record comes first: after a kill between the two, this is done again.
        write_json(Path(f"{_shelf(study, job, earlier.key)}.json"), earlier.model_dump())
        shelf = set_aside(study, job, earlier.key)
        log.info("The settings of %s have changed. Its earlier work is now in %s", job.name, shelf)


def _explain(error: Exception, log_file: Path) -> str:
    if isinstance(error, SegdepthError):
        return str(error)
    if isinstance(error, OSError):
        return explain(error)
    write_text(log_file, "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {error} (the traceback is in {log_file})"
