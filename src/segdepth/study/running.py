"""Running one job, wherever that is, and running all of them in this process."""

import hashlib
import logging
import socket
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from segdepth.core.digests import json_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.files import write_text
from segdepth.study.jobs import Job
from segdepth.study.lease import hold
from segdepth.study.records import Record, Records
from segdepth.study.study import Study

log = logging.getLogger(__name__)

SUPERSEDED = "superseded"
_SECONDS_BETWEEN_LOOKS = 2


def run_here(study: Study, jobs: Sequence[Job]) -> None:
    """Tries each job once. One that another process is running is left to it, and waited for at the end."""
    records, left = Records(study), list(jobs)
    while left:
        before = len(left)
        for job in list(left):
            if any(need in left for need in job.needs):
                continue
            if records.status(job).state in ("done", "blocked", "waiting") or run_job(study, job):
                left.remove(job)
        if len(left) == before:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def run_job(study: Study, job: Job) -> bool:
    """False if another process is running it. A failure is recorded and logged, not raised."""
    records = Records(study)
    with hold(records.file(job, "lock")) as ours:
        if ours and not records.is_done(job) and all(map(records.is_done, job.needs)):
            _run(study, job, records)
    return ours


def _run(study: Study, job: Job, records: Records) -> None:
    key, earlier, folder = records.key(job), records.read(job), study.out / job.name
    assert key is not None
    if earlier and earlier.key != key:
        _set_aside(study, job, earlier.key)
    seconds = earlier.seconds if earlier and earlier.key == key and earlier.state != "done" else 0
    record = Record(key=key, state="begun", seconds=seconds, host=socket.gethostname())
    records.write(job, record)
    if not folder.exists() and (kept := _shelf(study, job, key)).is_dir():
        kept.rename(folder)

    log.info("Running %s", job.name)
    began, outcome = time.monotonic(), {}
    try:
        job.run(study, folder)
        outcome = {"state": "done", "stamp": _stamp(folder, key)}
    except Exception as error:  # whatever went wrong, the other jobs go on
        outcome = {"state": "failed", "error": _explain(error, records.file(job, "log"))}
        log.error("%s failed: %s", job.name, outcome["error"])
    finally:
        records.write(job, record.model_copy(update=outcome | {"seconds": seconds + time.monotonic() - began}))


def _shelf(study: Study, job: Job, key: str) -> Path:
    return study.out / SUPERSEDED / f"{job.name}-{key}"


def _set_aside(study: Study, job: Job, key: str) -> None:
    """Work for other settings is never deleted, and comes back if the settings do."""
    folder, shelf = study.out / job.name, _shelf(study, job, key)
    if folder.exists():
        shelf.parent.mkdir(parents=True, exist_ok=True)
        while shelf.exists():
            shelf = shelf.with_name(f"{shelf.name}+")
        folder.rename(shelf)
        log.info("The settings of %s have changed. Its earlier work is now in %s", job.name, shelf)


def _stamp(folder: Path, key: str) -> str:
    """Training on a GPU does not repeat bit for bit, so the key alone does not name the weights."""
    digests = [key]
    for file in sorted(folder.rglob("*.safetensors")):
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return json_digest(digests)


def _explain(error: Exception, log_file: Path) -> str:
    if isinstance(error, SegdepthError | OSError):
        return str(error)
    write_text(log_file, "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {error} (the traceback is in {log_file})"
