"""Running a study's jobs, and setting aside work that is outdated or damaged."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, track
from segdepth.storage.files import DISK_FULL, explain, write_json, write_text
from segdepth.storage.fingerprint import file_digest, json_digest
from segdepth.storage.locks import Lock, LockLostError, hold, is_held
from segdepth.study.folder import SUPERSEDED
from segdepth.study.jobs import Job
from segdepth.study.state import Record, Records, is_damage, read_record
from segdepth.study.study import Study

log = logging.getLogger(__name__)

POLL_SECONDS = 2


def run_in_process(study: Study, jobs: Sequence[Job]) -> None:
    """Try each job once, in this process. Jobs that another process is running are waited for at the end."""
    records, pending = Records(study), {job.name: job for job in jobs}
    forget_ended_submissions(records, jobs)
    awaited = None
    while pending:
        before = len(pending)
        for job in ready_jobs(records, pending):
            if run_job(study, job, f" ({len(jobs) - len(pending) + 1} of {len(jobs)})"):
                del pending[job.name]
        if len(pending) == before:
            if awaited not in pending:
                awaited = next(iter(pending))
                log.info("Waiting for %s, which another process is running.", awaited)
            time.sleep(POLL_SECONDS)


def ready_jobs(records: Records, pending: dict[str, Job]) -> Iterator[Job]:
    """Yield the pending jobs that can start now, and remove those that are done or whose needs have failed."""
    for job in list(pending.values()):
        if any(need.name in pending for need in job.needs):
            continue
        if records.is_done(job) or not all(map(records.is_done, job.needs)):
            del pending[job.name]
        else:
            yield job


def forget_ended_submissions(records: Records, jobs: Sequence[Job]) -> None:
    """Remove the submissions that ended without a result, so that they do not decide the status of a local run."""
    for job in jobs:
        submission = records.submissions.read(job.name)
        if submission and not records.is_done(job) and not records.submissions.state(submission).is_active:
            records.submissions.remove(job.name)


def run_job(study: Study, job: Job, position: str = "") -> bool:
    """Run the job unless it is done, and return False if another process is running it.

    A failure is recorded and logged. Only `Stopped` and a full disk, on which every job would fail, are raised.
    """
    records = Records(study)
    with hold(records.file(job, "lock")) as lock:
        if lock and not records.is_done(job) and all(map(records.is_done, job.needs)):
            log.info("Running %s%s", job.name, position)
            try:
                _run(records, job, lock)
            except LockLostError:
                log.warning("%s was taken over by another process while this one stood still.", job.name)
                return False
        return lock is not None


def record_crash(study: Study, job: Job, reason: str) -> None:
    """Record that the job's process died, unless the job has been finished or taken over since."""
    records = Records(study)
    with hold(records.file(job, "lock")) as lock:
        if lock and not records.is_done(job) and records.key(job):
            records.write(job, _begin(records, job).model_copy(update={"state": "failed", "error": reason}))
            log.error("%s failed: %s", job.name, reason)


def _run(records: Records, job: Job, lock: Lock) -> None:
    record, key = _begin(records, job), records.key(job)
    assert key is not None
    folder, began = records.study.out / job.name, time.monotonic()
    try:
        job.run(records.study, folder, overwrite=bool(record.overwrite))
        record = Record(key=key, state="done", stamp=_output_hash(folder, key), seconds=record.seconds)
    except (Stopped, LockLostError):
        raise
    except Exception as error:  # whatever else went wrong, the other jobs go on
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        record = record.model_copy(update={"state": "failed", "error": _explain(error, records.file(job, "log"))})
        log.error("%s failed: %s", job.name, record.error)
    finally:
        lock.confirm()  # if the job was taken over, the record is no longer ours to write
        records.write(job, record.model_copy(update={"seconds": record.seconds + time.monotonic() - began}))


