"""Running a study's jobs, and setting aside work that is outdated or damaged."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from segdepth.core.config import parse
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, track
from segdepth.evaluation.examples import read_examples
from segdepth.metrics.results import read_result
from segdepth.models import folder as model_folder
from segdepth.models.folder import StoredMember
from segdepth.models.hub import CONFIG
from segdepth.storage.files import DISK_FULL, explain, read_json, read_versioned_json, write_json, write_text
from segdepth.storage.fingerprint import file_digest, json_digest
from segdepth.study.jobs import TIME_FORMAT, Distill, Job, Pictures, Score, Time, Train
from segdepth.study.locks import Lease, hold
from segdepth.study.state import Record, Records, is_damage, read_record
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


def find_damaged(study: Study, jobs: Sequence[Job]) -> list[Job]:
    """It writes nothing."""
    return [job for job in track(jobs, "Checking the finished jobs") if _damage(study, job)]


def clear_damaged(study: Study, jobs: Sequence[Job]) -> None:
    """Their records stay, so the jobs that rest on a model are done again only if it then has other weights."""
    for job in find_damaged(study, jobs):
        with hold(Records(study).file(job, "lock")) as lease:
            if lease and (damage := _damage(study, job)):
                shelf = set_aside(study, job, "damaged")
                log.warning("%s is damaged, and has to be done again: %s. It is now in %s", job.name, damage, shelf)


def _damage(study: Study, job: Job) -> str:
    folder, records = study.out / job.name, Records(study)
    record = records.read(job)
    # Work that is unfinished, or was done for other settings, is not what `job` describes.
    if not (folder / job.result).is_file() or (record and not records.is_done(job)):
        return ""
    try:
        _read(job, folder)
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return str(error).partition(". ")[0].rstrip(".")  # its remedy is not needed here
    return "its weights have changed" if record and record.stamp != stamp_of(folder, record.key) else ""


def _read(job: Job, folder: Path) -> None:
    if isinstance(job, Train | Distill):
        _read_model(folder)
    elif isinstance(job, Score):
        for size in job.sizes:
            read_result(folder / job.part(size))
    elif isinstance(job, Pictures):
        read_examples(folder / job.result)
    elif isinstance(job, Time):
        read_versioned_json(folder / job.result, TIME_FORMAT)


def _read_model(folder: Path) -> None:
    """Opening it would be slow, and would blame the folder for a frozen encoder that cannot be fetched."""
    content = read_versioned_json(file := folder / model_folder.MODEL_FILE, model_folder.FORMAT)
    for index in range(parse(model_folder.StoredModel, content, file).members):
        file = folder / f"member-{index}.json"
        encoder = parse(StoredMember, read_json(file), file).encoder.weights
        _read_header(file.with_suffix(".safetensors"))
        if isinstance(encoder, str):
            read_json(folder / encoder / CONFIG)
            for weights in (folder / encoder).glob("*.safetensors"):
                _read_header(weights)


def _read_header(file: Path) -> None:
    try:
        with safe_open(file, "pt"):
            pass
    except (SafetensorError, FileNotFoundError) as error:
        raise SegdepthError(f"{file} is missing or cut short.") from error