def _begin(records: Records, job: Job) -> Record:
    """Record that the job has begun. Work for other settings moves to superseded/, and work for these moves back."""
    study, earlier, key = records.study, records.read(job), records.key(job)
    assert key is not None
    folder = study.out / job.name
    if earlier and records.is_to_overwrite(job):
        # The record keeps the old key, which describes the folder until the new work is complete.
        record = earlier.model_copy(update={"state": "begun", "error": ""})
    elif earlier and records.matches(job, earlier):
        record = Record(key=key, state="begun", seconds=0 if earlier.state == "done" else earlier.seconds)
    else:
        record = Record(key=key, state="begun")
        if earlier and folder.exists():
            label = earlier.migrated_key or earlier.key
            # The record is written first: after a kill between the two steps, both are done again.
            write_json(Path(f"{_archive(study, job, label)}.json"), earlier.model_dump())
            archive = _set_aside(study, job, label)
            log.info("The settings or data of %s have changed. Its earlier work is now in %s", job.name, archive)
    archive = _archive(study, job, key)
    if not archive.is_dir() and archive.parent.is_dir():
        archive = _archive(study, job, str(records.key(job, legacy=True)))
    restores = archive.is_dir() and not folder.exists()
    if restores and (archived := read_record(Path(f"{archive}.json"))):
        record = record.model_copy(update={"seconds": archived.seconds})
    records.write(job, record)
    if restores:
        folder.parent.mkdir(parents=True, exist_ok=True)
        archive.rename(folder)
    return record


def _archive(study: Study, job: Job, label: str) -> Path:
    return study.out / SUPERSEDED / f"{job.name}-{label}"


def _set_aside(study: Study, job: Job, label: str) -> Path:
    """Move the job's folder to superseded/, and return its new path."""
    archive = _archive(study, job, label)
    archive.parent.mkdir(parents=True, exist_ok=True)
    while archive.exists():
        archive = archive.with_name(f"{archive.name}+")
    return (study.out / job.name).rename(archive)


def _output_hash(folder: Path, key: str) -> str:
    """Hash the key and the weights in `folder`. The key is not enough, since GPU training is not deterministic."""
    files = sorted([*folder.glob("encoder-*/*.safetensors"), *folder.glob("member-[0-9].safetensors")])
    return json_digest([key, *map(file_digest, files)])


def _explain(error: Exception, log_file: Path) -> str:
    if isinstance(error, SegdepthError):
        return str(error)
    if isinstance(error, OSError):
        return explain(error)
    write_text(log_file, "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {error} (the traceback is in {log_file})"


def mark_to_overwrite(study: Study, jobs: Sequence[Job]) -> None:
    """Record that these jobs are to be done again. Each keeps its files until their replacement is complete."""
    records = Records(study)
    begun = [job for job in jobs if (study.out / job.name).is_dir()]
    # Running jobs come first, so that a refusal has changed nothing.
    for job in sorted(begun, key=lambda job: not is_held(records.file(job, "lock"))):
        with hold(records.file(job, "lock")) as lock:
            if not lock:
                raise SegdepthError(f"{job.name} is running elsewhere, so --overwrite cannot replace it. Wait for it.")
            earlier = records.read(job)
            key = (earlier.migrated_key or earlier.key) if earlier else "unknown"
            records.write(job, Record(key=key, state="begun", overwrite=records.config_hash(job)))


def migrate_records(study: Study, jobs: Sequence[Job]) -> None:
    """Give records from before all images were hashed the present key, so that any later edit of an image is seen."""
    records = Records(study)
    for job in jobs:
        record, key = records.read(job), records.key(job)
        if record and not record.migrated_key and record.key != key and records.matches(job, record):
            with hold(records.file(job, "lock")) as lock:
                if lock and records.read(job) == record:
                    records.write(job, record.model_copy(update={"migrated_key": key}))


def find_damaged(study: Study, jobs: Sequence[Job]) -> list[Job]:
    """Return the finished jobs whose files are missing, unreadable or changed."""
    return [job for job in track(jobs, "Checking the finished jobs") if _damage(study, job)]


def set_aside_damaged(study: Study, jobs: Sequence[Job]) -> None:
    """Move damaged work to superseded/. Its record stays, so dependent jobs rerun only if the new weights differ."""
    for job in find_damaged(study, jobs):
        with hold(Records(study).file(job, "lock")) as lock:
            if lock and (damage := _damage(study, job)):
                archive = _set_aside(study, job, "damaged")
                log.warning("%s is damaged, and has to be done again: %s. It is now in %s", job.name, damage, archive)


def _damage(study: Study, job: Job) -> str:
    """Return what is wrong with the job's finished work, or an empty string."""
    folder, records = study.out / job.name, Records(study)
    record = records.read(job)
    # Work that is unfinished, or was done for other settings, is not what `job` describes.
    if not (folder / job.result).is_file() or (record and not records.is_done(job)):
        return ""
    try:
        job.verify(folder)
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return str(error).partition(". ")[0].rstrip(".")  # without its remedy
    return "its weights have changed" if record and record.stamp != _output_hash(folder, record.key) else ""
